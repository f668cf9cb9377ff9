"""Puts a pipeline together: the intake, the model, and the heads that the options ask for."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError, ShapeError
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.layers import FullyConnected, Quantised
from edgepool.ops.rows.batch import RowStep
from edgepool.ops.rows.pipeline import ResultForm, RowPipeline
from edgepool.ops.rows.row_axis import row_form
from edgepool.ops.rows.top_k import INDEX, SCORE, BestClasses
from edgepool.ops.runtime.survey import Survey
from edgepool.options import JobOptions
from edgepool.recipes import classifiers, heads
from edgepool.recipes.description import Description
from edgepool.recipes.embedding import with_embedding
from edgepool.recipes.intake import Intake
from edgepool.recipes.vision_heads import finding

_TOP_ENTRY_BYTES = 12


class Assembly(NamedTuple):
    """`is_pooled` says that a result has the same shape however long its row is.

    `pools_tokens` says that this is the work of an embedding head, and not of the model.
    """

    pipeline: RowPipeline
    is_pooled: bool
    revisions: tuple[str, ...]
    pools_tokens: bool = False


def assemble(
    intake: Intake, model: str | None, options: JobOptions, has_prefix: bool = False
) -> Assembly:
    if options.detect or options.masks:
        return Assembly(finding(intake, model, options), True, intake.revisions)
    graph, pools_tokens, revisions = intake.graph, False, intake.revisions
    if any(_rounds_twice(node, graph) for node in graph.nodes):
        revisions += ("rounding of weights that are data",)
    if options.embed:
        tensors = _at_longest(graph, intake)
        is_padded = intake.longest_row == intake.row  # Text for a model that fixes its length.
        graph, pools_tokens, revised = with_embedding(
            graph, tensors, model, options, is_padded, has_prefix
        )
        revisions += revised
        for mask in graph.inputs[len(intake.graph.inputs) :]:
            shape = next(iter(intake.row.values())).shape
            row = {**intake.row, mask.name: TensorInfo(np.dtype(mask.dtype), shape)}
            intake = replace(intake, row=row, longest_row=row)
    own_labels = None
    if options.top_k:
        graph, own_labels = classifiers.with_class_scores(graph, intake.row)
    graph, vocabularies = classifiers.without_schemas(graph)
    if options.scores:
        graph = heads.with_scores(graph, row_form(graph, intake.row)[1].tensors, options.scores)
    enter, survey, leave = row_form(graph, intake.row)
    form, result_bytes = ResultForm(tuple(port.name for port in graph.outputs)), None
    after: tuple[RowStep, ...] = (leave,)
    is_pooled = pools_tokens or _is_pooled(graph, intake, survey)
    if options.top_k:
        classes = heads.class_count(graph, survey.tensors, enter.copies)
        if not is_pooled:
            raise InputError("--top-k needs one score for each class, not some for each token.")
        scores = heads.sole_output(graph, "--top-k").name
        after += (BestClasses(scores, min(options.top_k, classes), options.min_score),)
        labels = heads.class_names(
            options, classes, own_labels or Description(model).labels(classes, scores)
        )
        form = ResultForm((INDEX, SCORE, *(x for x in form.names if x != scores)), True, labels)
        result_bytes = options.top_k * _TOP_ENTRY_BYTES
    elif options.labels:
        raise InputError("--labels names the classes that --top-k picks. Add --top-k.")
    elif options.min_score is not None:
        raise InputError("--min-score drops weak classes or objects. Add --top-k or --detect.")
    form = replace(form, vocabularies=vocabularies)
    name, before = Path(model or "graph").name, (*intake.steps, enter)
    pipeline = RowPipeline(name, graph, survey, before, after, form, result_bytes)
    return Assembly(pipeline, is_pooled, revisions, pools_tokens)


def _rounds_twice(node: Node, graph: FrozenGraph) -> bool:
    """0.1.0 rounded such a product once, so its saved rows may be a step away."""
    is_product = isinstance(node.layer, Quantised) and isinstance(node.layer.layer, FullyConnected)
    return is_product and node.inputs[1] not in graph.constants


def _is_pooled(graph: FrozenGraph, intake: Intake, survey: Survey) -> bool:
    if intake.longest_row is None or intake.longest_row == intake.row:
        return True
    longest = _at_longest(graph, intake)
    return all(longest.get(port.name) == survey.tensors.get(port.name) for port in graph.outputs)


def _at_longest(graph: FrozenGraph, intake: Intake) -> heads.Tensors:
    """The graph's tensors for the longest row that it will get."""
    row = intake.longest_row or intake.row
    try:
        return row_form(graph, row)[1].tensors
    except ShapeError as error:
        row_form(graph, intake.row)  # If this fails too, the length is not the cause.
        length = next(iter(row.values())).shape[0]
        raise InputError(
            f"The model cannot take {length} tokens ({error}) Lower --max-tokens."
        ) from None
