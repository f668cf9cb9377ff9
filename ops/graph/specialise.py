"""Turns a graph with open sizes into a plan for given sizes, as a pure function."""

import contextlib
import functools
import inspect
import typing
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from edgepool.ops.compiler.fusion import fuse
from edgepool.ops.compiler.lowering import DependsOnData, Lowering
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.tensor import Array, Tensor, TensorInfo
from edgepool.ops.errors import ShapeError
from edgepool.ops.graph.control import Control
from edgepool.ops.graph.frozen import FrozenGraph, Node

MAX_UNFOLDED_NODES = 100_000


@dataclass(frozen=True)
class Segment:
    """As much of a graph as can be planned before any data is seen.

    If a size depends on data, the plan gives the inputs of `rest`, which can be specialised further
    once the values of its `steering` inputs are known.
    """

    plan: Plan
    rest: FrozenGraph | None = None
    steering: frozenset[str] = frozenset()


def specialise(graph: FrozenGraph, inputs: Mapping[str, TensorInfo | Array]) -> Segment:
    """Folds shape arithmetic, picks layouts and fuses. An input given as an array is a constant."""
    given = {
        name: Tensor.new(*value) if isinstance(value, TensorInfo) else Tensor.of(value)
        for name, value in inputs.items()
    }
    tensors = {name: Tensor.of(value) for name, value in graph.constants.items()} | given
    names, rest, steering = [port.name for port in graph.outputs], None, frozenset[str]()
    lowering, pending = Lowering(), deque(graph.nodes)
    try:
        lower_all(lowering, pending, tensors)
    except DependsOnData as needed:
        rest = _rest(replace(graph, nodes=tuple(pending)), tensors)
        names = [port.name for port in rest.inputs]
        steering = frozenset(n for n in pending[0].inputs if n and tensors[n] == needed.tensor)
    makers = {name: node.id for node in graph.nodes for name in node.outputs}
    outputs = {}
    for name in names:
        lowering.id = makers.get(name, name)
        outputs[name] = lowering.dense(tensors[name])
    variable = {name: tensor for name, tensor in given.items() if not tensor.is_constant}
    return Segment(fuse(Plan(variable, outputs, tuple(lowering.ops))), rest, steering)


def lower_all(lowering: Lowering, pending: deque[Node], tensors: dict[str, Tensor]) -> None:
    """Lowers nodes in turn, adding outputs to `tensors`. A node that raises stays in `pending`."""
    unfolded = 0
    while pending:
        node = pending[0]
        if not isinstance(node.layer, Control):
            tensors.update(lower(lowering, node, tensors))
            pending.popleft()
            continue
        with _blaming(node):
            nodes = node.layer.unfold(lowering, node, tensors)
            if (unfolded := unfolded + len(nodes)) > MAX_UNFOLDED_NODES:
                raise ShapeError(f"it unrolls to over {MAX_UNFOLDED_NODES:,} nodes")
        pending.popleft()
        pending.extendleft(reversed(nodes))


def lower(lowering: Lowering, node: Node, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Lowers one node, and gives its outputs by name."""
    lowering.id = node.id
    check_inputs(node)
    with _blaming(node), np.errstate(all="ignore"):
        result = node.layer.lower(lowering, *(tensors[n] if n else None for n in node.inputs))
        outputs = (result,) if isinstance(result, Tensor) else result
        if len(outputs) < len(node.outputs):
            raise ShapeError(f"it has {len(outputs)} output(s), not {len(node.outputs)}")
    return {name: tensor for name, tensor in zip(node.outputs, outputs, strict=False) if name}


def check_inputs(node: Node) -> None:
    """Raises `ShapeError` if the node lacks an input of its layer, or has too many."""
    with _blaming(node):
        _check_inputs(type(node.layer), tuple(map(bool, node.inputs)))  # type: ignore[arg-type]


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        raise ShapeError(
            f"{node.kind} {node.id!r} cannot run: {error}. "
            "Check the shapes and types of the inputs against the model's."
        ) from None


@functools.cache
def _check_inputs(kind: type, present: tuple[bool, ...]) -> None:
    parameters = list(inspect.signature(kind.lower).parameters.values())[2:]  # type: ignore[attr-defined]
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
        parameters[-1:] = parameters[-1:] * (len(present) - len(parameters) + 1)
    if len(present) > len(parameters):
        raise ShapeError(f"it takes at most {len(parameters)} input(s), not {len(present)}")
    for index, parameter in enumerate(parameters):
        optional = parameter.default is None or type(None) in typing.get_args(parameter.annotation)
        if not optional and not any(present[index : index + 1]):
            raise ShapeError(f"its input {parameter.name!r} is missing")


def _rest(graph: FrozenGraph, tensors: Mapping[str, Tensor]) -> FrozenGraph:
    """What is left of the graph once `tensors` have values."""
    rest = graph.section([port.name for port in graph.outputs], given=tensors)
    known = {p.name: tensors[p.name].array for p in rest.inputs if tensors[p.name].is_constant}
    return replace(rest.with_constants(known), outputs=graph.outputs)
