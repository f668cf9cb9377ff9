"""The web application. Templates escape all that they are given, so users' names stay text."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flask
import prometheus_client
import waitress.server

from edgepool.dashboard.metrics import PoolCollector
from edgepool.dashboard.observer import HISTORY_SECONDS, History, snapshot
from edgepool.ops.errors import Refused
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import POOL_FAULTS, Unavailable
from edgepool.scheduler.ledger.pool import risks
from edgepool.scheduler.units import duration, megabytes, per_second

_HOT_CELSIUS = 80
_LITTLE_MEMORY = 64 * 2**20
_LISTED_JOBS = 50
_SHORTEST_CHART_SECONDS = 60
_TIMEOUT_SECONDS = 2
"""A scrape of a pool that hangs ends after this long."""
_THREADS = 16
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def serve(address: Address, port: int, announce: Callable[[str], None]) -> None:
    """On loopback, until interrupted. The pool may be down, but must not refuse the URL."""
    link = Link(address, _TIMEOUT_SECONDS)
    with contextlib.suppress(Unavailable):
        risks(link)
    history, stop = History(link), threading.Event()
    try:
        server: Any = waitress.server.create_server(
            create_app(link, history), host="127.0.0.1", port=port, threads=_THREADS
        )
    except OSError as error:
        raise Refused(
            f"Cannot listen on port {port}: {error.strerror}. Name another --port."
        ) from None
    threading.Thread(target=history.sample_until, args=(stop,), daemon=True).start()
    announce(f"http://127.0.0.1:{server.effective_port}/")
    try:
        server.run()
    finally:
        stop.set()


def create_app(link: Link, history: History) -> flask.Flask:
    app = flask.Flask(__name__)
    # Any other Host header comes from a web page that uses DNS rebinding to read this one.
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]
    app.jinja_env.filters.update(
        duration=duration,
        megabytes=megabytes,
        per_second=per_second,
        troubles=troubles,
        stage_runs=stage_runs,
    )

    @app.get("/")
    def page() -> tuple[str, int]:
        try:
            pool = snapshot(link)
        except POOL_FAULTS as error:
            return flask.render_template("page.html", address=link.address, problem=error), 503
        chart = _chart([*history.rates(), (0, pool.rate)])
        shown = {"pool": pool, "jobs": pool.jobs[:_LISTED_JOBS], "chart": chart}
        return flask.render_template("page.html", address=link.address, **shown), 200

    @app.get("/metrics")
    def metrics() -> flask.Response:
        text = prometheus_client.generate_latest(PoolCollector(link))
        return flask.Response(text, content_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.after_request
    def restrict(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    return app


def troubles(worker: Mapping[str, Any]) -> list[str]:
    signs = {
        "throttled": worker["throttled"],
        "hot": (worker["temperature"] or 0) >= _HOT_CELSIUS,
        "low on memory": (worker["free_memory"] or _LITTLE_MEMORY) < _LITTLE_MEMORY,
    }
    return [name for name, is_seen in signs.items() if is_seen]


def stage_runs(stages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Neighbouring stages on the same backends, taken together."""
    runs = (list(run) for _, run in itertools.groupby(stages, lambda stage: stage["backends"]))
    return [
        {"backends": run[0]["backends"], "stages": len(run)}
        | {name: sum(stage[name] for stage in run) for name in ("workloads", "queued")}
        for run in runs
    ]


def _chart(rates: Sequence[tuple[float, float]]) -> dict[str, Any]:
    """The rates as the points of an SVG line and its area, in a box of 100 by 100."""
    peak = max(rate for _, rate in rates)
    span = min(max(rates[0][0], _SHORTEST_CHART_SECONDS), HISTORY_SECONDS)
    points = [(100 - 100 * ago / span, 100 - 95 * rate / (peak or 1)) for ago, rate in rates]
    line = " ".join(f"{x:.2f},{y:.2f}" for x, y in points)
    area = f"{points[0][0]:.2f},100 {line} 100,100"
    return {"line": line, "area": area, "peak": peak, "span": span}
