"""Text to token ids, cut to a limit.

The library's own truncation and padding stay off. Their interfaces differ between its versions,
and it would tokenise the whole of a long text only to drop most of it.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from edgepool.extras import needs_extra
from edgepool.ops.errors import InputError
from edgepool.recipes.text_config import TextConfig
from edgepool.recipes.tokenizer_files import read_tokenizer, special_token

Entry: TypeAlias = str | tuple[str, ...]
_FEW_CHARACTERS, _MOST_CHARACTERS = 2**15, 2**20
"""How much of a text is read at first and at most. The library may use 300 bytes a character."""

_SPARE_TOKENS = 64
"""A text that is clipped inside a word ends in wrong tokens, so this many more must come out."""


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int]
    is_cut: bool = False


class Tokenizer:
    """Threads may share it. `truncation` and `padding` are those that the file was saved with."""

    def __init__(self, path: Path, config: TextConfig, prefix: str) -> None:
        with needs_extra("text", "Text"):
            import tokenizers
        spec, truncation, padding = read_tokenizer(path, config)
        try:
            self.truncation, self.padding = dict(truncation or {}), dict(padding or {})
            loaded: Any = tokenizers.Tokenizer.from_str(spec)
            self._library = loaded.compile() if hasattr(loaded, "compile") else loaded  # From 1.0.
        except Exception as error:  # The library has no class of its own for this.
            raise InputError(f"{path} is not a tokenizer.json: {error}. Fetch it again.") from None
        self._prefix = prefix
        side = config.tokenizer.get("truncation_side", str) or self.truncation.get("direction")
        self._keeps_end = str(side).lower() == "left"
        pad = special_token(config.tokenizer, "pad")
        self.pad_id: int | None = self._library.token_to_id(pad) if pad else None
        self._size: int = self._library.get_vocab_size()
        self._some_text = f"a {self._library.id_to_token(self._size // 2)}"

    def encode(self, entries: Sequence[Entry], limit: int) -> Iterator[Encoded]:
        """Each text or pair, with its special tokens and at most `limit` tokens in all."""
        waiting: list[tuple[tuple[str, ...], bool]] = []
        characters = 0
        for count, entry in enumerate(entries, 1):
            whole = (entry,) if isinstance(entry, str) else entry
            first, *others = clipped = tuple(self._clipped(text, limit) for text in whole)
            waiting.append(((self._prefix + first, *others), clipped != whole))
            characters += len(self._prefix) + sum(map(len, clipped))
            if characters < _MOST_CHARACTERS // 4 and count < len(entries):
                continue
            inputs = [parts if len(parts) > 1 else parts[0] for parts, _ in waiting]
            encodings = self._library.encode_batch(inputs)
            for (parts, is_clipped), encoding in zip(waiting, encodings, strict=True):
                encoded = Encoded(encoding.ids, encoding.type_ids, is_clipped)
                yield self._cut(encoded, parts, limit) if len(encoded.ids) > limit else encoded
            waiting, characters = [], 0

    def count(self, text: str) -> int:
        return len(self._library.encode(text, add_special_tokens=False))

    def _clipped(self, text: str, limit: int) -> str:
        """Enough of a long text to give its first `limit` tokens, or its last."""
        size = _FEW_CHARACTERS
        while size < len(text):
            part = text[-size:] if self._keeps_end else text[:size]
            if size >= _MOST_CHARACTERS or self.count(part) > limit + _SPARE_TOKENS:
                return part
            size *= 2
        return text

    def _cut(self, encoded: Encoded, parts: tuple[str, ...], limit: int) -> Encoded:
        """Drops tokens of the text itself. Of a pair, the longer text gives way first."""
        specials = self._ids([""] * len(parts))
        total, room = len(encoded.ids) - len(specials), limit - len(specials)
        if room < 1:
            raise InputError(f"--max-tokens {limit} leaves no room for any text.")
        lengths, kept = [total], [room]
        if len(parts) > 1:
            lengths = [first := self.count(parts[0]), total - first]
            shorter = min(*lengths, room // 2)
            kept = [room - shorter, shorter] if first > lengths[1] else [shorter, room - shorter]
        keep = [True] * len(encoded.ids)
        for index, (length, wanted) in enumerate(zip(lengths, kept, strict=True)):
            start = self._specials_before(index, len(parts)) + sum(lengths[:index])
            start += 0 if self._keeps_end else wanted
            keep[start : start + length - wanted] = [False] * (length - wanted)
        ids, types = (list(itertools.compress(values, keep)) for values in encoded[:2])
        return Encoded(ids, types, is_cut=True)

    def _specials_before(self, index: int, texts: int) -> int:
        """How many of the special tokens come before one text of a pair, or before a lone text."""
        specials = self._ids([""] * texts)
        marked = self._ids([self._some_text if place == index else "" for place in range(texts)])
        return next((n for n, id in enumerate(specials) if id != marked[n]), len(specials))

    def _ids(self, parts: list[str]) -> list[int]:
        (encoding,) = self._library.encode_batch([tuple(parts) if len(parts) > 1 else parts[0]])
        return list(encoding.ids)

    def sample(self) -> Encoded:
        """A short row of different tokens from across the vocabulary, between the special ones."""
        specials = self._ids([""])
        start = self._specials_before(0, 1)
        ids = [*specials[:start], *(self._size * n // 8 for n in (3, 5, 6)), *specials[start:]]
        return Encoded(ids, [0] * len(ids))
