"""A model with a job's options. It loads once, and makes a pipeline for each kind of input."""

import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from edgepool.graph import Graph, as_graph
from edgepool.hub import model_file
from edgepool.inputs.arrays import ArraySource, arrays_in_files, arrays_in_memory
from edgepool.inputs.kinds import Kind, PathLike, check_count, checked_paths, input_kind
from edgepool.inputs.photos import PhotoSource
from edgepool.inputs.pipes import under_a_name
from edgepool.inputs.source import Source
from edgepool.inputs.spool import SpooledSource
from edgepool.inputs.tables.features import Features
from edgepool.inputs.texts import Texts, texts_in_files, texts_in_memory
from edgepool.jobs.provenance import graph_provenance, provenance
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.aliases import by_port_name, with_aliased_outputs
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.real_values import with_real_values
from edgepool.ops.rows.decode import Decode
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.options import JobOptions
from edgepool.recipes.assembly import Assembly, assemble
from edgepool.recipes.constants import with_constants
from edgepool.recipes.intake import Intake, for_tensors
from edgepool.recipes.photos import PHOTO, for_photos, takes_photos
from edgepool.recipes.text import Tokens, takes_text
from edgepool.scheduler.options import flag

Model: TypeAlias = str | os.PathLike[str] | Graph | FrozenGraph
Inputs: TypeAlias = PathLike | Iterable[PathLike] | Mapping[str, Any]


class Opened(NamedTuple):
    """Inputs as a source, the pipeline that they go through, and the paths that they come from."""

    pipeline: RowPipeline
    source: Source
    paths: Sequence[Path] = ()


class JobModel:
    def __init__(self, model: Model, options: JobOptions) -> None:
        self.options = options
        self.address = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        graph = as_graph(model if self.address is None else model_file(self.address))
        self._fixed = by_port_name(graph.inputs, options.constant)
        self._graph = with_constants(_with_outputs(graph, options.outputs), self._fixed)
        self._assemblies: dict[Hashable, Assembly] = {}

    def open(self, inputs: Inputs) -> Opened:
        """Checks the model, the inputs and the options against one another."""
        if isinstance(inputs, Mapping):
            return self._in_memory(inputs)
        paths, options = checked_paths(inputs), self.options
        self._check_options(kind := input_kind(paths, self._takes))
        if kind == "photos":
            return self._photos(list(map(under_a_name, paths)))
        if kind == "tables":
            return self._tables(paths)
        if kind == "text":
            return self._text(texts_in_files(paths, options), paths)
        arrays = arrays_in_files(paths, self._graph.inputs, options.id_column, options.limit)
        return self._arrays(arrays, paths)

    def digest(self, pipeline: RowPipeline) -> str:
        """Covers the model and every option that changes a row's result, but not the rows."""
        key, assembly = next(x for x in self._assemblies.items() if x[1].pipeline is pipeline)
        if self.address is None:
            origin = graph_provenance(pipeline.graph, (*pipeline.before, *pipeline.after))
        else:
            constants = {name: self._graph.constants[name] for name in self._fixed}
            origin = provenance(
                self.address, self.options, constants, key == "photos", assembly.revisions
            )
        return hashlib.sha256(json.dumps([origin, pipeline.form.labels]).encode()).hexdigest()

    def files(self) -> list[str]:
        """The paths that the user gave, besides the inputs."""
        given = self.address, *self.options.given().values(), *self.options.constant.values()
        return [value for value in given if isinstance(value, str) and value != self.options.trace]

    def _assembled(self, key: Hashable, intake: Callable[[], Intake]) -> Assembly:
        if key not in self._assemblies:
            self._assemblies[key] = assemble(intake(), self.address, self.options)
        return self._assemblies[key]

    def _takes(self, kind: Kind) -> bool:
        if kind == "photos":
            return takes_photos(self._graph)
        return takes_text(self._graph.inputs, self.address, self.options)

    def _check_options(self, kind: Kind) -> None:
        """An option that would be ignored is a sign that the results would not be as meant."""
        declared = self.options.declared()
        for name in self.options.given():
            if kind not in (declared[name].inputs or (kind,)):
                raise InputError(f"{flag(name)} does not apply to {kind}. Leave it out.")

    def _in_memory(self, given: Mapping[str, Any]) -> Opened:
        options = self.options
        if options.id_column or options.column:
            raise InputError(
                "Rows in memory have no columns to choose. Leave out column and id_column."
            )
        if given and all(map(_is_text, given.values())) and self._takes("text"):
            self._check_options("text")
            return self._text(texts_in_memory(list(given.values()), options.limit), [])
        self._check_options("arrays")
        return self._arrays(arrays_in_memory(given, self._graph.inputs, options.limit), [])

    def _photos(self, paths: Sequence[Path]) -> Opened:
        photos = PhotoSource(paths, PHOTO, self.options.limit)
        for name in photos.skipped() if self.options.list_skipped else ():
            print(f"Skipped {name!r}", file=sys.stderr)
        check_count(photos, paths)
        intake = functools.partial(for_photos, self._graph, self.address, self.options)
        pipeline = self._assembled("photos", intake).pipeline
        photos.framing = next(x.framing for x in pipeline.before if isinstance(x, Decode))
        return Opened(pipeline, photos, paths)

    def _arrays(self, arrays: ArraySource, paths: Sequence[Path]) -> Opened:
        check_count(arrays, paths)
        intake = functools.partial(for_tensors, self._graph, arrays.infos)
        pipeline = self._assembled(("arrays", *arrays.infos.values()), intake).pipeline
        arrays.convert_for(pipeline.graph.inputs)
        return Opened(pipeline, arrays, paths)

    def _tables(self, paths: Sequence[Path]) -> Opened:
        reals = {port.name: np.dtype(np.float32) for port in self._graph.inputs}
        graph = with_real_values(self._graph, reals)
        features = Features(graph.inputs, self.options)
        check_count(source := SpooledSource(features.parse(paths)), paths)
        row = {p.name: TensorInfo(np.dtype(p.dtype), features.feeds[p].shape) for p in graph.inputs}
        assembly = self._assembled(("tables", *row.values()), lambda: Intake(graph, row))
        return Opened(assembly.pipeline, source, paths)

    @functools.cached_property
    def _tokens(self) -> Tokens:
        return Tokens(self._graph, self.address, self.options)

    def _text(self, texts: Iterable[Texts], paths: Sequence[Path]) -> Opened:
        tokens = self._tokens
        assembly = self._assemblies.setdefault("text", tokens.assembly)
        notes: dict[str, int] = {}
        source = SpooledSource(tokens.parse(texts, notes))
        source.notes = notes
        check_count(source, paths)
        return Opened(assembly.pipeline, source, paths)


def _with_outputs(graph: FrozenGraph, wanted: Iterable[str]) -> FrozenGraph:
    own = [port.name for port in graph.outputs]
    names = [part for name in wanted for part in ([name] if name in own else name.split(","))]
    graph = with_aliased_outputs(graph, names)
    tensors = {name for node in graph.nodes for name in node.outputs if name} | set(own)
    if unknown := [name for name in names if name not in tensors]:
        own += [port.alias for port in graph.outputs if port.alias]
        raise InputError(f"The model has no output {unknown[0]!r}. Choose from {own}.")
    return graph.pruned(list(dict.fromkeys(names))) if names else graph


def _is_text(column: Any) -> bool:
    is_list = isinstance(column, Collection) and getattr(column, "ndim", 1) == 1
    return is_list and not isinstance(column, str) and isinstance(next(iter(column), None), str)
