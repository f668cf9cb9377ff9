"""A timeline of tasks, transfers and workloads, in the Trace Event format that Perfetto reads."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

from edgepool.ops.errors import InputError
from edgepool.ops.runtime.backend import Event

Span: TypeAlias = tuple[str, str, float, float, dict[str, Any]]
"""A category, a name, the start and the length in seconds, and details."""

_OPENING = '{"traceEvents": ['


class Recorder:
    """Gathers spans, on the clock of `time.perf_counter`."""

    def __init__(self) -> None:
        self.spans: list[Span] = []

    @contextmanager
    def span(self, category: str, name: str, **details: Any) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.spans.append((category, name, start, time.perf_counter() - start, details))

    def workload(self, event: Event) -> None:
        """Records one execution of a workload. Pass this method as a profiler."""
        details = {"kind": event.kind, "backend": event.backend}
        self.spans.append(("workload", event.id, event.start, event.seconds, details))


class TraceFile:
    """Writes spans as they come. A worker shows as a process, and each slot as a thread of it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            _check_replaceable(path)
            self._file = open(path, "w", encoding="utf-8")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"Cannot write the trace {path}: {error.strerror}.") from None
        self._file.write(_OPENING)
        self._separator = "\n"
        self._workers: dict[str, int] = {}
        self._slots: dict[tuple[str, str], int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._file.write("\n]}\n")

    def write(self, worker: str, slot: str, spans: Iterable[Span]) -> None:
        lane = self._lane(worker, slot)
        for category, name, start, seconds, details in spans:
            times = {"ts": round(start * 1e6, 1), "dur": round(seconds * 1e6, 1)}
            self._event(ph="X", cat=category, name=name, args=details, **times, **lane)

    def _lane(self, worker: str, slot: str) -> dict[str, int]:
        is_new = (worker, slot) not in self._slots
        lane = {
            "pid": self._workers.setdefault(worker, len(self._workers) + 1),
            "tid": self._slots.setdefault((worker, slot), len(self._slots) + 1),
        }
        if is_new:
            self._event(ph="M", name="process_name", args={"name": worker}, **lane)
            self._event(ph="M", name="thread_name", args={"name": slot}, **lane)
        return lane

    def _event(self, **event: Any) -> None:
        self._file.write(self._separator + json.dumps(event))
        self._separator = ",\n"


def tracing(path: str | None) -> contextlib.AbstractContextManager[TraceFile | None]:
    return TraceFile(path) if path else contextlib.nullcontext()


def _check_replaceable(path: str | os.PathLike[str]) -> None:
    """A trace replaces only a trace, so that a slip cannot destroy an input or a result."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(len(_OPENING)) not in (b"", _OPENING.encode()):
                raise InputError(f"{path} exists, and is not a trace. Give --trace another name.")
