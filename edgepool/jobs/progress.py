"""Rows done, their rate and the time left, on stderr."""

import collections
import shutil
import sys
import time
from types import TracebackType
from typing import Self, TextIO

_RATE_SECONDS = 20.0
_REDRAW_SECONDS, _LOG_SECONDS = 0.1, 10.0
_BAR_WIDTH = 30


class Progress:
    """A bar on a terminal. A log gets a line now and then."""

    def __init__(self, total: int, done: int, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stderr
        self._is_terminal = self._stream.isatty()
        self._total, self._done = total, done
        self._shown = time.monotonic()
        self._marks: collections.deque[tuple[float, int]] = collections.deque()

    def __enter__(self) -> Self:
        if self._is_terminal:
            self._show()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._is_terminal:
            self._show()
            print(file=self._stream)

    def advance(self, rows: int) -> None:
        """The rate is counted from the first result, so that start-up does not spoil it."""
        self._done += rows
        now = time.monotonic()
        self._marks.append((now, self._done))
        while len(self._marks) > 2 and now - self._marks[1][0] > _RATE_SECONDS:
            self._marks.popleft()
        if now - self._shown >= (_REDRAW_SECONDS if self._is_terminal else _LOG_SECONDS):
            self._shown = now
            self._show()

    def _show(self) -> None:
        line = f"{self._done:,}/{self._total:,} rows  {self._outlook()}"
        if not self._is_terminal:
            print(line, file=self._stream, flush=True)
            return
        columns = shutil.get_terminal_size().columns
        width = max(min(_BAR_WIDTH, columns - len(line) - 4), 0)
        bar = ("#" * (width * self._done // self._total)).ljust(width, "-")
        print(f"\r{f'[{bar}] {line}'[: columns - 1]}\x1b[K", end="", file=self._stream, flush=True)

    def _outlook(self) -> str:
        if len(self._marks) < 2 or self._marks[0][1] == self._done:
            return "starting" if self._done < self._total else ""
        (start, first), (end, last) = self._marks[0], self._marks[-1]
        rate = (last - first) / max(end - start, 1e-6)
        minutes, seconds = divmod(round((self._total - last) / rate), 60)
        left = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        return f"{rate:,.{0 if rate >= 100 else 1}f} rows/s  {left} left"
