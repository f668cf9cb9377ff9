"""Decides when a call is worth recording, and which tape serves a call."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from edgepool.ops.compiler.replay.structure import are_alike
from edgepool.ops.compiler.replay.tape import Tape

A = TypeVar("A")
R = TypeVar("R")
_MOST_TAPES = 8
_FIRST_RECORDED_CALL = 5
"""Recording costs about four plain calls, so it waits until as much has gone on those."""


class Replayer(Generic[A, R]):
    """Gives what a pure function of sizes gives, from a tape if one holds for the argument.

    The plain calls between recordings grow by half each time, so tapes that never hold cost little.
    """

    def __init__(self, function: Callable[[A], R]) -> None:
        self._function = function
        self._tapes: deque[Tape] = deque(maxlen=_MOST_TAPES)
        self._unused: Tape | None = None
        self._recent: deque[A] = deque(maxlen=_FIRST_RECORDED_CALL)
        self._plain_calls, self._next_recorded = 0, _FIRST_RECORDED_CALL

    def __call__(self, argument: A) -> R:
        for tape in self._tapes:
            with contextlib.suppress(Exception):  # A real error comes again from the plain call.
                replayed: R = tape.replay(argument)
                self._unused = None if tape is self._unused else self._unused
                return replayed
        result = self._function(argument)
        self._plain_calls += 1
        if self._plain_calls >= self._next_recorded:
            self._next_recorded += self._next_recorded // 2
            self._record(argument, result)
        self._recent.append(argument)
        return result

    def _record(self, argument: A, expected: R) -> None:
        """Code may fail on a `Size`, or tell it from an `int`. Its tape is then dropped."""
        with contextlib.suppress(Exception):
            tape = Tape(self._function, argument, self._recent[0])
            if are_alike(tape.replay(argument), expected):
                if self._unused is not None:  # It never served a call, so it may be pinned.
                    self._tapes.remove(self._unused)
                self._tapes.appendleft(tape)
                self._unused = tape
