"""A COCO file of objects. An image's id is its place in the file from 1, and a category's is the
class's index.
"""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import orjson

from edgepool.ops.rows.findings import SIZE
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.outputs.named import Named
from edgepool.outputs.records import records


def write(file: BinaryIO, form: ResultForm, pieces: Iterable[Named]) -> None:
    seen = set(range(len(form.labels or ())))
    file.write(b'{"info":{},"licenses":[]')
    _write_list(file, b"images", _images(form, pieces))
    _write_list(file, b"annotations", _annotations(form, pieces, seen))
    names = ({"id": index, "name": form.label_of(index) or str(index)} for index in sorted(seen))
    _write_list(file, b"categories", names)
    file.write(b"}\n")


def _images(form: ResultForm, pieces: Iterable[Named]) -> Iterator[dict[str, Any]]:
    number = 0
    for piece in pieces:
        sizes = np.asarray(piece.batch.columns[SIZE]).tolist()
        for record, (width, height) in zip(records(form, piece), sizes, strict=True):
            number += 1
            image = {"id": number, "file_name": str(record["id"]), "width": width, "height": height}
            yield image | {name: record[name] for name in form.keys}


def _annotations(
    form: ResultForm, pieces: Iterable[Named], seen: set[int]
) -> Iterator[dict[str, Any]]:
    """Adds each category to `seen`."""
    number = 0
    for image, record in enumerate((x for piece in pieces for x in records(form, piece)), 1):
        for found in record["objects"]:
            left, top, right, bottom = found.pop("box")
            width, height, number = round(right - left, 2), round(bottom - top, 2), number + 1
            seen.add(category := found.pop("index"))
            del found["label"]
            yield {
                "id": number,
                "image_id": image,
                "category_id": category,
                "bbox": [left, top, width, height],
                "area": round(width * height, 4),
                "iscrowd": 0,
                **found,
            }


def _write_list(file: BinaryIO, name: bytes, entries: Iterable[dict[str, Any]]) -> None:
    file.write(b',\n"%s":[' % name)
    for place, entry in enumerate(entries):
        file.write(b",\n" if place else b"\n")
        file.write(orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY))
    file.write(b"]")
