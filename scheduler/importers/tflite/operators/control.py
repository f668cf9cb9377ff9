"""Operators that run other subgraphs."""

import tflite

from edgepool.ops.graph.builder import GraphBuilder, Source
from edgepool.ops.graph.control import If, Loop
from edgepool.ops.graph.frozen import Port
from edgepool.scheduler.importers.bodies import sealed
from edgepool.scheduler.importers.site import NotSupported, Results
from edgepool.scheduler.importers.tflite.subgraph import (
    OperatorSite,
    Subgraph,
    operator,
)


def _call(site: OperatorSite, builder: GraphBuilder, index: int, inputs: list[str]) -> list[str]:
    return Subgraph(site.subgraph.reading, index, builder).walk(inputs)


def _formal(builder: GraphBuilder, count: int) -> list[str]:
    return [builder.input(Port(f"input {index}")) for index in range(count)]


def _given(site: OperatorSite, first: int = 0) -> list[str]:
    return [site.raw(place) for place in range(first, len(site.inputs))]


@operator("IF")
def _branch(site: OperatorSite) -> Results:
    options, given = site.options("If"), _given(site, 1)
    bodies, inputs = [], list[Source]()
    for index in (options.ThenSubgraphIndex(), options.ElseSubgraphIndex()):
        builder = GraphBuilder()
        results = _call(site, builder, index, _formal(builder, len(given)))
        ports = [Port(name) for name, _ in zip(results, site.outputs, strict=True)]
        body, constants = sealed(builder, ports, site.subgraph.reading.missing)
        bodies.append(body)
        inputs += [*given, *constants]
    return site.add_many(If(*bodies), len(site.outputs), site.raw(0), *inputs)


@operator("WHILE")
def _loop(site: OperatorSite) -> Results:
    """The condition runs once before the loop, and again at the end of its body."""
    options, given, builder = site.options("While"), _given(site), GraphBuilder()
    (first,) = _call(site, site.builder, options.CondSubgraphIndex(), given)
    state = _call(site, builder, options.BodySubgraphIndex(), _formal(builder, len(given) + 2)[2:])
    (again,) = _call(site, builder, options.CondSubgraphIndex(), state)
    ports = [Port(name) for name in (again, *state)]
    body, constants = sealed(builder, ports, site.subgraph.reading.missing)
    return site.add_many(Loop(body, len(given)), len(given), None, first, *given, *constants)


@operator("STABLEHLO_COMPOSITE")
def _composite(site: OperatorSite) -> Results:
    options, union = tflite.StableHLOCompositeOptions(), site.table.BuiltinOptions2()
    if union is None:
        raise NotSupported("without a decomposition")
    options.Init(union.Bytes, union.Pos)
    return tuple(_call(site, site.builder, options.DecompositionSubgraphIndex(), _given(site)))
