"""If, Loop and Scan."""

import onnx

from edgepool.ops import layers
from edgepool.ops.graph.builder import Source
from edgepool.ops.graph.control import If, Loop
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.scheduler.importers.bodies import sealed
from edgepool.scheduler.importers.onnx.scope import NodeSite, Scope, operator
from edgepool.scheduler.importers.onnx.values import computed, port_of
from edgepool.scheduler.importers.site import NotSupported, Results, integers


def _walked(scope: Scope, graph: onnx.GraphProto) -> list[Port]:
    """Adds a subgraph whose inputs are in the scope, and gives its outputs."""
    scope.walk(graph)
    ports = [(port_of(value), scope.tensor(value.name)) for value in graph.output]
    return [Port(name, port.dtype and computed(port.dtype), port.dims) for port, name in ports]


def _body(scope: Scope, outputs: list[Port]) -> tuple[FrozenGraph, list[Source]]:
    """The body, and what it reads beyond its formal inputs."""
    body, constants = sealed(scope.builder, outputs, scope.reading.missing)
    return body, [*scope.captured, *constants]


@operator("If")
def _branch(site: NodeSite) -> Results:
    bodies, inputs, count = [], [], len(site.node.output)
    for name in ("then_branch", "else_branch"):
        scope = site.scope.inner()
        body, reads = _body(scope, _walked(scope, site.attribute(name)))
        if len(body.outputs) != count:
            raise site.malformed(f"has a branch without its {count} outputs")
        bodies.append(body)
        inputs += reads
    return site.add_many(If(*bodies), count, site.input(0), *inputs)


def _looped(site: NodeSite, scope: Scope, outputs: list[Port], *inputs: str) -> tuple[str, ...]:
    carried = len(inputs) - 2
    if len(outputs) < max(carried + 1, 2):
        raise site.malformed(f"has a body that does not give its {carried} carried values")
    body, reads = _body(scope, outputs)
    return site.builder.add(Loop(body, carried), [*inputs, *reads], site.id, len(outputs) - 1)


@operator("Loop")
def _loop(site: NodeSite) -> Results:
    scope, graph = site.scope.inner(), site.attribute("body")
    if len(graph.input) != len(site.inputs):
        raise site.malformed(f"has {len(site.inputs)} inputs for a body of {len(graph.input)}")
    for value in graph.input:
        port_of(value)
        scope.names[value.name] = scope.add_input()
    return _looped(site, scope, _walked(scope, graph), *site.inputs)


@operator("Scan")
def _scan(site: NodeSite) -> Results:
    """A loop whose body picks its own entry of each sequence."""
    if site.opset < 9:
        raise NotSupported("at opset 8")
    scope, graph = site.scope.inner(), site.attribute("body")
    carried = len(site.inputs) - site.attribute("num_scan_inputs")
    if len(graph.input) != len(site.inputs) or not 0 <= carried < len(site.inputs):
        raise site.malformed("has a body that does not suit its inputs")
    iteration, condition = scope.add_input(), scope.add_input()
    scope.names.update((value.name, scope.add_input()) for value in graph.input[:carried])
    sequences = _directed(site, "input", site.inputs[carried:])
    for value, (sequence, axis) in zip(graph.input[carried:], sequences, strict=True):
        scope.captured.append(sequence)
        inputs = [scope.add_input(), iteration]
        (scope.names[value.name],) = scope.builder.add(layers.Gather(axis), inputs, value.name)
    length = site.entry(site.add(layers.ShapeOf(), sequences[0][0]), sequences[0][1])
    outputs = [Port(condition), *_walked(scope, graph)]
    results = _looped(site, scope, outputs, length, "", *site.inputs[:carried])
    stacks = [
        site.add(layers.MoveAxis(0, axis), x)
        for x, axis in _directed(site, "output", results[carried:])
    ]
    return *results[:carried], *stacks


def _directed(site: NodeSite, role: str, tensors: tuple[str, ...]) -> list[tuple[str, int]]:
    """Each tensor with its axis, and reversed if it runs backwards. Outputs are stacked on 0."""
    zeros = (0,) * len(tensors)
    axes, backwards = (
        site.attribute(f"scan_{role}_{name}", zeros) for name in ("axes", "directions")
    )
    return [
        (site.add(layers.Reverse(), x, integers(axis * (role == "input"))) if back else x, axis)
        for x, axis, back in zip(tensors, axes, backwards, strict=True)
    ]
