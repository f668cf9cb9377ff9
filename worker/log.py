"""A worker's log."""

import logging

log = logging.getLogger("edgepool")


def start_log(level: int, source: str) -> None:
    """One plain line for each event. Celery is heard only if it has to stop."""
    handler = logging.StreamHandler()
    form = "%(asctime)s %(source)s: %(message)s"
    handler.setFormatter(logging.Formatter(form, "%H:%M:%S", defaults={"source": source}))
    log.handlers, log.propagate = [handler], False
    log.setLevel(level)
    last_words = logging.StreamHandler()
    last_words.setLevel(logging.CRITICAL)
    logging.getLogger().handlers = [last_words]
    logging.captureWarnings(True)
