"""A model with a job's options. It loads once, and makes a pipeline for each kind of input."""

import functools
import hashlib
import json
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from edgepool.graph import Graph, as_graph
from edgepool.hub import model_file
from edgepool.inputs import listing, memory
from edgepool.inputs.arrays import ArraySource, arrays_in_files, arrays_in_memory
from edgepool.inputs.documents import Documents, are_documents
from edgepool.inputs.kinds import Kind, PathLike, check_count, checked_paths, input_kind
from edgepool.inputs.photos import PhotoSource
from edgepool.inputs.photos_in_memory import PhotosInMemory
from edgepool.inputs.pipes import under_a_name
from edgepool.inputs.source import Source
from edgepool.inputs.spool import SpooledSource
from edgepool.inputs.tables.features import Features
from edgepool.inputs.tables.opening import Tables
from edgepool.inputs.tables.table import Table
from edgepool.inputs.texts import Texts, texts_in_memory, texts_in_tables
from edgepool.jobs.media import media_source, takes_videos
from edgepool.jobs.provenance import graph_provenance, provenance
from edgepool.jobs.second_model import check_own, parsed
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.aliases import by_port_name, with_aliased_outputs
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.real_values import with_real_values
from edgepool.ops.rows.decode import Decode
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.options import JobOptions
from edgepool.outputs.named import check_kept_names
from edgepool.outputs.pictures import check_folders
from edgepool.recipes.assembly import Assembly, assemble
from edgepool.recipes.constants import with_constants
from edgepool.recipes.detectors import without_pixel_mask
from edgepool.recipes.finding import check_options, followed_by
from edgepool.recipes.intake import Intake, for_tensors
from edgepool.recipes.media import for_video
from edgepool.recipes.photos import PHOTO, for_photos, takes_photos
from edgepool.recipes.sound import for_sound
from edgepool.recipes.text import Tokens, takes_text
from edgepool.scheduler.options import flag

Model: TypeAlias = str | os.PathLike[str] | Graph | FrozenGraph
Inputs: TypeAlias = PathLike | Iterable[Any] | Mapping[str, Any]


class Opened(NamedTuple):
    """Inputs as a source, the pipeline that they go through, and the paths that they come from."""

    pipeline: RowPipeline
    source: Source
    paths: Sequence[Path] = ()


class JobModel:
    """With `reads_texts`, a list of `str` for a text model holds texts, and not paths.

    A job that `is_submitted` runs with no client.
    """

    def __init__(
        self,
        model: Model,
        options: JobOptions,
        reads_texts: bool = False,
        is_submitted: bool = False,
    ) -> None:
        if not isinstance(model, str | os.PathLike | Graph | FrozenGraph):
            kind = type(model).__name__
            raise InputError(f"A model is a path, an hf:// address or a Graph, not {kind}.")
        self.options, self._reads_texts = options, reads_texts
        check_options(options)
        self._is_submitted = is_submitted
        self.address = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._whole = graph = as_graph(model if self.address is None else model_file(self.address))
        self._fixed = by_port_name(graph.inputs, options.constant)
        self._graph = with_constants(_with_outputs(graph, options.outputs), self._fixed)
        if options.detect:
            self._graph = without_pixel_mask(self._graph)
        self._then = _second(options.then) if options.then else None
        self._assemblies: dict[Hashable, Assembly] = {}
        self._lock = threading.RLock()

    def open(self, inputs: Inputs) -> Opened:
        """Checks the model, the inputs and the options against one another."""
        opened = self._opened(inputs)
        check_folders(opened.pipeline.form, opened.paths)
        return opened

    def _opened(self, inputs: Inputs) -> Opened:
        if isinstance(inputs, Mapping):
            return self._in_memory(inputs)
        if memory.is_table(inputs):
            from edgepool.inputs.tables.frames import FrameTable

            kind: Kind = "text" if self._takes("text") else "tables"
            self._check_options(kind)
            return self._in_tables(kind, [FrameTable(inputs)], [])
        if isinstance(inputs, str) and self._wants_texts() and not _may_be_path(inputs):
            raise InputError(f"There is no file {inputs!r:.80}. Put texts in a list, even one.")
        rows = memory.as_rows(inputs, takes_photos := self._takes("photos"))
        if not len(rows):
            raise InputError("There are no rows in the input.")
        if not isinstance(inputs, str) and self._wants_texts() and any(map(memory.is_text, rows)):
            return self._in_memory(memory.as_texts(rows))
        if all(isinstance(row, str | os.PathLike) for row in rows):
            return self._in_files(checked_paths(rows))
        if any(map(memory.is_image, rows)) or (takes_photos and memory.is_frame(rows[0])):
            self._check_options("photos")
            return Opened(self._photo_pipeline(), PhotosInMemory(rows[: self.options.limit], PHOTO))
        return self._in_memory(memory.as_columns(rows, self._graph.inputs))

    def _in_files(self, paths: Sequence[Path]) -> Opened:
        options = self.options
        self._check_options(kind := input_kind(paths, self._takes))
        if kind == "photos":
            return self._photos(list(map(under_a_name, paths)))
        if kind == "sound":
            return self._media("sound", list(map(under_a_name, paths)))
        if kind == "text" and are_documents(paths, options):
            return self._documents(Documents(paths, options), paths)
        if kind in ("tables", "text"):
            return self._in_tables(kind, paths, paths)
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
                self.address,
                self.options,
                constants,
                key in ("photos", "video"),
                assembly.revisions,
            )
        # The model's own names are put in when the output is written, and change no saved row.
        labels = pipeline.form.labels if self.options.labels or self.options.classes else None
        second = [self._then.digest(self._then._photo_pipeline())] if self._then else []
        return hashlib.sha256(json.dumps([origin, labels, *second]).encode()).hexdigest()

    def files(self) -> list[str]:
        """The paths that the user gave, besides the inputs."""
        given = self.address, *self.options.given().values(), *self.options.constant.values()
        own = [value for value in given if isinstance(value, str) and value != self.options.trace]
        return own + (self._then.files() if self._then else [])

    def _assembled(self, key: Hashable, intake: Callable[[], Intake]) -> Assembly:
        with self._lock:
            if key not in self._assemblies:
                assembly = assemble(intake(), self.address, self.options)
                if then := self._then:
                    both = followed_by(assembly.pipeline, then._photo_pipeline(), then.options)
                    assembly = assembly._replace(pipeline=both)
                self._assemblies[key] = assembly
            return self._assemblies[key]

    def _takes(self, kind: Kind) -> bool:
        if kind == "photos":
            return takes_photos(self._graph)
        return self._takes_text

    @functools.cached_property
    def _takes_text(self) -> bool:
        return takes_text(self._graph.inputs, self.address, self.options)

    def _wants_texts(self) -> bool:
        return self._reads_texts and self._takes("text")

    def _check_options(self, kind: Kind) -> None:
        """An option that would be ignored is a sign that the results would not be as meant."""
        declared = self.options.declared()
        for name in self.options.given():
            if kind not in (declared[name].inputs or (kind,)):
                raise InputError(f"{flag(name)} does not apply to {kind}. Leave it out.")

    def _in_memory(self, given: Mapping[str, Any]) -> Opened:
        options = self.options
        if options.id_column or options.column or options.keep or options.drop:
            raise InputError(
                "These rows have no columns to choose. Give a DataFrame, or leave out column, "
                "id_column, keep and drop."
            )
        if given and all(map(memory.has_text, given.values())) and self._takes("text"):
            self._check_options("text")
            return self._text(texts_in_memory(list(given.values()), options.limit), [])
        self._check_options("arrays")
        return self._arrays(arrays_in_memory(given, self._graph.inputs, options.limit), [])

    def _photos(self, paths: Sequence[Path]) -> Opened:
        photos = PhotoSource(paths, PHOTO, self.options.limit)
        if takes_videos(photos, paths, self.options):
            return self._media("video", paths)
        self._check_files(photos, paths)
        pipeline = self._photo_pipeline()
        photos.framing = next(x.framing for x in pipeline.before if isinstance(x, Decode))
        return Opened(pipeline, photos, paths)

    def _check_files(self, files: Source, paths: Sequence[Path]) -> None:
        for name in files.skipped() if self.options.list_skipped else ():
            print(f"Skipped {name!r}", file=sys.stderr)
        check_count(files, paths)

    def _photo_pipeline(self) -> RowPipeline:
        intake = functools.partial(for_photos, self._graph, self.address, self.options)
        return self._assembled("photos", intake).pipeline

    def _media(self, kind: Literal["video", "sound"], paths: Sequence[Path]) -> Opened:
        takes = listing.has_frames if kind == "video" else listing.has_sound
        files = PhotoSource(paths, PHOTO, self.options.limit, takes=takes)
        self._check_files(files, paths)
        with self._lock:
            if kind not in self._assemblies:
                self._assemblies[kind] = self._video() if kind == "video" else self._sound()
        pipeline = self._assemblies[kind].pipeline
        return Opened(
            pipeline, media_source(files, pipeline, self.options, self._is_submitted), paths
        )

    def _video(self) -> Assembly:
        self._photo_pipeline()
        return for_video(self._assemblies["photos"], self.options)

    def _sound(self) -> Assembly:
        own = [port.name for port in (*self._graph.outputs, *self._whole.outputs)]
        whole = _with_outputs(self._whole, [*self.options.outputs, *own])
        whole = with_constants(whole, self._fixed)
        return for_sound(whole, self._graph.outputs, self.address, self.options)

    def _arrays(self, arrays: ArraySource, paths: Sequence[Path]) -> Opened:
        check_count(arrays, paths)
        intake = functools.partial(for_tensors, self._graph, arrays.infos)
        pipeline = self._assembled(("arrays", *arrays.infos.values()), intake).pipeline
        schemas = {port.name: port.schema for port in self._graph.inputs}
        arrays.convert_for([replace(p, schema=schemas.get(p.name)) for p in pipeline.graph.inputs])
        return Opened(pipeline, arrays, paths)

    def _in_tables(
        self, kind: Kind, given: Sequence[Path | Table], paths: Sequence[Path]
    ) -> Opened:
        tables, options = Tables(given, self.options), self.options
        if kind == "text":
            opened = self._text(texts_in_tables(tables, options), paths)
        else:
            opened = self._features(tables, paths)
        if options.keep:
            from edgepool.inputs.tables.keeping import kept_columns

            opened.source.kept = kept = kept_columns(list(tables.counts.items()), options)
            check_kept_names(kept.names if kept else (), opened.pipeline.form)
        return opened

    def _features(self, tables: Tables, paths: Sequence[Path]) -> Opened:
        reals = {port.name: np.dtype(np.float32) for port in self._graph.inputs}
        graph = with_real_values(self._graph, reals)
        features = Features(graph.inputs, self.options)
        check_count(source := SpooledSource(features.parse(tables)), paths)
        row = {p.name: TensorInfo(np.dtype(p.dtype), features.feeds[p].shape) for p in graph.inputs}
        assembly = self._assembled(("tables", *row.values()), lambda: Intake(graph, row))
        return Opened(assembly.pipeline, source, paths)

    @functools.cached_property
    def _tokens(self) -> Tokens:
        return Tokens(self._graph, self.address, self.options)

    def _documents(self, documents: Documents, paths: Sequence[Path]) -> Opened:
        opened = self._text(documents, paths)
        opened.source.notes = {**opened.source.notes, "skipped": len(documents.skipped)}
        opened.source.skipped_names = documents.skipped
        self._check_files(opened.source, paths)
        return opened

    def _text(self, texts: Iterable[Texts], paths: Sequence[Path]) -> Opened:
        tokens = self._tokens
        assembly = self._assemblies.setdefault("text", tokens.assembly)
        check_count(source := tokens.source(texts), paths)
        return Opened(assembly.pipeline, source, paths)


def _second(then: Any) -> JobModel:
    second: JobModel = JobModel(*parsed(then)) if isinstance(then, str) else then.job_model
    check_own(second.options)
    return second


def _with_outputs(graph: FrozenGraph, wanted: Iterable[str]) -> FrozenGraph:
    own = [port.name for port in graph.outputs]
    names = [part for name in wanted for part in ([name] if name in own else name.split(","))]
    graph = with_aliased_outputs(graph, names)
    tensors = {name for node in graph.nodes for name in node.outputs if name} | set(own)
    if unknown := [name for name in names if name not in tensors]:
        own += [port.alias for port in graph.outputs if port.alias]
        raise InputError(f"The model has no output {unknown[0]!r}. Choose from {own}.")
    return graph.pruned(list(dict.fromkeys(names))) if names else graph


def _may_be_path(text: str) -> bool:
    return text == "-" or "*" in text or os.path.exists(os.path.expanduser(text))
