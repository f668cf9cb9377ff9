"""Loads a model through the cache, so that a warm start parses nothing and maps its weights."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from edgepool.ops.cache import code_digest
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.stored import store_graph, stored_graph
from edgepool.ops.stamps import fact, file_digest
from edgepool.scheduler import importers

_IMPORTERS = code_digest(Path(importers.__file__).parent).encode()
_LOCATION_KEY = b"\x08location"
"""Every ONNX model with external data has these bytes, so one without them need not be parsed."""


def cached_model(path: Path) -> FrozenGraph:
    key = _key(path)
    if key and (graph := stored_graph(key)):
        return graph
    graph = importers.load_model(path)
    return store_graph(key, graph) if key and key == _key(path) else graph


def _key(model: Path) -> bytes | None:
    """Covers the content of all the model's files. Without a key, the importer says what is wrong.

    External weights also count by where they really are, which decides whether they may be read.
    """
    try:
        if not model.is_file() or model.stat().st_size > importers.MAX_FILE_BYTES:
            return None
        key, folders = _IMPORTERS + file_digest(model), (model.parent, model.resolve().parent)
        for name in external_locations(model):
            file = Path(os.path.normpath(model.parent / name))
            is_inside = any(file.resolve().is_relative_to(f.resolve()) for f in folders)
            if not (is_inside and file.is_file()):
                return None
            key += os.fsencode(file.resolve()) + b"\0" + file_digest(file)
    except (OSError, ValueError, RuntimeError):
        return None
    return key


def external_locations(model: Path) -> list[str]:
    """All the places that an ONNX model names for its weights, sorted."""
    names: list[str] = json.loads(fact(model, "locations", _locations))
    return names


def _locations(file: BinaryIO) -> bytes:
    if _LOCATION_KEY not in (content := file.read()):
        return b"[]"
    import onnx
    from google.protobuf.message import DecodeError
    from onnx.external_data_helper import ExternalDataInfo, uses_external_data

    def tensors(message: Any) -> Iterator[onnx.TensorProto]:
        if isinstance(message, onnx.TensorProto):
            yield message
            return
        for field, value in message.ListFields():
            if field.message_type:
                for part in value if isinstance(value, Sequence) else [value]:
                    yield from tensors(part)

    try:
        external = filter(uses_external_data, tensors(onnx.load_model_from_string(content)))
        names = {ExternalDataInfo(tensor).location for tensor in external}
    except (DecodeError, ValueError):  # Loading the model will say what is wrong with it.
        names = set()
    return json.dumps(sorted(names), default=str).encode()
