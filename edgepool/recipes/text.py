"""Text to a model's inputs, grouped by length.

This happens before rows are sent, since only rows whose lengths are known can be grouped exactly.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from edgepool.inputs.source import NO_ROWS, Source
from edgepool.inputs.spool import Parsed, SpooledSource
from edgepool.inputs.texts import Texts
from edgepool.ops.compiler.tensor import Array, TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.rows.batch import Batch
from edgepool.options import JobOptions
from edgepool.recipes.assembly import Assembly, assemble
from edgepool.recipes.intake import for_tensors
from edgepool.recipes.media import with_children
from edgepool.recipes.padding import Padding, choose_padding
from edgepool.recipes.passages import END, START, PassageCutter, PassageRows
from edgepool.recipes.text_config import MAX_TOKENS, TextConfig
from edgepool.recipes.token_ports import ports_for
from edgepool.recipes.tokenizer import Encoded, Tokenizer
from edgepool.recipes.tokenizer_files import tokenizer_file

_USUAL_TOKENS = 512
_PARENT_TOKENS = 2**15
_SAMPLE_TOKENS, _CHECKED_TOKENS = 32, 1024
"""The lengths at which shapes are worked out. That is slow at the longest that models allow."""

_POOLED_WINDOW, _TOKEN_WINDOW = 8192, 256
"""How many rows are grouped at a time. Their results are later put back in order in memory."""

_PLANNING_A_NODE = 800_000
"""Planning one node for a new length takes about as long as this many multiplications."""

_MOST_SPARE_TOKENS = 256


def takes_text(ports: Sequence[Port], model: str | None, options: JobOptions) -> bool:
    if options.tokenizer or any(port.name == "input_ids" for port in ports):
        return True
    are_whole = all((port.dtype or "").startswith("int") for port in ports)
    return are_whole and tokenizer_file(model, None) is not None


def _longest(
    options: JobOptions, tokenizer: Tokenizer, stated: int | None, room: int | None
) -> int:
    """The length to cut texts to. The publisher has `stated` one, and the model has `room`."""
    most = min(room or MAX_TOKENS, MAX_TOKENS)
    # tokenizer.json's limit comes last: it is whatever was in use when the file was saved.
    own = stated or room or tokenizer.truncation.get("max_length") or _USUAL_TOKENS
    option = "--chunk" if options.chunk else "--max-tokens"
    longest: int = options.chunk or options.max_tokens or min(own, most)
    if longest > most:
        raise InputError(f"The model takes at most {most} tokens. Lower {option}.")
    if len(next(tokenizer.encode([""], MAX_TOKENS)).ids) >= longest:
        raise InputError(f"{option} {longest} leaves no room for any text.")
    return longest


class Tokens:
    """Makes the rows of its `assembly` from text. It keeps no state, so threads may share it."""

    def __init__(self, graph: FrozenGraph, model: str | None, options: JobOptions) -> None:
        if len(ids := ports_for(graph.inputs, "ids")) != 1:
            raise InputError(
                f"Text fills token ids, a mask, token types and positions, but the model takes "
                f"{[port.name for port in graph.inputs]}. "
                "Fix the others with --constant NAME=VALUE."
            )
        if (path := tokenizer_file(model, options.tokenizer)) is None:
            raise InputError(
                "Text needs the model's tokenizer.json or vocab.txt. "
                "Put it beside the model, or give --tokenizer."
            )
        if options.chunk and options.max_tokens:
            raise InputError("--chunk cuts nothing off, so leave out --max-tokens.")
        if options.overlap and not options.chunk:
            raise InputError("--overlap is what passages share. Add --chunk.")
        config = TextConfig.beside(model, path if options.tokenizer else None)
        prefix = config.prefix if options.prefix is None else options.prefix
        self._tokenizer = tokenizer = Tokenizer(path, config, prefix)
        dims = ids[0].dims or (None,)
        fixed = dims[-1] if isinstance(dims[-1], int) else 0
        first_position, positions = config.positions(graph)
        self.longest = _longest(options, tokenizer, fixed or config.limit, fixed or positions)
        checked = options.chunk or options.max_tokens or min(self.longest, _CHECKED_TOKENS)
        lengths = fixed or min(_SAMPLE_TOKENS, self.longest - 1), fixed or checked
        short, long = (
            {p.name: TensorInfo(np.dtype(p.dtype or "int64"), (length,)) for p in graph.inputs}
            for length in lengths
        )
        intake = for_tensors(graph, short, long)
        self.assembly: Assembly = assemble(intake, model, options, bool(prefix))
        # An embedding head may have added a mask to the model's own inputs.
        ports = *graph.inputs, *self.assembly.pipeline.graph.inputs[len(graph.inputs) :]
        plain = Padding(ports, first_position, tokenizer.padding.get("pad_id", 0), fixed)
        self._padding = choose_padding(self.assembly, plain, tokenizer, config)
        self._passages: PassageRows | None = None
        if options.chunk:
            self.assembly = with_children(self.assembly, None, (START, END))
            cutter = PassageCutter(tokenizer, options.chunk, options.overlap)
            # Kept cells go by the row's number, so a table's row stays one parent.
            at_most = None if options.keep else max(_PARENT_TOKENS // options.chunk, 1)
            self._passages = PassageRows(cutter, self._padded, at_most)

    def source(self, texts: Iterable[Texts]) -> Source:
        notes = {"truncated": 0, "max_tokens": self.longest}
        if self._passages:
            source = self._passages.source(texts, notes)
        else:
            source = SpooledSource(self._parse(texts, notes))
            source.regroup = self._regroup
        source.notes = notes
        return source

    def _padded(self, row: Encoded) -> dict[str, Array]:
        return self._padding.columns([row], self._padding.length(len(row.ids), self.longest))

    def _parse(self, texts: Iterable[Texts], notes: dict[str, int]) -> Iterator[Parsed]:
        """Groups a window of rows at a time, and counts the `truncated` ones in `notes`."""
        window = _POOLED_WINDOW if self.assembly.is_pooled else _TOKEN_WINDOW
        groups: defaultdict[int, list[tuple[int, Encoded]]] = defaultdict(list)
        start, first, descending = 0, 0, True
        for entries, faults, ids in texts:
            failures = {start + position: why for position, why in faults.items()}
            for row, encoded in enumerate(self._tokenizer.encode(entries, self.longest), start):
                if row in failures or not encoded.ids:
                    failures.setdefault(row, "The text has no tokens.")
                    continue
                notes["truncated"] += encoded.is_cut
                groups[self._padding.length(len(encoded.ids), self.longest)].append((row, encoded))
                if row - first >= window:
                    yield from self._emptied(groups, descending)
                    # Lengths fall and rise in turn, so that a task's cost never jumps.
                    first, descending = row, not descending
            yield Parsed(Batch(NO_ROWS, {}, failures), ids)
            start += len(entries)
        yield from self._emptied(groups, descending)

    def _regroup(self, chunks: Iterator[Batch]) -> Iterator[Batch]:
        """Leaves only the padding that is cheaper than another plan."""
        if not self._padding.buckets:
            return chunks
        return self._padding.joined(chunks, self._spare_tokens)

    @functools.cached_property
    def _spare_tokens(self) -> int:
        """How many tokens of padding cost as much as a plan."""
        pipeline = self.assembly.pipeline
        sample = pipeline.survey.tensors[self._padding.ports[0].name].shape[-1]
        plan = _PLANNING_A_NODE * len(pipeline.graph.nodes)
        return min(plan * sample // max(pipeline.survey.multiplications, 1), _MOST_SPARE_TOKENS)

    def _emptied(
        self, groups: dict[int, list[tuple[int, Encoded]]], descending: bool
    ) -> Iterator[Parsed]:
        for length in sorted(groups, reverse=descending):
            rows, encoded = zip(*groups.pop(length), strict=True)
            yield Parsed(Batch(np.array(rows), self._padding.columns(encoded, length)))
