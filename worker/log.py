"""A worker's log."""

import logging

log = logging.getLogger("edgepool")


def start_log(level: int, source: str) -> None:
    """One plain line for each event. Celery's own lines, which may quote a URL, stay out."""
    handler = logging.StreamHandler()
    form = "%(asctime)s %(source)s: %(message)s"
    handler.setFormatter(logging.Formatter(form, "%H:%M:%S", defaults={"source": source}))
    log.handlers, log.propagate = [handler], False
    log.setLevel(level)
    logging.getLogger().handlers = [logging.NullHandler()]
    logging.captureWarnings(True)
