"""Model files to graphs. A format's parser is loaded only when a file needs it."""

import os
import struct
from collections.abc import Callable
from pathlib import Path

from edgepool.ops.errors import ModelError, ShapeError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.passes import optimise
from edgepool.ops.graph.passes.float16 import erase_float16
from edgepool.ops.runtime.survey import check_declared_shapes
from edgepool.scheduler.importers.context import UnsupportedForm

MAX_FILE_BYTES = 2**31 - 1
"""The limit of protobuf and of flatbuffers. A larger ONNX model has external data."""

_START_BYTES = 256
_DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, struct.error)
"""What the parsers raise when they follow a damaged file's offsets and counts."""

_MISTAKEN = {
    b"version https://git-lfs": "a Git LFS pointer, not the model. Fetch that with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint or a MediaPipe task. "
    "Export the model to ONNX or TFLite, or unpack it if it holds one",
    b"\x1f\x8b": "a gzip archive. Unpack it",
    b"\x89HDF": "an HDF5 file, as Keras saves. Convert the model to TFLite or ONNX",
    b"GGUF": "a GGUF file. Give an ONNX or TFLite model",
    b"<": "a web page, not the model. Download the raw file",
}


def load_model(path: str | os.PathLike[str]) -> FrozenGraph:
    """Reads an ONNX or TFLite file, whatever its name, and applies the passes."""
    file = Path(path)
    content = _read(file, _START_BYTES)
    for start, what in _MISTAKEN.items():
        if content.startswith(start) and content[4:8] != b"TFL3":
            raise ModelError(f"{file} is {what}.")
    if content[4:8] == b"ORTM":
        raise ModelError(f"{file} is in ONNX Runtime's own .ort format. Give the .onnx file.")
    if content[4:8] == b"TFL3":
        from edgepool.scheduler.importers.tflite.model import read_tflite

        return import_graph(str(file), lambda: read_tflite(_read(file, MAX_FILE_BYTES)))
    from edgepool.scheduler.importers.onnx.model import read_onnx

    return import_graph(str(file), lambda: read_onnx(file))


def import_graph(name: str, parse: Callable[[], FrozenGraph]) -> FrozenGraph:
    """Parses a model and applies the passes. A refusal names the model.

    Only the parser's errors count as damage. One of Python's own from a pass is edgepool's bug.
    """
    try:
        graph = optimise(erase_float16(_parsed(parse)))
        check_declared_shapes(graph)
    except (ModelError, ShapeError) as error:
        raise ModelError(f"Cannot load {name}. {error}") from error.__cause__
    return graph


def _parsed(parse: Callable[[], FrozenGraph]) -> FrozenGraph:
    try:
        return parse()
    except UnsupportedForm as form:
        raise ModelError(f"edgepool does not run tensors {form}.") from None
    except _DAMAGE as error:
        raise ModelError(
            f"It is damaged or cut short ({error}). Export or fetch it again."
        ) from error


def _read(file: Path, most: int) -> bytes:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ModelError(f"{file} is over 2 GiB, which no ONNX or TFLite file is.")
        with file.open("rb") as stream:
            return stream.read(min(file.stat().st_size, most))
    except OSError as error:
        raise ModelError(
            f"Cannot read the model {file}: {error.strerror}. Check the path."
        ) from None
