"""What the writer of each format is given."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import ResultForm

if TYPE_CHECKING:
    from edgepool.inputs.kept import Kept


class Named(NamedTuple):
    """Records of rows that succeeded, in input order, with their ids and kept cells."""

    ids: Sequence[str | int]
    batch: Batch
    kept: "Kept | None" = None


def check_kept_names(names: Iterable[str], form: ResultForm) -> None:
    """Refuses a kept column whose name the results have in any format."""
    own = ["id", "_ids", "error", "outputs", "objects", *map(re.escape, form.names)]
    own += [rf"{re.escape(name)}_\d+|output_{re.escape(name)}" for name in form.plain_names]
    own += [r"top|top_label|(index|label|score)_\d+"] if form.top else []
    for name in filter(re.compile("|".join(own)).fullmatch, names):
        mend = "Give it to --id-column" if name == "id" else "Leave it out of --keep"
        raise InputError(
            f"The results have a field {name!r} of their own, so the column of that name cannot "
            f"be kept. {mend}, or rename it."
        )
