"""The tensors of a TFLite file."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tflite

from edgepool.ops.compiler.tensor import Array, Shape, checked_size
from edgepool.ops.errors import ModelError
from edgepool.ops.graph.frozen import Port
from edgepool.ops.immutable import immutable
from edgepool.ops.layers import Quantisation
from edgepool.ops.layers.base import positions
from edgepool.ops.wire import is_numeric
from edgepool.scheduler.importers.context import UnsupportedForm

_QUANTISED = ("int4", "int8", "uint8", "int16", "int32", "int64")


def names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_TYPES = {code: name.lower() for code, name in names_of(tflite.TensorType).items()}


def vector(table: Any, field: str) -> Array:
    """A table's vector of numbers. The generated accessor gives 0 for one that is absent."""
    values = getattr(table, f"{field}AsNumpy")()
    return values if isinstance(values, np.ndarray) else np.zeros(0, np.int32)


def entry(table: Any, field: str, index: int) -> Any:
    """An entry of a table's vector of tables. The generated accessor checks no bounds."""
    if not 0 <= index < getattr(table, f"{field}Length")():
        raise IndexError(f"no entry {index} in {field}")
    return getattr(table, field)(index)


def entries(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


@immutable
class FileTensor:
    """`dims` has None where a size may change, and `shape` the size that it was exported with."""

    name: str
    dtype: str
    shape: Shape
    dims: tuple[int | None, ...]
    quantisation: Quantisation | None
    is_state: bool
    table: Any

    @classmethod
    def read(cls, table: Any) -> "FileTensor":
        name = (table.Name() or b"").decode(errors="replace")
        dtype = _TYPES.get(table.Type(), f"number {table.Type()}")
        shape = tuple(vector(table, "Shape").tolist())
        checked_size(shape)
        signature = vector(table, "ShapeSignature").tolist()
        dims = tuple(None if n < 0 else n for n in signature) if signature else shape
        quantisation = _quantisation(table.Quantization(), name, dtype, len(shape))
        return cls(name, dtype, shape, dims, quantisation, bool(table.IsVariable()), table)

    def check_type(self) -> None:
        is_numpy = self.dtype in np.sctypeDict and is_numeric(np.dtype(self.dtype))
        if not (is_numpy or self.dtype == "int4"):
            raise UnsupportedForm(f"of type {self.dtype}")

    def port(self, name: str) -> Port:
        """Only narrow integers with one scale are converted to and from real values."""
        self.check_type()
        found = self.quantisation
        is_plain = found and found.axis is None and np.dtype(self.dtype).itemsize < 4
        return Port(name, self.dtype, self.dims, found if is_plain else None)

    def values(self, model: Any, content: bytes) -> Array | None:
        """A constant's values. 4-bit integers come as int8."""
        buffer = entry(model, "Buffers", self.table.Buffer())
        data = vector(buffer, "Data")
        if buffer.Offset() > 1:
            data = np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
        size = math.prod(self.shape)
        if size and not data.size:
            return None
        self.check_type()
        if self.dtype == "int4":
            high_bits = data[:, np.newaxis] << np.array([4, 0], np.uint8)
            flat = high_bits.view(np.int8).reshape(-1)[:size] >> 4
        else:
            flat = data.astype(bool) if self.dtype == "bool" else data.view(self.dtype)
        if sparsity := self.table.Sparsity():
            flat = _densified(flat, sparsity, self.shape)
        return np.require(flat.reshape(self.shape), requirements="A")


def _quantisation(table: Any, name: str, dtype: str, rank: int) -> Quantisation | None:
    if table is None or dtype not in _QUANTISED:
        return None
    if table.DetailsType():
        raise UnsupportedForm("with a custom or blockwise quantisation")
    scales, zeros = vector(table, "Scale"), vector(table, "ZeroPoint")
    if not scales.any():
        return None
    dtype = "int8" if dtype == "int4" else dtype
    zeros = np.broadcast_to(zeros if zeros.size else 0, scales.shape)
    if not (np.isfinite(scales) & (scales >= 0)).all() or (zeros != zeros.astype(dtype)).any():
        raise ModelError(f"The tensor {name!r} has a scale or zero point that is out of range.")
    axis = None if len(scales) == 1 else table.QuantizedDimension() if rank > 1 else 0
    return Quantisation(dtype, tuple(scales.tolist()), tuple(zeros.tolist()), axis)


def _densified(stored: Array, sparsity: Any, shape: Shape) -> Array:
    """Each level of the traversal is dense, or lists its entries as in compressed sparse rows."""
    order, blocked = vector(sparsity, "TraversalOrder").tolist(), vector(sparsity, "BlockMap")
    indices = np.zeros((1, 0), np.int64)
    sizes = {}
    for level, axis in enumerate(order):
        metadata = entry(sparsity, "DimMetadata", level)
        sizes[axis] = metadata.DenseSize()
        if metadata.Format() == tflite.DimensionType.DENSE:
            parents, own = np.divmod(positions(len(indices) * sizes[axis]), sizes[axis])
        else:
            own = _index_vector(metadata.ArrayIndices(), metadata.ArrayIndicesType())
            starts = _index_vector(metadata.ArraySegments(), metadata.ArraySegmentsType())
            parents = np.searchsorted(starts, np.arange(len(own)), "right") - 1
        indices = np.column_stack([indices[parents], own])
    columns = dict(zip(order, indices.T, strict=True))
    for block, axis in enumerate(blocked.tolist(), len(shape)):
        columns[axis] = columns[axis] * sizes[block] + columns[block]
    dense = np.zeros_like(positions(math.prod(shape)), stored.dtype).reshape(shape)
    dense[tuple(columns[axis] for axis in range(len(shape)))] = stored
    return dense


def _index_vector(union: Any, kind: int) -> Array:
    table = getattr(tflite, names_of(tflite.SparseIndexVector)[kind or -1])()
    if union is None:
        raise ValueError("a sparse tensor has no indices")
    table.Init(union.Bytes, union.Pos)
    return vector(table, "Values").astype(np.int64)
