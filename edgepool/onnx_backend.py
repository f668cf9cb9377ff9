"""edgepool as a standard `onnx.backend`, which is how ONNX's own test suite reaches it."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from edgepool.ops.errors import InputError, Refused
from edgepool.scheduler.importers import import_graph
from edgepool.scheduler.importers.onnx.model import convert
from edgepool.session import Session


class PreparedModel(BackendRep):
    def __init__(self, session: Session, outputs: Sequence[str]) -> None:
        self.session = session
        self._outputs = outputs

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in order. The outputs can be read either way too."""
        names = [port.name for port in self.session.inputs]
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(arrays) != len(names):
                raise InputError(
                    f"The model takes the inputs {names}, but {len(arrays)} were given."
                )
            inputs = dict(zip(names, arrays, strict=True))
        results = self.session.run(inputs)
        return namedtupledict("Outputs", self._outputs)(*(results[name] for name in self._outputs))


class EdgepoolBackend(Backend):
    """`backends` and `threads` are those of `edgepool.Session`."""

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        backends: str | Iterable[str] | None = None,
        threads: int | None = None,
        **kwargs: Any,
    ) -> PreparedModel:
        if not cls.supports_device(device):
            raise InputError(f"There is no device {device!r}. Give 'CPU', and choose `backends`.")
        graph = import_graph(f"the graph {model.graph.name!r}", lambda: convert(copy.copy(model)))
        outputs = [value.name for value in model.graph.output]
        return PreparedModel(Session(graph, backends, threads), outputs)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except Refused:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, ports, outputs),
            opset_imports=[helper.make_opsetid("", opset)],
        )
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


prepare = EdgepoolBackend.prepare
is_compatible = EdgepoolBackend.is_compatible
run_model = EdgepoolBackend.run_model
run_node = EdgepoolBackend.run_node
supports_device = EdgepoolBackend.supports_device
