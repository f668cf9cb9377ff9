"""A job made ready: the graph that will run, the steps around it, and the rows."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import edgepool.graph
from edgepool.hub import model_file
from edgepool.inputs.source import Source
from edgepool.jobs.provenance import graph_provenance, provenance
from edgepool.ops.errors import InputError, ShapeError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.batch import RowStep
from edgepool.ops.rows.row_axis import row_form
from edgepool.ops.rows.top_k import INDEX, SCORE, BestClasses
from edgepool.ops.runtime.survey import Survey
from edgepool.options import JobOptions
from edgepool.outputs.form import ResultForm
from edgepool.recipes import heads
from edgepool.recipes.constants import with_constants
from edgepool.recipes.feeds import Feed, Inputs, feed

__all__ = ["Inputs", "Model", "Work", "model_file", "prepare"]

Model = str | os.PathLike[str] | edgepool.graph.Graph | FrozenGraph


@dataclass(frozen=True, eq=False)
class Work:
    """`before` belongs to the first stage and `after` to the last. `survey` is of one row."""

    name: str
    graph: FrozenGraph
    survey: Survey
    before: tuple[RowStep, ...]
    after: tuple[RowStep, ...]
    source: Source
    form: ResultForm
    options: JobOptions
    origin: Callable[[], str]

    @functools.cached_property
    def recipe(self) -> str:
        """A digest of the model and of the options that change a row's result."""
        return hashlib.sha256(json.dumps([self.origin(), self.form.labels]).encode()).hexdigest()

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for two jobs only if they give the same results."""
        return hashlib.sha256((self.recipe + self.source.fingerprint).encode()).hexdigest()


def prepare(model: Model, inputs: Inputs, options: JobOptions) -> Work:
    """Checks the model, the inputs and the options against one another."""
    address = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    graph = edgepool.graph.as_graph(model if address is None else model_file(address))
    graph = with_constants(_with_outputs(graph, options.outputs), options.constant)
    constants = {name: graph.constants[name] for name in options.constant}
    fed = feed(graph, address, inputs, options)
    graph = _with_heads(fed, options)
    enter, survey, leave = row_form(graph, fed.row)
    form = ResultForm(0, tuple(port.name for port in graph.outputs))
    after: tuple[RowStep, ...] = (leave,)
    is_alike = _is_alike(graph, fed, survey)
    if options.top_k:
        classes = heads.class_count(graph, survey.tensors, enter.copies)
        if not is_alike:
            raise InputError("--top-k needs one score for each class, not some for each token.")
        scores = heads.sole_output(graph, "--top-k").name
        after += (BestClasses(scores, min(int(options.top_k), classes)),)
        labels = heads.read_labels(Path(options.labels), classes) if options.labels else None
        form = ResultForm(0, (INDEX, SCORE, *(x for x in form.names if x != scores)), True, labels)
    elif options.labels:
        raise InputError("--labels names the classes that --top-k picks. Add --top-k.")
    source = fed.source(is_alike)
    name = os.path.basename(address) if address else "graph"
    form = replace(form, count=source.count)
    before = (*fed.steps, enter)
    origin = functools.partial(graph_provenance, graph, (*before, *after))
    if address:
        origin = functools.partial(provenance, address, options, constants, bool(fed.steps))
    return Work(name, graph, survey, before, after, source, form, options, origin)


def _with_outputs(graph: FrozenGraph, wanted: Iterable[str]) -> FrozenGraph:
    own = [port.name for port in graph.outputs]
    names = [part for name in wanted for part in ([name] if name in own else name.split(","))]
    tensors = {name for node in graph.nodes for name in node.outputs if name} | set(own)
    if unknown := [name for name in names if name not in tensors]:
        raise InputError(f"The model has no output {unknown[0]!r}. Choose from {own}.")
    return graph.pruned(list(dict.fromkeys(names))) if names else graph


def _with_heads(fed: Feed, options: JobOptions) -> FrozenGraph:
    graph = fed.graph
    if options.embed:
        graph = heads.with_embedding(graph, row_form(graph, fed.row)[1].tensors, options.embed)
    if options.scores:
        graph = heads.with_scores(graph, row_form(graph, fed.row)[1].tensors, options.scores)
    return graph


def _is_alike(graph: FrozenGraph, fed: Feed, survey: Survey) -> bool:
    """Whether the longest row gives results of the sample's shape."""
    if fed.longest_row is None:
        return True
    try:
        longest = row_form(graph, fed.longest_row)[1].tensors
    except ShapeError as error:
        length = next(iter(fed.longest_row.values())).shape[0]
        raise InputError(
            f"The model cannot take {length} tokens ({error}) Lower --max-tokens."
        ) from None
    return all(longest.get(port.name) == survey.tensors.get(port.name) for port in graph.outputs)
