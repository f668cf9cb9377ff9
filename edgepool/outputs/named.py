"""What the writer of each format is given."""

from collections.abc import Sequence
from typing import NamedTuple

from edgepool.ops.rows.batch import Batch


class Named(NamedTuple):
    """Records of rows that succeeded, in input order, with their ids."""

    ids: Sequence[str | int]
    batch: Batch
