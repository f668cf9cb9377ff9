"""Table models that name their own classes."""

from collections.abc import Mapping
from dataclasses import replace

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.rows.row_axis import row_form
from edgepool.recipes import heads


def with_class_scores(
    graph: FrozenGraph, row: Mapping[str, TensorInfo]
) -> tuple[FrozenGraph, tuple[str, ...] | None]:
    """A graph whose one output is highest for the chosen class, and the classes' names.

    A model that names no classes stays as it is.
    """
    named = [(port, port.schema) for port in graph.outputs if port.schema and port.schema.classes]
    if len(named) != 1:
        if any(port.is_text for port in graph.outputs):
            raise InputError("--top-k needs one score for each class, and the model gives text.")
        return graph, None
    (port, schema), builder = named[0], heads.extending(graph)
    graph = graph.pruned([port.name])
    enter, survey, _ = row_form(graph, row)
    count = heads.class_count(graph, survey.tensors, enter.copies)
    if count == len(schema.classes) and not schema.is_inverted:
        return graph, schema.classes
    if len(schema.classes) != 2 or count > 2:
        raise InputError(
            f"--top-k needs one score for each of the {len(schema.classes)} classes, but "
            f"{port.name!r} has {count}. Leave it out to get the whole output."
        )
    (scores,) = builder.add(layers.ElementwiseUnary("Neg"), [port.name], "classes.negated")
    if count == 1:  # The one score is the margin of the second class.
        (scores,) = builder.add(layers.Concat(-1), [scores, port.name], "classes.both")
    return builder.graph([Port(scores)]).pruned(), schema.classes


def without_schemas(
    graph: FrozenGraph,
) -> tuple[FrozenGraph, tuple[tuple[str, tuple[str, ...]], ...]]:
    """The graph as workers get it, with no text in it, and the vocabularies of its outputs."""
    texts = tuple(
        (port.name, port.schema.vocabulary)
        for port in graph.outputs
        if port.schema and port.schema.vocabulary is not None
    )
    inputs, outputs = (
        tuple(replace(port, schema=None) for port in ports)
        for ports in (graph.inputs, graph.outputs)
    )
    return replace(graph, inputs=inputs, outputs=outputs), texts
