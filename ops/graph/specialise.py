"""Turns a graph with open sizes into a plan for given sizes, as a pure function."""

import functools
import inspect
import typing
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgepool.ops.compiler.fusion import fuse
from edgepool.ops.compiler.lowering import DependsOnData, Lowering
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.replay.tape import opaque
from edgepool.ops.compiler.tensor import Array, Tensor, TensorInfo
from edgepool.ops.errors import ShapeError
from edgepool.ops.graph.control import Control
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.immutable import immutable
from edgepool.ops.layers import Layer

MAX_UNFOLDED_NODES = 100_000
_Inputs = Sequence[Tensor | None]
_PASSED_ELEMENTS = 4096
_SHAPE_ELEMENTS, _REMEMBERED_FOLDS = 16, 4096
_folds: dict[tuple[object, ...], tuple[Tensor, ...]] = {}
"""What layers made of tiny constants. All of a model's blocks do the same arithmetic on shapes."""


@immutable
class Segment:
    """As much of a graph as can be planned before any data is seen.

    If a size depends on data, the plan gives those inputs of `rest` that the graph was not given.
    That can be specialised further once the values of its `steering` inputs are known.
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
    tensors = {**graph.tensors, **given}
    variable = {name: tensor for name, tensor in given.items() if not tensor.is_constant}
    names, rest, steering = [port.name for port in graph.outputs], None, set[str]()
    lowering, pending, blocked = Lowering(), deque(graph.nodes), list[Node]()
    while pending:  # Nodes that need no data go ahead, so one run gives all the sizes that it can.
        try:
            lower_all(lowering, pending, tensors, blocked)
        except DependsOnData as needed:
            steering.update(n for n in pending[0].inputs if n and tensors[n] == needed.tensor)
            blocked.append(pending.popleft())
    if blocked:
        rest = _rest(replace(graph, nodes=tuple(blocked)), tensors)
        names = [port.name for port in rest.inputs if port.name not in variable]
        steering.update(name for name in names if tensors[name].is_constant)
    outputs = {}
    for name in names:
        lowering.id = graph.makers.get(name, name)
        outputs[name] = lowering.dense(tensors[name])
    return Segment(fuse(Plan(variable, outputs, tuple(lowering.ops))), rest, frozenset(steering))


def lower_all(
    lowering: Lowering, pending: deque[Node], tensors: dict[str, Tensor], blocked: list[Node]
) -> None:
    """Lowers nodes in turn, adding outputs to `tensors`. A node that raises stays in `pending`.

    One that reads the output of a `blocked` node joins those.
    """
    unfolded = 0
    with np.errstate(all="ignore"):
        while pending:
            node, nodes = pending[0], []
            if blocked and not all(name in tensors for name in node.inputs if name):
                blocked.append(node)
            elif isinstance(node.layer, Control):
                try:
                    nodes = node.layer.unfold(lowering, node, tensors)
                    if (unfolded := unfolded + len(nodes)) > MAX_UNFOLDED_NODES:
                        raise ShapeError(f"it unrolls to over {MAX_UNFOLDED_NODES:,} nodes")
                except ShapeError as error:
                    raise _blamed(node, error) from None
            else:
                tensors.update(zip(node.outputs, _lowered(lowering, node, tensors), strict=False))
                tensors.pop("", None)
            pending.popleft()
            pending.extendleft(reversed(nodes))


def lower(lowering: Lowering, node: Node, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Lowers one node, and gives its outputs by name."""
    with np.errstate(all="ignore"):
        outputs = _lowered(lowering, node, tensors)
    return {name: tensor for name, tensor in zip(node.outputs, outputs, strict=False) if name}


def check_inputs(node: Node) -> None:
    """Raises `ShapeError` if the node lacks an input of its layer, or has too many."""
    try:
        _check_inputs(type(node.layer), tuple(map(bool, node.inputs)))  # type: ignore[arg-type]
    except ShapeError as error:
        raise _blamed(node, error) from None


def _lowered(lowering: Lowering, node: Node, tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    lowering.id, inputs = node.id, [tensors[name] if name else None for name in node.inputs]
    check_inputs(node)
    try:
        if all(x is None or x.storage.constant is not None for x in inputs):
            outputs = _folded(node.layer, *inputs)
        else:
            outputs = _outputs(lowering, node.layer, inputs)
    except ShapeError as error:
        raise _blamed(node, error) from None
    if len(outputs) < len(node.outputs):
        raise _blamed(node, ShapeError(f"it has {len(outputs)} output(s), not {len(node.outputs)}"))
    return outputs


def _outputs(lowering: Lowering, layer: Layer, inputs: _Inputs) -> tuple[Tensor, ...]:
    result = layer.lower(lowering, *inputs)
    return (result,) if isinstance(result, Tensor) else result


@opaque
def _folded(layer: Layer, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    key = _fold_key(layer, inputs)
    if key is None or (outputs := _folds.get(key)) is None:
        outputs = _outputs(Lowering(), layer, inputs)
        if key and all(map(_is_tiny, outputs)):
            if len(_folds) >= _REMEMBERED_FOLDS:
                _folds.clear()
            _folds[key] = outputs = tuple(map(_detached, outputs))
    return outputs


def _is_tiny(x: Tensor) -> bool:
    return x.storage.constant is not None and x.storage.size <= _SHAPE_ELEMENTS


def _detached(x: Tensor) -> Tensor:
    """With memory of its own, since a view may keep all of a model's weights alive."""
    storage = Tensor.of(np.array(x.storage.constant)).storage
    return Tensor(storage, x.shape, x.strides, x.offset)


def _fold_key(layer: Layer, inputs: _Inputs) -> tuple[object, ...] | None:
    key: list[object] = []
    for x in inputs:
        if x is None or (values := x.storage.constant) is None or values.size > _SHAPE_ELEMENTS:
            return None
        key += values.tobytes(), values.dtype, x.shape, x.strides, x.offset
    return layer.signature, *key


def _blamed(node: Node, error: ShapeError) -> ShapeError:
    return ShapeError(
        f"{node.kind} {node.id!r} cannot run: {error}. "
        "Check the shapes and types of the inputs against the model's."
    )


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
    """What is left of the graph once `tensors` have values.

    Small constants that were computed stay inputs, so that it is the same graph at other sizes.
    """
    rest = graph.section([port.name for port in graph.outputs], given=tensors)
    given = {port.name: tensors[port.name] for port in rest.inputs}
    large = {n: x.array for n, x in given.items() if x.is_constant and x.size > _PASSED_ELEMENTS}
    return replace(rest.with_constants(large), outputs=graph.outputs)
