"""The ops that each node of a graph lowers to at sample shapes, without running anything."""

from collections import deque
from collections.abc import Mapping
from dataclasses import field

import numpy as np

from edgepool.ops.compiler.lowering import DependsOnData, Lowering
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import Tensor, TensorInfo, checked_size
from edgepool.ops.errors import ShapeError
from edgepool.ops.graph.control import Loop
from edgepool.ops.graph.frozen import FrozenGraph, Node, Port
from edgepool.ops.graph.specialise import lower_all
from edgepool.ops.immutable import immutable
from edgepool.ops.runtime.registry import backend_class

_ASSUMED_SIDES = (224, 256, 32, 16, 1, 48, 640)
_ASSUMED_LENGTHS = (64, 16, 1, 224, 512, 4096, 16000)


@immutable
class SurveyedNode:
    """A node that touches data, and the ops that it lowers to before any are fused."""

    node: Node
    ops: tuple[Op, ...] = ()
    weights: Mapping[str, int] = field(default_factory=dict)
    """The bytes of each constant that it reads."""

    @property
    def multiplications(self) -> int:
        return sum(op.multiplications for op in self.ops)

    def refusal(self, backend: str) -> str | None:
        """The backend's reason for refusing the node, or None."""
        return next(filter(None, map(backend_class(backend).validate, self.ops)), None)


@immutable
class Survey:
    """Where sizes depend on data they are guesses, and `tensors` may lack what follows them."""

    nodes: tuple[SurveyedNode, ...]
    tensors: Mapping[str, TensorInfo]
    depends_on_data: bool

    @property
    def multiplications(self) -> int:
        return sum(node.multiplications for node in self.nodes)


def survey(graph: FrozenGraph, inputs: Mapping[str, TensorInfo]) -> Survey:
    lowering = Lowering()
    tensors = dict(graph.tensors)
    tensors.update((name, Tensor.new(*info)) for name, info in inputs.items())
    ops: dict[str, tuple[Op, ...]] = {}
    guessed = False
    for node in graph.nodes:
        if not all(name in tensors for name in node.inputs if name):
            continue
        first, seen = len(lowering.ops), {name: tensors[name] for name in node.inputs if name}
        pending = deque([node])
        while pending:
            try:
                lower_all(lowering, pending, seen, [])
            except DependsOnData as needed:
                guess = _guess(pending[0], needed.tensor)
                seen = {name: guess if x == needed.tensor else x for name, x in seen.items()}
                guessed = True
            except ShapeError:
                if not guessed:
                    raise
                break
        tensors.update((name, seen[name]) for name in node.outputs if name in seen)
        ops[node.id] = tuple(lowering.ops[first:])
    nodes = tuple(
        SurveyedNode(
            node,
            ops.get(node.id, ()),
            {name: graph.constants[name].nbytes for name in node.inputs if name in graph.constants},
        )
        for node in graph.data_nodes
    )
    return Survey(nodes, {name: tensor.info for name, tensor in tensors.items()}, guessed)


def _guess(node: Node, tensor: Tensor) -> Tensor:
    """A stand-in for data: a count is 1 and a condition is true, but a loop runs only once."""
    ends_loop = isinstance(node.layer, Loop) and node.layer.done > 0
    return Tensor.of(not ends_loop, tensor.dtype).broadcast(tensor.shape)


def check_declared_shapes(graph: FrozenGraph) -> None:
    """Raises `ShapeError` if a graph whose inputs leave no size open cannot run at their sizes."""
    for port in graph.inputs:
        checked_size([side for side in port.dims or () if isinstance(side, int)])
    if all(p.dims is not None and all(isinstance(n, int) for n in p.dims) for p in graph.inputs):
        survey(graph, {port.name: _assumed(port, 0, 0, {}) for port in graph.inputs})


def survey_assuming(graph: FrozenGraph, known: Mapping[str, TensorInfo]) -> Survey:
    """Surveys with usual sizes for the inputs not in `known`, trying several until one fits."""
    errors = []
    named: dict[object, int] = {p.dims[0]: 1 for p in graph.inputs if p.dims}
    for port in graph.inputs:
        if port.name in known:
            named.update(zip(port.dims or (), known[port.name].shape, strict=False))
    for side, length in zip(_ASSUMED_SIDES, _ASSUMED_LENGTHS, strict=True):
        inputs = {
            p.name: known.get(p.name) or _assumed(p, side, length, named) for p in graph.inputs
        }
        try:
            return survey(graph, inputs)
        except ShapeError as error:
            errors.append(error)
    raise errors[0]


def _assumed(port: Port, side: int, length: int, named: Mapping[object, int]) -> TensorInfo:
    """Usual sizes for a port's open axes. `named` gives the sizes of axes that have a name."""
    dims = (None, None) if port.dims is None else port.dims
    channels = 3 if dims[-1:] in ((1,), (3,), (4,)) else 1
    image = [1, *(3 if axis == channels else side for axis in (1, 2, 3))]
    usual = image if len(dims) == 4 else [1] + [length] * len(dims)
    usual = [named.get(n, size) if n else size for n, size in zip(dims, usual, strict=False)]
    shape = tuple(n if isinstance(n, int) else usual[axis] for axis, n in enumerate(dims))
    return TensorInfo(np.dtype(port.dtype or "float32"), shape)
