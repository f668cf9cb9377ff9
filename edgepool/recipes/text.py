"""Text to token ids, grouped by length.

This happens before rows are sent, since only rows whose lengths are known can be grouped exactly.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from edgepool.extras import needs_extra
from edgepool.hub import beside
from edgepool.inputs.source import NO_ROWS
from edgepool.inputs.spool import Parsed
from edgepool.inputs.text_files import read_json, read_text
from edgepool.inputs.texts import Texts
from edgepool.ops.compiler.tensor import Array, TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import Port
from edgepool.ops.rows.batch import Batch
from edgepool.options import JobOptions

Role = Literal["ids", "mask", "types", "positions"]
MAX_TOKENS = 2**17
_USUAL_TOKENS = 512
_POOLED_WINDOW, _TOKEN_WINDOW = 8192, 256
"""How many rows are grouped at a time. Their results are later put back in order in memory."""


def role(port: Port) -> Role:
    name = port.name.lower()
    if "mask" in name:
        return "mask"
    if "type" in name or "segment" in name:
        return "types"
    return "positions" if "position" in name else "ids"


def takes_text(ports: Sequence[Port], model: str | None, options: JobOptions) -> bool:
    if options.tokenizer or any(port.name == "input_ids" for port in ports):
        return True
    are_whole = all((port.dtype or "").startswith("int") for port in ports)
    return are_whole and beside(model, "tokenizer.json") is not None


class Tokens:
    """Makes a model's inputs from text."""

    def __init__(self, ports: Sequence[Port], model: str | None, options: JobOptions) -> None:
        self._ports = ports
        self._roles = [role(port) for port in ports]
        if self._roles.count("ids") != 1:
            raise InputError(
                f"Text fills token ids, a mask, token types and positions, but the model takes "
                f"{[port.name for port in ports]}. Fix the others with --constant NAME=VALUE."
            )
        dims = ports[self._roles.index("ids")].dims or (None,)
        self._fixed = dims[-1] if isinstance(dims[-1], int) else None
        path = Path(options.tokenizer) if options.tokenizer else beside(model, "tokenizer.json")
        path, spec = _read_tokenizer(path)
        self.longest = options.max_tokens or self._fixed or _published_limit(path, spec, model)
        if self.longest > (most := self._fixed or MAX_TOKENS):
            raise InputError(f"The model takes at most {most} tokens. Lower --max-tokens.")
        self._direction: Any = spec.truncation.direction if spec.truncation else "right"
        self._pad_id = spec.padding.pad_id if spec.padding else 0
        self._tokenizer = spec.compile()
        if self.longest <= len(self._tokenizer.encode("", padding=None, truncation=None)):
            raise InputError(f"--max-tokens {self.longest} leaves no room for any text.")

    def row(self, length: int) -> dict[str, TensorInfo]:
        shape = (self._fixed or min(length, self.longest),)
        return {
            port.name: TensorInfo(np.dtype(port.dtype or "int64"), shape) for port in self._ports
        }

    def parse(
        self, texts: Iterable[Texts], pooled: bool, notes: dict[str, int]
    ) -> Iterator[Parsed]:
        """Unless results are `pooled` over tokens, padding would show in them.

        `notes` counts the rows that are `truncated`.
        """
        pads = pooled and "mask" in self._roles
        padded: Callable[[int], int] = _bucket if pads else int
        window = _POOLED_WINDOW if pooled else _TOKEN_WINDOW
        groups: defaultdict[int, list[tuple[int, Any]]] = defaultdict(list)
        start, first, descending = 0, 0, True
        for entries, faults, ids in texts:
            failures = {start + position: why for position, why in faults.items()}
            for row, encoding in enumerate(self._encode(entries, notes), start):
                if row in failures or not len(encoding):
                    failures.setdefault(row, "The text has no tokens.")
                    continue
                length = self._fixed or min(padded(len(encoding)), self.longest)
                groups[length].append((row, encoding))
                if row - first >= window:
                    yield from self._emptied(groups, descending)
                    first, descending = row, not descending  # So a task's cost never jumps.
            yield Parsed(Batch(NO_ROWS, {}, failures), ids)
            start += len(entries)
        yield from self._emptied(groups, descending)

    def _encode(self, entries: Sequence[str | tuple[str, ...]], notes: dict[str, int]) -> list[Any]:
        from tokenizers import Truncation

        cut, probe = (Truncation(self.longest + n, direction=self._direction) for n in (0, 1))
        encodings = self._tokenizer.encode_batch(entries, padding=None, truncation=probe)
        for position, encoding in enumerate(encodings):
            if len(encoding) > self.longest:
                entry = entries[position]
                encodings[position] = self._tokenizer.encode(entry, padding=None, truncation=cut)
                notes["truncated"] += 1
        return list(encodings)

    def _emptied(
        self, groups: dict[int, list[tuple[int, Any]]], descending: bool
    ) -> Iterator[Parsed]:
        for length in sorted(groups, reverse=descending):
            rows, encodings = zip(*groups.pop(length), strict=True)
            arrays = self._arrays(encodings, length)
            columns = {
                port.name: arrays[role].astype(port.dtype or "int64")
                for port, role in zip(self._ports, self._roles, strict=True)
            }
            yield Parsed(Batch(np.array(rows), columns))

    def _arrays(self, encodings: Sequence[Any], length: int) -> Mapping[Role, Array]:
        positions = np.tile(np.arange(length), (len(encodings), 1))
        mask = positions < np.array([len(encoding) for encoding in encodings])[:, np.newaxis]
        ids, types = np.full_like(positions, self._pad_id), np.zeros_like(positions)
        ids[mask] = [id for encoding in encodings for id in encoding.ids]
        types[mask] = [type for encoding in encodings for type in encoding.type_ids]
        return {"ids": ids, "mask": mask, "types": types, "positions": positions}


def _bucket(length: int) -> int:
    """Every new length costs a worker a plan, so lengths go up in steps of about an eighth."""
    step = max(2 ** (length.bit_length() - 4), 2)
    return int(-(-length // step) * step)


def _read_tokenizer(path: Path | None) -> tuple[Path, Any]:
    if path is None:
        raise InputError(
            "Text needs the model's tokenizer.json. Put it beside the model, or give --tokenizer."
        )
    with needs_extra("text", "Text"):
        from tokenizers import Tokenizer
    path = path / "tokenizer.json" if path.is_dir() else path
    text = read_text(path)
    try:
        return path, Tokenizer.from_str(text)
    except Exception as error:  # The library has no class of its own for this.
        raise InputError(f"{path} is not a tokenizer.json: {error}. Fetch it again.") from None


def _published_limit(path: Path, spec: Any, model: str | None) -> int:
    """sentence-transformers overrides its tokenizer's limit, so its config comes first."""

    def configured(name: str, key: str) -> int | None:
        file = beside(path, name) or beside(model, name)
        config = read_json(file) if file else {}
        limit = config.get(key) if isinstance(config, dict) else None
        return limit if isinstance(limit, int) and 0 < limit <= MAX_TOKENS else None

    return (
        configured("sentence_bert_config.json", "max_seq_length")
        or (int(spec.truncation.max_length) if spec.truncation else None)
        or configured("tokenizer_config.json", "model_max_length")
        or _USUAL_TOKENS
    )
