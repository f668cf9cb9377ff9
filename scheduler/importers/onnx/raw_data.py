"""Leaves an ONNX file's large weights out of its message, and reads each straight into its array.

Parsed whole, a model would be in memory three times: as the file, the message and the arrays.
"""

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, StringStringEntryProto, TensorProto

from edgepool.ops.compiler.tensor import Array

_WAY_TO_WEIGHTS = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)
_PLACE = "bytes of the model's file"
_LARGE_BYTES, _MOST_FIELDS = 2**16, 2**16
_NUMBER, _WITH_LENGTH = 0, 2


def thinned_model(file: Path) -> bytes:
    """The serialised model, in which each large initializer names the place of its data."""
    with open(file, "rb") as stream:
        return _thinned(stream, os.fstat(stream.fileno()).st_size, _WAY_TO_WEIGHTS)


def left_out(tensor: TensorProto, file: Path | None) -> Array | None:
    """The bytes of a tensor that `thinned_model` left them out of."""
    if file is None or [entry.key for entry in tensor.external_data] != [_PLACE]:
        return None
    offset, length = map(int, tensor.external_data[0].value.split())
    if not 0 <= offset <= offset + length <= file.stat().st_size:
        raise ValueError(f"{tensor.name!r} lies outside the file")
    return np.fromfile(file, np.uint8, length, offset=offset)


def _thinned(stream: BinaryIO, end: int, way: tuple[int, ...]) -> bytes:
    """From a field that it does not expect on, it changes nothing, so protobuf judges the rest."""
    pieces, kept = [], stream.tell()
    for _ in range(_MOST_FIELDS):
        start, tag, value, body = stream.tell(), _read(stream), _read(stream), stream.tell()
        stop = body + value * (tag % 8 == _WITH_LENGTH)
        if tag < 8 or tag % 8 not in (_NUMBER, _WITH_LENGTH) or stop > end:
            break
        if tag // 8 == way[0] and stop - body >= _LARGE_BYTES:
            pieces.append(os.pread(stream.fileno(), start - kept, kept))
            if len(way) > 1:
                inner = _thinned(stream, stop, way[1:])
                pieces += _written(tag), _written(len(inner)), inner
            else:
                place = StringStringEntryProto(key=_PLACE, value=f"{body} {value}")
                marked = TensorProto(data_location=TensorProto.EXTERNAL, external_data=[place])
                pieces.append(marked.SerializeToString())
            kept = stop
        stream.seek(stop)
    stream.seek(kept)
    return b"".join([*pieces, stream.read(end - kept)])


def _read(stream: BinaryIO) -> int:
    """A varint, or 0 at the end of the file."""
    value = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(stream.read(1))
        value |= byte % 128 << shift
        if byte < 128:
            break
    return value


def _written(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + _written(value // 128)
