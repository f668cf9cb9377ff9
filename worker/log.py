"""A worker's log."""

import logging

log = logging.getLogger("edgepool")


def start_log(level: int, source: str) -> None:
    """One plain line for each event. Of Celery's own log, only critical lines are shown."""
    handler = logging.StreamHandler()
    form = "%(asctime)s %(source)s: %(message)s"
    handler.setFormatter(logging.Formatter(form, "%H:%M:%S", defaults={"source": source}))
    log.handlers, log.propagate = [handler], False
    log.setLevel(level)
    critical = logging.StreamHandler()
    critical.setLevel(logging.CRITICAL)
    logging.getLogger().handlers = [critical]
    logging.captureWarnings(True)
