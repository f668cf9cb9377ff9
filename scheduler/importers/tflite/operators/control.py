"""Operators that run other subgraphs."""

import tflite

from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.control import If, Loop
from edgepool.ops.graph.frozen import Port
from edgepool.scheduler.importers.context import Results, UnsupportedForm
from edgepool.scheduler.importers.tflite.subgraph import Subgraph, TfliteContext, operator


def _call(ctx: TfliteContext, builder: GraphBuilder, index: int, inputs: list[str]) -> list[str]:
    return Subgraph(ctx.subgraph.source, index, builder).walk(inputs)


def _formal(builder: GraphBuilder, count: int) -> list[str]:
    return [builder.input(Port(f"input {index}")) for index in range(count)]


def _given(ctx: TfliteContext, first: int = 0) -> list[str]:
    return [ctx.raw(place) for place in range(first, len(ctx.inputs))]


@operator("IF")
def _branch(ctx: TfliteContext) -> Results:
    options, given = ctx.options("If"), _given(ctx, 1)
    bodies = []
    for index in (options.ThenSubgraphIndex(), options.ElseSubgraphIndex()):
        builder = GraphBuilder()
        results = _call(ctx, builder, index, _formal(builder, len(given)))
        ports = [Port(name) for name, _ in zip(results, ctx.outputs, strict=True)]
        bodies.append(builder.graph(ports))
    return ctx.add_many(If(*bodies), len(ctx.outputs), ctx.raw(0), *given, *given)


@operator("WHILE")
def _loop(ctx: TfliteContext) -> Results:
    """The condition runs once before the loop, and again at the end of its body."""
    options, given, builder = ctx.options("While"), _given(ctx), GraphBuilder()
    (first,) = _call(ctx, ctx.builder, options.CondSubgraphIndex(), given)
    state = _call(ctx, builder, options.BodySubgraphIndex(), _formal(builder, len(given) + 2)[2:])
    (again,) = _call(ctx, builder, options.CondSubgraphIndex(), state)
    body = builder.graph([Port(name) for name in (again, *state)])
    return ctx.add_many(Loop(body, len(given)), len(given), None, first, *given)


@operator("STABLEHLO_COMPOSITE")
def _composite(ctx: TfliteContext) -> Results:
    options, union = tflite.StableHLOCompositeOptions(), ctx.table.BuiltinOptions2()
    if union is None:
        raise UnsupportedForm("without a decomposition")
    options.Init(union.Bytes, union.Pos)
    return tuple(_call(ctx, ctx.builder, options.DecompositionSubgraphIndex(), _given(ctx)))
