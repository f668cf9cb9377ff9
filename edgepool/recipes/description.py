"""What a model says of itself: in its own file, or in the config.json beside it."""

import ast
import contextlib
import functools
import json
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import field
from pathlib import Path
from typing import Any

from edgepool.hub import model_file
from edgepool.ops.errors import InputError
from edgepool.ops.immutable import immutable
from edgepool.recipes.publisher import published

_ULTRALYTICS_FILES = (
    "metadata.json",
    "temp_meta.txt",
    "meta.txt",
    "TFLITE_ULTRALYTICS_METADATA.json",
)
_METADATA_PROPS, _DELIMITED = 14, 2
"""The field of an ONNX model that holds its metadata, and protobuf's wire type for it."""

_DAMAGE = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, struct.error)


@immutable
class _Embedded:
    """What is in the model's file. `labels` go by the name of an output."""

    ultralytics: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, list[str]] = field(default_factory=dict)
    scaling: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    size: tuple[int, int] | None = None
    sample_rate: int | None = None


class Description:
    """Each fact is read when it is first asked for, and is None if the model does not give it.

    `model` is a path or an hf:// address. A graph that was built in Python has none.
    """

    def __init__(self, model: str | None) -> None:
        self._model = model

    @property
    def ultralytics(self) -> Mapping[str, Any]:
        """The metadata of an export by Ultralytics, with keys such as `task`. Else it is empty."""
        return self._embedded.ultralytics

    @property
    def scaling(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """The mean and the deviation of pixels from 0 to 255."""
        return ((0.0,), (255.0,)) if self.ultralytics else self._embedded.scaling

    @property
    def size(self) -> tuple[int, int] | None:
        """A photo's height and width."""
        match self.ultralytics.get("imgsz"):
            case [int(height), int(width)]:
                return height, width
        return self._embedded.size

    @property
    def sample_rate(self) -> int | None:
        if rate := self._embedded.sample_rate:
            return rate
        return published("preprocessor_config.json", [self._model]).get("sampling_rate", int)

    @functools.cached_property
    def config(self) -> Mapping[str, Any]:
        """A config.json that is no JSON object is some other program's."""
        with contextlib.suppress(InputError):
            return dict(published("config.json", [self._model]).values)
        return {}

    def labels(self, count: int, output: str | None = None) -> tuple[str, ...] | None:
        """The names of `count` classes, of one output or of any."""
        return next((names for names in self.label_lists(output) if len(names) == count), None)

    def label_lists(self, output: str | None = None) -> Iterator[tuple[str, ...]]:
        def given() -> Iterator[Any]:
            yield self.ultralytics.get("names")
            yield from (x for name, x in self._embedded.labels.items() if output in (None, name))
            yield from map(self.config.get, ("id2label", "label_names"))

        return filter(None, map(listed_names, given()))

    @functools.cached_property
    def _embedded(self) -> _Embedded:
        if self._model is None:
            return _Embedded()
        with open(path := model_file(self._model), "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            return _in_tflite(path, content) if content[4:8] == b"TFL3" else _in_onnx(content)
        except (*_DAMAGE, zipfile.BadZipFile, zlib.error):  # The model runs without its metadata.
            return _Embedded()


def listed_names(names: Any) -> tuple[str, ...] | None:
    """From a list of names, or from names by index."""
    if isinstance(names, dict):
        names = [names.get(index, names.get(str(index))) for index in range(len(names))]
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return tuple(names)
    return None


def _in_onnx(content: Any) -> _Embedded:
    """Steps over the graph. The `onnx` package would load all its weights to get here."""
    fields = _protobuf_fields(memoryview(content))
    entries = (
        dict(_protobuf_fields(value)) for number, value in fields if number == _METADATA_PROPS
    )
    texts = ([bytes(entry.get(number, b"")).decode() for number in (1, 2)] for entry in entries)
    return _Embedded(_if_ultralytics({key: _literal(value) for key, value in texts}))


def _protobuf_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and content of each field that is text or a message. ONNX's others are varints."""
    while message:
        tag, message = _varint(message)
        size, message = _varint(message)
        if tag & 7 == _DELIMITED:
            yield tag >> 3, message[:size]
            message = message[size:]


def _varint(message: memoryview) -> tuple[int, memoryview]:
    """The number at the start, and the rest."""
    length = [byte < 0x80 for byte in message[:10]].index(True) + 1
    number = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(message[:length]))
    return number, message[length:]


def _in_tflite(path: Path, content: Any) -> _Embedded:
    from edgepool.recipes.tflite_metadata import read_metadata

    found = read_metadata(path, content)
    texts = {name: packed.decode("utf-8-sig", "replace") for name, packed in found.files.items()}
    exported = next((_literal(texts[name]) for name in _ULTRALYTICS_FILES if name in texts), None)
    labels = {
        output: [line.strip() for line in texts[file].rstrip().split("\n")]
        for output, file in found.label_files.items()
        if file in texts and file not in _ULTRALYTICS_FILES
    }
    return _Embedded(
        _if_ultralytics(exported),
        labels,
        (found.mean, found.std) if {len(found.mean), len(found.std)} <= {1, 3} else None,
        found.size if all(found.size) else None,
        found.sample_rate or None,
    )


def _if_ultralytics(metadata: Any) -> Mapping[str, Any]:
    """Every export since YOLOv5 has these two keys."""
    return metadata if isinstance(metadata, dict) and {"names", "stride"} <= set(metadata) else {}


def _literal(text: str) -> Any:
    """Ultralytics writes values as JSON or as Python's literals. Other text stays as it is."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(*_DAMAGE, MemoryError):
            return parse(text)
    return text
