"""Cuts a long text into passages that each fit a number of tokens.

A passage is a slice of the text and is tokenised by itself, so its result is that of the slice.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgepool.inputs.source import NO_ROWS
from edgepool.inputs.spool import Parsed, SpooledSource
from edgepool.inputs.texts import Texts
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.children import CHILDREN, KEY
from edgepool.ops.runtime.columns import Column, joined_rows
from edgepool.recipes.tokenizer import Encoded, Tokenizer

START, END = "start", "end"
Padder = Callable[[Encoded], Mapping[str, Array]]
"""Gives the model's inputs for one row of tokens."""

_WORD = re.compile(r"\S{1,32}\s{0,32}|\s{1,32}")
"""A word with the space after it. A script without spaces is cut every so many characters."""


class Passage(NamedTuple):
    start: int
    end: int
    encoded: Encoded


class PassageCutter:
    """`limit` includes the special tokens and the prefix. Passages share up to `overlap` tokens."""

    def __init__(self, tokenizer: Tokenizer, limit: int, overlap: int) -> None:
        self._tokenizer, self._limit, self._overlap = tokenizer, limit, overlap
        self._room = limit - len(self._encode("").ids)
        if self._room <= overlap:
            raise InputError(
                f"--chunk {limit} leaves {max(self._room, 0)} tokens for text, so --overlap must "
                "be less than that."
            )

    def passages(self, text: str) -> Iterator[Passage]:
        """They follow one another with no gap, from the first character to the last."""
        if len(text) <= 16 * self._room and not (whole := self._encode(text)).is_cut:
            yield Passage(0, len(text), whole)
            return
        places, tokens = self._boundaries(text)
        first = reached = 0
        while reached < len(places) - 1:
            last = max(
                int(tokens.searchsorted(tokens[first] + self._room, "right")) - 1, reached + 1
            )
            # Words in their context may come to more tokens than they do alone.
            while (encoded := self._encode(text[places[first] : places[last]])).is_cut:
                if last > reached + 1:
                    last -= 1 + (last - reached - 1) // 16
                elif first < reached:
                    first += 1
                else:
                    break
            yield Passage(int(places[first]), int(places[last]), encoded)
            shared = (
                int(tokens.searchsorted(tokens[last] - self._overlap)) if self._overlap else last
            )
            first, reached = max(shared, first + 1), last

    def _encode(self, text: str) -> Encoded:
        return next(self._tokenizer.encode([text], self._limit))

    def _boundaries(self, text: str) -> tuple[Array, Array]:
        """The places where a passage may start or end, and about how many tokens precede each."""
        counts: dict[str, int] = {}

        def count(word: str) -> int:
            if word not in counts:
                counts[word] = self._tokenizer.count(" " + word.removesuffix(" "))
            return counts[word]

        def pieces() -> Iterator[tuple[int, int]]:
            yield 0, 0
            for match in _WORD.finditer(text):
                if count(match[0]) <= self._room - self._overlap:
                    yield match.end(), count(match[0])
                else:
                    yield from enumerate(map(count, match[0]), match.start() + 1)

        found = np.fromiter(pieces(), np.dtype((np.int32, 2)))
        return found[:, 0], np.cumsum(found[:, 1])


class PassageRows:
    """Texts as parents, whose children are their passages.

    A text with more than `most` passages is several parents, so that no task is endless.
    """

    def __init__(self, cutter: PassageCutter, padded: Padder, most: int | None) -> None:
        self._cutter, self._padded, self._most = cutter, padded, most

    def source(self, texts: Iterable[Texts], notes: dict[str, int]) -> SpooledSource:
        children: list[int] = []
        follows: list[bool] = []

        def parents() -> Iterator[Parsed]:
            for id, text, fault in _each(texts):
                found = (x for x in self._cutter.passages(text) if x.encoded.ids)
                run = [] if fault else list(itertools.islice(found, self._most))
                for count in itertools.count():
                    row = len(children)
                    children.append(len(run))
                    follows.append(count > 0)
                    notes["truncated"] += sum(passage.encoded.is_cut for passage in run)
                    failed = Batch(NO_ROWS, {}, {row: fault or "The text has no tokens."})
                    yield Parsed(self._parent(row, run) if run else failed, [id])
                    if fault or not (run := list(itertools.islice(found, self._most))):
                        break

        source = SpooledSource(parents())
        source.children, source.unit = np.array(children), "passages"
        source.follows = np.array(follows) if self._most else None
        return source

    def _parent(self, row: int, passages: Sequence[Passage]) -> Batch:
        starts, ends, encoded = zip(*passages, strict=True)
        rows = [self._padded(tokens) for tokens in encoded]
        columns: dict[str, Column] = {
            name: [joined_rows([own[name] for own in rows])] for name in rows[0]
        }
        columns |= {KEY + START: [np.array(starts)], KEY + END: [np.array(ends)]}
        return Batch(np.array([row]), columns | {CHILDREN: np.array([len(rows)])})


def _each(texts: Iterable[Texts]) -> Iterator[tuple[str | int, str, str | None]]:
    numbers = itertools.count()
    for entries, faults, ids in texts:
        for position, (entry, number) in enumerate(zip(entries, numbers, strict=False)):
            if not isinstance(entry, str):
                raise InputError("--chunk cuts single texts, and not pairs.")
            yield ids[position] if ids else number, entry, faults.get(position)
