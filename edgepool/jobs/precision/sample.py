"""A seeded sample of a job's rows, as its graph gets them."""

import functools
import hashlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edgepool.inputs.source import NO_ROWS, Source
from edgepool.jobs.precision.trials import Machine
from edgepool.ops import wire
from edgepool.ops.errors import RowError
from edgepool.ops.graph.stored import graph_identity
from edgepool.ops.rows.batch import Batch, RowStep
from edgepool.ops.rows.children import CHILDREN, nested_children
from edgepool.ops.rows.findings import THEN
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.ops.rows.team import apply_steps

_MOST_BYTES, _MOST_PARENTS, _WIDEST_SPACING = 2**27, 12, 8
_CROPS_A_PHOTO = 4
_DRAWS = 4
"""Rows that fail are replaced, from up to so many times as many as are wanted."""


class Sample(NamedTuple):
    """`rows(n)` gives up to `n` of the `size`, in a seeded order. `digest` covers their content.

    Both are functions, since a choice that is cached or kept needs no row to be decoded or read.
    """

    size: int
    digest: Callable[[int], bytes]
    rows: Callable[[int], Batch]
    when_empty: str = ""
    """The error to give if it has no rows. Without one, the job runs in float32."""


def sample_of(pipeline: RowPipeline, source: Source) -> Sample:
    drawing = _Drawing(pipeline, source)
    return Sample(
        drawing.count, drawing.digest, lambda wanted: _filled(drawing.rows(wanted), wanted)
    )


def sample_in_memory(batch: Batch, enter: RowStep) -> Sample:
    def rows(wanted: int) -> Batch:
        return _filled(iter([enter.apply(batch.only(_seeded(len(batch), wanted)))]), wanted)

    return Sample(len(batch), lambda wanted: _digest([rows(wanted)]), rows)


def crops_of(pipeline: RowPipeline, photos: Sample, machine: Machine) -> Sample:
    """For a second model: the objects that the first finds in float32."""
    assert pipeline.then
    before = pipeline.then.pipeline.before

    def crops(rows: Batch) -> Iterator[Batch]:
        detector = machine.open(pipeline.graph, rows)
        for at in range(len(rows)):
            found = apply_steps(pipeline.after, detector.run(rows.part(at, at + 1)))
            for own in filter(None, found.columns.get(THEN, ())):
                count = len(next(iter(own.values())))
                yield apply_steps(before, Batch(np.arange(count), own).part(0, _CROPS_A_PHOTO))

    def rows(wanted: int) -> Batch:
        return _filled(crops(given), wanted) if len(given := photos.rows(wanted)) else given

    def digest(wanted: int) -> bytes:
        first = graph_identity(pipeline.graph), pipeline.before, pipeline.after
        return wire.pack(first) + photos.digest(wanted)

    return Sample(photos.size, digest, rows)


def _filled(parts: Iterator[Batch], wanted: int) -> Batch:
    """Takes parts until there are enough rows, or as many as memory should hold, and mixes them."""
    taken = [Batch(NO_ROWS, {})]
    for part in parts:
        taken.append(part)
        if sum(map(len, taken)) >= wanted or sum(x.nbytes for x in taken) > _MOST_BYTES:
            break
    whole = Batch.join(taken)
    mixed = whole.only(_seeded(len(whole), wanted))
    return Batch(np.arange(len(mixed)), mixed.columns)


def _seeded(count: int, wanted: int) -> list[int]:
    return random.Random(0).sample(range(count), min(count, wanted))


def _digest(batches: Iterable[Batch]) -> bytes:
    digest = hashlib.sha256()
    for batch in batches:
        digest.update(wire.pack((batch.rows, dict(batch.columns))))
    return digest.digest()


class _Drawing:
    """Where rows give many records, it takes a few from each of several rows."""

    def __init__(self, pipeline: RowPipeline, source: Source) -> None:
        self._pipeline, self._source = pipeline, source
        self.count = source.count if source.children is None else int(source.children.sum())

    def digest(self, wanted: int) -> bytes:
        return _digest(self._read(self._draws(wanted)[0]))

    def rows(self, wanted: int) -> Iterator[Batch]:
        draws, splitter = self._draws(wanted), self._pipeline.splitter
        entering = functools.partial(apply_steps, self._pipeline.before)
        for parent in (parent for draw in draws for parent in self._read(draw)):
            if splitter or CHILDREN in parent.columns:
                yield from map(entering, self._children(parent, -(-wanted // len(draws[0]))))
            else:
                yield entering(parent)

    def _draws(self, wanted: int) -> list[list[int]]:
        parents = self._source.count
        size = min(max(-(-wanted * parents // max(self.count, 1)), _MOST_PARENTS), wanted, parents)
        rows = _seeded(parents, _DRAWS * size)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _read(self, rows: Sequence[int]) -> Iterator[Batch]:
        skip = np.ones(self._source.count, bool)
        skip[rows] = False
        return filter(len, self._source.batches(1, skip))

    def _children(self, parent: Batch, wanted: int) -> Iterator[Batch]:
        splitter, counts = self._pipeline.splitter, self._source.children
        split = splitter.children if splitter else nested_children
        count = wanted if counts is None else int(counts[parent.rows[0]])
        spacing = min(max(count // wanted, 1), _WIDEST_SPACING)
        runs = split({name: column[0] for name, column in parent.columns.items()})
        children = (
            Batch(parent.rows, {name: column[at : at + 1] for name, column in run.items()})
            for run in runs
            for at in range(len(next(iter(run.values()))))
        )
        try:
            yield from itertools.islice(children, 0, wanted * spacing, spacing)
        except RowError:  # The job itself reports a damaged stretch.
            return
