"""What the numbers at a table model's ports mean. Graphs hold codes, and only clients hold text."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.immutable import immutable
from edgepool.ops.wire import travels

MISSING_MARKS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
"""How tables spell a missing value. One that is among a model's categories is that category."""

_UNKNOWN, _MISSING = -1, -2
_LISTED = 8


@travels
@immutable
class Schema:
    """A column is a place on the port's last axis."""

    vocabulary: tuple[str, ...] | None = None
    """At a port of text, the text that each code stands for. A missing text is ""."""

    optional: tuple[int, ...] = ()
    """The columns of an input in which the model handles a missing value."""

    categories: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """The columns of an input that take only certain integers or codes, with those."""

    classes: tuple[str, ...] = ()
    """At a classifier's scores, the names of the classes."""

    is_inverted: bool = False
    """Whether the class that is chosen has the lowest score, as in an SVM of two classes."""

    @property
    def is_text(self) -> bool:
        return self.vocabulary is not None

    @functools.cached_property
    def _codes(self) -> Mapping[str | None, int]:
        codes = {text: code for code, text in enumerate(self.vocabulary or ())}
        return dict.fromkeys((None, *MISSING_MARKS), codes.get("", _MISSING)) | codes

    def encode(self, texts: Iterable[str | None]) -> Array:
        codes = self._codes
        return np.array([codes.get(text, _UNKNOWN) for text in texts], np.int64)

    def faults(self, values: Array) -> Iterator[tuple[int, int, str]]:
        """The position and column of each value that the model does not take, and why."""
        rows = values.reshape(len(values), -1)
        gaps = rows == self._codes[None] if self.is_text else np.isnan(rows)
        gaps[:, [column for column in self.optional if column < rows.shape[1]]] = False
        for position, column in np.argwhere(gaps).tolist() if gaps.any() else ():
            yield position, column, "is empty"
        for column, known in self.categories:
            names = [repr(self.vocabulary[x] if self.vocabulary else x) for x in known[:_LISTED]]
            more = f" and {len(known) - _LISTED} more" if len(known) > _LISTED else ""
            why = f"holds a category that is not among {', '.join(names)}{more}"
            for position in np.flatnonzero(~np.isin(rows[:, column : column + 1], known)).tolist():
                yield position, column, why


def decode(vocabulary: Sequence[str], codes: Array) -> Array:
    """Every result has the width of the longest text, so that batches can be joined."""
    return np.asarray(_as_array(tuple(vocabulary))[codes])


@functools.lru_cache(4)
def _as_array(vocabulary: tuple[str, ...]) -> Array:
    return np.array(vocabulary, str)
