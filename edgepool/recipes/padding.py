"""Rows of tokens as a model's inputs, and how they may be padded without changing its results."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgepool.ops.cache import read_entry, write_entry
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import Error
from edgepool.ops.graph.frozen import Port
from edgepool.ops.graph.stored import graph_identity
from edgepool.ops.immutable import immutable
from edgepool.ops.mapped import release
from edgepool.ops.multiples import round_up
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.registry import Backends
from edgepool.ops.wire import pack
from edgepool.recipes.assembly import Assembly
from edgepool.recipes.text_config import TextConfig
from edgepool.recipes.token_ports import ports_for, role
from edgepool.recipes.tokenizer import Encoded, Tokenizer

_TRIAL_PADDING = 3
_ROUNDING = 1e-5
"""Results that differ by less than this share of their largest value count as the same."""


@immutable
class Padding:
    """Rows are padded to `least` tokens, to a `multiple`, or with `buckets` to share lengths."""

    ports: Sequence[Port]
    first_position: int
    id: int
    least: int = 0
    multiple: int = 1
    buckets: bool = False
    is_left: bool = False

    def length(self, tokens: int, limit: int) -> int:
        # Buckets go up in steps of about an eighth. They are part of a saved job's fingerprint.
        step = max(2 ** (tokens.bit_length() - 4), 2) if self.buckets else self.multiple
        return max(min(int(round_up(tokens, step)), limit), self.least)

    def columns(self, rows: Sequence[Encoded], length: int) -> dict[str, Array]:
        lengths = np.array([len(row.ids) for row in rows])[:, np.newaxis]
        places = np.tile(np.arange(length), (len(rows), 1))
        if self.is_left:
            places -= length - lengths
        mask = (places >= 0) & (places < lengths)
        ids, types = np.full_like(places, self.id), np.zeros_like(places)
        ids[mask] = [id for row in rows for id in row.ids]
        types[mask] = [type for row in rows for type in row.types]
        positions = np.maximum(places, 0) + self.first_position
        arrays = {"ids": ids, "mask": mask, "types": types, "positions": positions}
        return {port.name: arrays[role(port)].astype(port.dtype or "int64") for port in self.ports}

    def joined(self, chunks: Iterator[Batch], spare_tokens: int) -> Iterator[Batch]:
        """Groups rows by length, and joins two groups if that adds at most `spare_tokens`."""
        held = None
        for chunk in self._unpadded(chunks):
            if held and chunk and not chunk.failures:
                short, long = sorted((held, chunk), key=self._length_of)
                length = self._length_of(long)
                if 0 < len(short) * (length - self._length_of(short)) <= spare_tokens:
                    held = Batch.join([long, self._lengthened(short, length)])
                    continue
            if held is not None:
                yield held
            held = chunk
        if held is not None:
            yield held

    def _unpadded(self, chunks: Iterator[Batch]) -> Iterator[Batch]:
        """Splits each chunk by its rows' own lengths, in the chunks' rising or falling order."""
        mask, last = ports_for(self.ports, "mask")[0].name, math.inf
        for chunk in chunks:
            if chunk.failures:
                yield chunk.only_failures()
            if not len(chunk):
                continue
            lengths = np.count_nonzero(chunk.columns[mask], axis=1)
            own = set(lengths.tolist())
            for length in sorted(own, reverse=last > max(own)):
                alike, last = chunk.only(np.flatnonzero(lengths == length)), length
                columns = {name: np.asarray(x)[:, :length] for name, x in alike.columns.items()}
                yield alike.with_columns(columns)

    def _length_of(self, chunk: Batch) -> int:
        return len(chunk.columns[self.ports[0].name][0])

    def _lengthened(self, chunk: Batch, length: int) -> Batch:
        columns = self.columns([Encoded([], [])] * len(chunk), length)
        for name, column in columns.items():
            column[:, : self._length_of(chunk)] = chunk.columns[name]
        return chunk.with_columns(columns)


def choose_padding(
    assembly: Assembly, plain: Padding, tokenizer: Tokenizer, config: TextConfig
) -> Padding:
    """`plain` pads on the right, and only to the length that the model fixes, if it does."""
    pipeline, saved = assembly.pipeline, tokenizer.padding
    pools_itself = assembly.is_pooled and not assembly.pools_tokens
    side = config.tokenizer.get("padding_side", str) or saved.get("direction")
    if plain.least:
        return _for_fixed_length(pipeline, plain, tokenizer, config, pools_itself, side)
    if not assembly.is_pooled:
        return plain
    strategy = saved.get("strategy")
    least = strategy.get("Fixed", 0) if isinstance(strategy, dict) else 0
    multiple = saved.get("pad_to_multiple_of") or 1
    if pools_itself and not _reads_mask(pipeline, plain) and (least or multiple > 1):
        # Such a model cannot tell padding from text, and was trained with its tokenizer's.
        return replace(plain, least=least, multiple=multiple, is_left=_is_left(side))
    sample, has_mask = tokenizer.sample(), bool(ports_for(plain.ports, "mask"))
    trials = (plain, len(sample.ids)), (plain, len(sample.ids) + _TRIAL_PADDING)
    return replace(plain, buckets=has_mask and _agree(pipeline, sample, trials))


def _for_fixed_length(
    pipeline: RowPipeline,
    plain: Padding,
    tokenizer: Tokenizer,
    config: TextConfig,
    pools_itself: bool,
    side: object,
) -> Padding:
    """The publisher's padding token and side, unless `plain` gives the same results."""
    length, reads_mask = plain.least, _reads_mask(pipeline, plain)
    shapes = [pipeline.survey.tensors.get(port.name) for port in pipeline.graph.outputs]
    pools_itself &= not any(info and length in info.shape[:2] for info in shapes)
    if reads_mask and not pools_itself:
        return plain
    ids = tokenizer.padding.get("pad_id"), tokenizer.pad_id, config.model.get("pad_token_id", int)
    is_left = _is_left(side) if side else reads_mask and _reads_last_place(pipeline, length)
    pad_id = next((id for id in ids if id is not None), 0)
    proper, sample = replace(plain, id=pad_id, is_left=is_left and pools_itself), tokenizer.sample()
    if proper == plain or len(sample.ids) >= length:
        return proper
    return plain if _agree(pipeline, sample, [(plain, length), (proper, length)]) else proper


def _is_left(side: object) -> bool:
    return str(side).lower() == "left"


def _reads_mask(pipeline: RowPipeline, padding: Padding) -> bool:
    masks = {port.name for port in ports_for(padding.ports, "mask")}
    return any(masks.intersection(node.inputs) for node in pipeline.graph.data_nodes)


def _agree(pipeline: RowPipeline, row: Encoded, trials: Sequence[tuple[Padding, int]]) -> bool:
    """Whether the model gives the same results for a row that is padded in two ways.

    A mask is no proof of that. A model may read its last place, or quantise by a whole row's range.
    Running it takes longer than many jobs, so the answer is kept in the cache.
    """
    given = [padding.columns([row], length) for padding, length in trials]
    key = pack((graph_identity(pipeline.graph), pipeline.before, given, _ROUNDING))
    entry = Path("padding-trials", hashlib.sha256(key).hexdigest()[:32])
    if (answer := read_entry(entry)) is None:
        write_entry(entry, answer := bytes([_results_agree(pipeline, given)]))
    return bool(answer[0])


def _results_agree(pipeline: RowPipeline, given: Sequence[dict[str, Array]]) -> bool:
    executor, results = Executor(pipeline.graph, ["reference"], Backends()), []
    try:
        for columns in given:
            batch = Batch(np.arange(1), columns)
            for step in pipeline.before:
                batch = step.apply(batch)
            results.append([np.array(x, float) for x in executor.map(batch.columns, 1).values()])
    except Error:
        return False
    finally:
        for weights in pipeline.graph.constants.values():
            release(weights)
    return all(
        a.shape == b.shape and np.allclose(a, b, 0, _ROUNDING * np.abs(a).max(initial=1))
        for a, b in zip(*results, strict=True)
    )


def _reads_last_place(pipeline: RowPipeline, length: int) -> bool:
    """Whether the model takes the vector at the end of a row, as `tokens[:, -1]` does."""
    constants, tensors = pipeline.graph.constants, pipeline.survey.tensors
    return any(
        node.kind in ("Gather", "Slice")
        and len(node.inputs) > 1
        and np.ravel(constants.get(node.inputs[1], [])).tolist() in ([-1], [length - 1])
        and (info := tensors.get(node.inputs[0])) is not None
        and info.shape[-2:-1] == (length,)
        for node in pipeline.graph.data_nodes
    )
