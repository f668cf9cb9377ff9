"""ONNX's types and constants as NumPy's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from edgepool.ops.compiler.tensor import Array, checked_size
from edgepool.ops.errors import ModelError
from edgepool.ops.graph.frozen import Port
from edgepool.ops.graph.schema import Schema
from edgepool.ops.layers.base import positions
from edgepool.ops.wire import is_numeric
from edgepool.scheduler.importers.context import UnsupportedForm
from edgepool.scheduler.importers.onnx.raw_data import left_out

FOUR_BIT_TYPES: dict[int, str] = {TensorProto.INT4: "int8", TensorProto.UINT4: "uint8"}
"""4-bit weights are read into these types."""


def dtype_of(element: int) -> str:
    dtype = helper.tensor_dtype_to_np_dtype(element)
    if not is_numeric(dtype):
        raise UnsupportedForm(f"of type {TensorProto.DataType.Name(element).lower()}")
    return dtype.name


def port_of(value: onnx.ValueInfoProto, schema: Schema | None = None) -> Port:
    if (form := value.type.WhichOneof("value")) not in (None, "tensor_type"):
        raise UnsupportedForm(f"as a {str(form).removesuffix('_type')}")
    tensor = value.type.tensor_type
    dims = tuple(d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    known = dims if tensor.HasField("shape") else None
    return Port(value.name, dtype, known, schema=schema)


def initializers(
    graph: onnx.GraphProto,
) -> Iterator[tuple[TensorProto, TensorProto | onnx.SparseTensorProto]]:
    """Pairs of the tensor that holds a constant's name and type, and the constant itself."""
    yield from ((tensor, tensor) for tensor in graph.initializer)
    yield from ((sparse.values, sparse) for sparse in graph.sparse_initializer)


def array_of(tensor: TensorProto | onnx.SparseTensorProto, file: Path | None) -> Array:
    if isinstance(tensor, onnx.SparseTensorProto):
        values, indices = array_of(tensor.values, file), array_of(tensor.indices, file)
        dense = np.zeros_like(positions(checked_size(tensor.dims)), values.dtype)
        shape = tuple(tensor.dims)
        dense[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, shape)] = values
        return dense.reshape(shape)
    dtype = FOUR_BIT_TYPES.get(tensor.data_type) or dtype_of(tensor.data_type)
    checked_size(tensor.dims)
    if (data := left_out(tensor, file)) is not None:
        if tensor.data_type not in FOUR_BIT_TYPES:
            return data.view(dtype).reshape(tuple(tensor.dims))
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
    if external_data_helper.uses_external_data(tensor):
        tensor = _with_data(tensor, file)
    return np.require(numpy_helper.to_array(tensor), dtype, "A")


def _with_data(external: TensorProto, file: Path | None) -> TensorProto:
    """Refuses a location that leaves the model's folder, by its path or by a link."""
    tensor = TensorProto()
    tensor.CopyFrom(external)
    entry = next((entry for entry in tensor.external_data if entry.key == "location"), None)
    if file is None or entry is None:
        raise ModelError(f"The weights {tensor.name!r} are external, with no place to look.")
    location, folder = entry.value, file.parent
    # A hub's cache links the model and its weights into one folder of blobs.
    target, home = (folder / location).resolve(), file.resolve().parent
    if (folder / location).is_symlink() and target.is_relative_to(home):
        entry.value, folder = str(target.relative_to(home)), home
    try:
        if not target.is_relative_to(folder.resolve()):
            raise ValueError("It lies outside the folder.")
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except (OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"Its weights are in {location!r}, which cannot be read: {error} "
            "Keep that file, whole, in the model's own folder."
        ) from None
    tensor.data_location = TensorProto.DEFAULT
    return tensor
