"""A model with a job's options. It loads once, and makes a pipeline for each kind of input."""

import functools
import hashlib
import json
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from edgepool.graph import Model, as_graph
from edgepool.inputs.kinds import Kind
from edgepool.jobs.provenance import graph_provenance, provenance
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.aliases import by_port_name, with_aliased_outputs
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.real_values import with_real_values
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.options import JobOptions
from edgepool.recipes.assembly import Assembly, assemble
from edgepool.recipes.constants import with_constants
from edgepool.recipes.detectors import without_pixel_mask
from edgepool.recipes.intake import Intake, for_tensors
from edgepool.recipes.media import for_video
from edgepool.recipes.photos import for_photos, takes_photos
from edgepool.recipes.sound import for_sound
from edgepool.recipes.text import Tokens, takes_text
from edgepool.recipes.vision_heads import check_options, followed_by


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
        self.options, self.reads_texts = options, reads_texts
        check_options(options)
        if options.calibrate is not None and options.precision == "float32":
            raise InputError("--calibrate needs --precision float16, int8 or auto. Add that.")
        self.is_submitted = is_submitted
        self.address = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._whole = graph = as_graph(model)
        self._fixed = by_port_name(graph.inputs, options.constant)
        self.graph = with_constants(_with_outputs(graph, options.outputs), self._fixed)
        if options.detect:
            self.graph = without_pixel_mask(self.graph)
        self.second = _second(options.then) if options.then else None
        self._assemblies: dict[Hashable, Assembly] = {}
        self._lock = threading.RLock()

    @property
    def narrows(self) -> bool:
        """Whether this model, or the second, may run below float32."""
        return self.options.precision != "float32" or bool(self.second and self.second.narrows)

    def photo_pipeline(self) -> RowPipeline:
        return self._photos().pipeline

    def video_pipeline(self) -> RowPipeline:
        return self._once("video", lambda: for_video(self._photos(), self.options)).pipeline

    def sound_pipeline(self) -> RowPipeline:
        return self._once("sound", self._sound).pipeline

    def text_pipeline(self) -> RowPipeline:
        return self._once("text", lambda: self.tokens.assembly).pipeline

    def array_pipeline(self, row: Mapping[str, TensorInfo]) -> RowPipeline:
        key = "arrays", *row.values()
        return self._once(key, lambda: self._assemble(for_tensors(self.graph, row))).pipeline

    def table_pipeline(self, row: Mapping[str, TensorInfo]) -> RowPipeline:
        key = "tables", *row.values()
        return self._once(key, lambda: self._assemble(Intake(self.on_reals, row))).pipeline

    @functools.cached_property
    def tokens(self) -> Tokens:
        return Tokens(self.graph, self.address, self.options)

    @functools.cached_property
    def on_reals(self) -> FrozenGraph:
        """The graph as a table's numbers reach it. A quantised one then takes real values."""
        reals = {port.name: np.dtype(np.float32) for port in self.graph.inputs}
        return with_real_values(self.graph, reals)

    def digest(self, pipeline: RowPipeline) -> str:
        """Covers the model and every option that changes a row's result, but not the rows."""
        key, assembly = next(x for x in self._assemblies.items() if x[1].pipeline is pipeline)
        if self.address is None:
            origin = graph_provenance(pipeline.graph, (*pipeline.before, *pipeline.after))
        else:
            constants = {name: self.graph.constants[name] for name in self._fixed}
            origin = provenance(
                self.address,
                self.options,
                constants,
                key in ("photos", "video"),
                assembly.revisions,
            )
        # The model's own names are put in when the output is written, and change no saved row.
        labels = pipeline.form.labels if self.options.labels or self.options.classes else None
        second = [self.second.digest(self.second.photo_pipeline())] if self.second else []
        if self.options.precision in ("int8", "auto"):  # Kept scales go by these names.
            origin += repr([(x.id, x.kind, x.outputs) for x in pipeline.graph.data_nodes])
            # Only the names count, since a folder may grow while the scales are kept.
            origin += repr([os.path.normpath(path) for path in self._calibration_paths()])
        return hashlib.sha256(json.dumps([origin, labels, *second]).encode()).hexdigest()

    def files(self) -> list[str]:
        """The paths that the user gave, besides the inputs."""
        given = self.address, *self.options.given().values(), *self.options.constant.values()
        given += tuple(self._calibration_paths())
        own = [value for value in given if isinstance(value, str) and value != self.options.trace]
        return own + (self.second.files() if self.second else [])

    def _calibration_paths(self) -> list[str]:
        rows = self.options.calibrate
        listed = rows if isinstance(rows, list | tuple) else [rows]
        return [os.fspath(x) for x in listed if isinstance(x, str | os.PathLike)]

    def takes(self, kind: Kind) -> bool:
        if kind == "photos":
            return takes_photos(self.graph)
        return self._takes_text

    @functools.cached_property
    def _takes_text(self) -> bool:
        return takes_text(self.graph.inputs, self.address, self.options)

    def _once(self, key: Hashable, make: Callable[[], Assembly]) -> Assembly:
        with self._lock:
            if key not in self._assemblies:
                self._assemblies[key] = make()
            return self._assemblies[key]

    def _assemble(self, intake: Intake) -> Assembly:
        assembly = assemble(intake, self.address, self.options)
        if then := self.second:
            both = followed_by(assembly.pipeline, then.photo_pipeline(), then.options)
            return assembly._replace(pipeline=both)
        return assembly

    def _photos(self) -> Assembly:
        intake = functools.partial(for_photos, self.graph, self.address, self.options)
        return self._once("photos", lambda: self._assemble(intake()))

    def _sound(self) -> Assembly:
        own = [port.name for port in (*self.graph.outputs, *self._whole.outputs)]
        whole = _with_outputs(self._whole, [*self.options.outputs, *own])
        whole = with_constants(whole, self._fixed)
        return for_sound(whole, self.graph.outputs, self.address, self.options)


def _second(then: Any) -> JobModel:
    from edgepool.jobs.second_model import check_own, parsed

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
