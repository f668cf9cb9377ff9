"""If, Loop and Scan."""

from dataclasses import replace

import onnx

from edgepool.ops import layers
from edgepool.ops.graph.control import If, Loop
from edgepool.ops.graph.frozen import Port
from edgepool.scheduler.importers.context import Results, UnsupportedForm, integers
from edgepool.scheduler.importers.onnx.scope import OnnxContext, Scope, operator
from edgepool.scheduler.importers.onnx.values import port_of


def _walked(scope: Scope, graph: onnx.GraphProto) -> list[Port]:
    """Adds a subgraph whose inputs are in the scope, and gives its outputs."""
    scope.walk(graph)
    return [replace(port_of(value), name=scope.tensor(value.name)) for value in graph.output]


@operator("If")
def _branch(ctx: OnnxContext) -> Results:
    bodies, inputs, count = [], [], len(ctx.node.output)
    for name in ("then_branch", "else_branch"):
        scope = ctx.scope.inner()
        body = scope.builder.graph(_walked(scope, ctx.attribute(name)))
        if len(body.outputs) != count:
            raise ctx.malformed(f"has a branch without its {count} outputs")
        bodies.append(body)
        inputs += scope.captured
    return ctx.add_many(If(*bodies), count, ctx.input(0), *inputs)


def _looped(ctx: OnnxContext, scope: Scope, outputs: list[Port], *inputs: str) -> tuple[str, ...]:
    carried = len(inputs) - 2
    if len(outputs) < max(carried + 1, 2):
        raise ctx.malformed(f"has a body that does not give its {carried} carried values")
    loop = Loop(scope.builder.graph(outputs), carried)
    return ctx.builder.add(loop, [*inputs, *scope.captured], ctx.id, len(outputs) - 1)


@operator("Loop")
def _loop(ctx: OnnxContext) -> Results:
    scope, graph = ctx.scope.inner(), ctx.attribute("body")
    if len(graph.input) != len(ctx.inputs):
        raise ctx.malformed(f"has {len(ctx.inputs)} inputs for a body of {len(graph.input)}")
    for value in graph.input:
        port_of(value)  # It refuses sequences, and types that edgepool does not run.
        scope.names[value.name] = scope.add_input()
    return _looped(ctx, scope, _walked(scope, graph), *ctx.inputs)


@operator("Scan")
def _scan(ctx: OnnxContext) -> Results:
    """A loop whose body picks its own entry of each sequence."""
    if ctx.opset < 9:
        raise UnsupportedForm("at opset 8")
    scope, graph = ctx.scope.inner(), ctx.attribute("body")
    carried = len(ctx.inputs) - ctx.attribute("num_scan_inputs")
    if len(graph.input) != len(ctx.inputs) or not 0 <= carried < len(ctx.inputs):
        raise ctx.malformed("has a body that does not suit its inputs")
    iteration, condition = scope.add_input(), scope.add_input()
    scope.names.update((value.name, scope.add_input()) for value in graph.input[:carried])
    sequences = _directed(ctx, "input", ctx.inputs[carried:])
    for value, (sequence, axis) in zip(graph.input[carried:], sequences, strict=True):
        scope.captured.append(sequence)
        inputs = [scope.add_input(), iteration]
        (scope.names[value.name],) = scope.builder.add(layers.Gather(axis), inputs, value.name)
    length = ctx.entry(ctx.add(layers.ShapeOf(), sequences[0][0]), sequences[0][1])
    outputs = [Port(condition), *_walked(scope, graph)]
    results = _looped(ctx, scope, outputs, length, "", *ctx.inputs[:carried])
    stacks = [
        ctx.add(layers.MoveAxis(0, axis), x)
        for x, axis in _directed(ctx, "output", results[carried:])
    ]
    return *results[:carried], *stacks


def _directed(ctx: OnnxContext, role: str, tensors: tuple[str, ...]) -> list[tuple[str, int]]:
    """Each tensor with its axis, and reversed if it runs backwards. Outputs are stacked on 0."""
    zeros = (0,) * len(tensors)
    axes, backwards = (
        ctx.attribute(f"scan_{role}_{name}", zeros) for name in ("axes", "directions")
    )
    return [
        (ctx.add(layers.Reverse(), x, integers(axis * (role == "input"))) if back else x, axis)
        for x, axis, back in zip(tensors, axes, backwards, strict=True)
    ]
