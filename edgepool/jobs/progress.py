"""Rows done, their rate and the time left, on stderr."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_LOG_SECONDS, _NOTEBOOK_SECONDS = 10.0, 0.25
_WIDTH = 30


@contextlib.contextmanager
def progress_bar(
    total: int | None, done: int = 0, unit: str = "rows"
) -> Iterator[Callable[[int], None]]:
    """Gives a function that adds finished rows. Without a `total`, nothing is shown.

    A terminal or a notebook gets a bar, and a log a line now and then. A notebook's bar is plain
    text, since rich draws nothing there without ipywidgets.
    """
    bar: Progress | None = None
    is_notebook = "ipykernel" in sys.modules and not sys.stderr.isatty()
    is_live = sys.stderr.isatty()
    due = time.monotonic() + (0 if is_notebook else _LOG_SECONDS)

    def advance(rows: int) -> None:
        nonlocal bar, done, due
        done += rows
        is_due = not is_live and time.monotonic() >= due
        if total is None or not (bar or is_live or is_due):
            return
        if bar is None:
            bar = stack.enter_context(_bar(total, done)) if is_live else _bar(total, done)
        task = bar.tasks[0]
        bar.update(task.id, completed=done)
        task.description = f"{done:,}/{total:,} {unit}"
        if task.speed:
            left = timedelta(seconds=task.time_remaining or 0)
            task.description += f"  {task.speed:,.{int(task.speed < 100)}f} {unit}/s  {left} left"
        if is_notebook and (is_due or done >= total):
            due = time.monotonic() + _NOTEBOOK_SECONDS
            drawn = ("█" * (_WIDTH * done // max(total, 1))).ljust(_WIDTH, "░")
            print(f"\r{drawn} {task.description:60}", end="", file=sys.stderr, flush=True)
        elif is_due:
            due = time.monotonic() + _LOG_SECONDS
            print(task.description, file=sys.stderr, flush=True)

    with contextlib.ExitStack() as stack:
        advance(0)
        if is_notebook and bar:
            stack.callback(print, file=sys.stderr)
        yield advance


def _bar(total: int, done: int) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    console = Console(stderr=True)
    bar = Progress(BarColumn(_WIDTH), "{task.description}", console=console, refresh_per_second=4)
    bar.add_task("", total=total, completed=done)
    return bar
