"""JSON Lines. NaN and infinity, which JSON lacks, are null."""

from collections.abc import Iterable
from typing import BinaryIO

import orjson

from edgepool.ops.rows.pipeline import ResultForm
from edgepool.outputs.named import Named
from edgepool.outputs.records import records

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE


def write(file: BinaryIO, form: ResultForm, pieces: Iterable[Named]) -> None:
    for piece in pieces:
        file.writelines(orjson.dumps(record, str, _OPTIONS) for record in records(form, piece))
