"""Fixes the precision of a job's models, and gives the pipeline that runs in it."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cachetools import LRUCache

from edgepool.jobs.engine import Engine
from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import Opened, open_calibration
from edgepool.jobs.precision.boards import machine_for
from edgepool.jobs.precision.choosing import Question, choose, narrow_graph
from edgepool.jobs.precision.sample import Sample, crops_of, sample_of
from edgepool.jobs.precision.search import Decision
from edgepool.jobs.precision.trials import Machine
from edgepool.ops.errors import InputError
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.ops.runtime.survey import survey

_ENOUGH_ROWS = 16
"""Scales from fewer rows serve only until a call brings twice as many."""


@dataclass
class _Memory:
    """What a pipeline has settled on, and how many rows it takes to think again."""

    choices: tuple[bytes, ...] = ()
    enough: float = 0
    pipelines: LRUCache[tuple[bytes, ...], RowPipeline] = field(default_factory=lambda: LRUCache(2))
    lock: threading.Lock = field(default_factory=threading.Lock)


_memories: weakref.WeakKeyDictionary[RowPipeline, _Memory] = weakref.WeakKeyDictionary()


def settle(
    engine: Engine, model: JobModel, opened: Opened, kept: Sequence[bytes], is_endless: bool
) -> tuple[RowPipeline, tuple[bytes, ...]]:
    """Also gives each model's choice, which a later run of the job passes as `kept`."""
    memory = _memories.setdefault(opened.pipeline, _Memory())
    if all(map(_is_unmeasured, filter(None, kept))):  # The job may have grown since.
        kept = ()
    with memory.lock:
        if not kept and (sample := sample_of(opened.pipeline, opened.source)).size >= memory.enough:
            sample = sample._replace(size=2**40) if is_endless else sample
            memory.choices = _choices(engine, model, opened.pipeline, sample)
            memory.enough = _enough(model, memory.choices, sample.size)
        choices = tuple(kept) or memory.choices
        if choices not in memory.pipelines:
            memory.pipelines[choices] = _narrowed(opened.pipeline, *choices)
        return memory.pipelines[choices], choices


def _is_unmeasured(packed: bytes) -> bool:
    report = Decision.from_bytes(packed).report
    return report.chosen == "float32" and not report.products


def _enough(model: JobModel, choices: Sequence[bytes], size: int) -> float:
    """A call that measured nothing, as when it was too small, settles nothing for the next."""
    for own, packed in zip((model, model.second), choices, strict=False):
        if own and packed and own.options.calibrate is None:
            if _is_unmeasured(packed):
                return 0
            if size < _ENOUGH_ROWS:
                return 2 * size
    return float("inf")


def _choices(
    engine: Engine, model: JobModel, pipeline: RowPipeline, sample: Sample
) -> tuple[bytes, ...]:
    machine = machine_for(engine, model.options)
    is_given = model.options.calibrate is not None
    sample = _given(model, pipeline) if is_given else sample
    first = _choice(model, pipeline, sample, is_given, machine)
    if not (model.second and pipeline.then):
        return (first,)
    if model.second.options.calibrate is None:
        sample = crops_of(pipeline, sample, machine)
    else:
        sample, is_given = _given(model.second, model.second.photo_pipeline()), True
    then = pipeline.then
    where = replace(model.options, backends=then.backends or model.options.backends)
    machine = machine_for(engine, replace(where, require=(*where.require, *then.tags)))
    return first, _choice(model.second, then.pipeline, sample, is_given, machine)


def _given(model: JobModel, pipeline: RowPipeline) -> Sample:
    own, source, _ = open_calibration(model)
    if own.graph.inputs != pipeline.graph.inputs:
        raise InputError("--calibrate takes the same kind of input as the job.")
    why = "No row of --calibrate could be read. Run it as a job of its own to see why."
    return sample_of(own, source)._replace(when_empty=why)


def _choice(
    model: JobModel, pipeline: RowPipeline, sample: Sample, is_given: bool, machine: Machine
) -> bytes:
    """It is empty for float32."""
    if (asked := model.options.precision) == "float32":
        return b""
    steps, embeds = (*pipeline.before, *pipeline.after), bool(model.options.embed)
    graph, found = pipeline.graph, pipeline.survey
    return choose(
        Question(asked, graph, found, sample, is_given, machine, steps, embeds)
    ).to_bytes()


def _narrowed(pipeline: RowPipeline, choice: bytes, second: bytes = b"") -> RowPipeline:
    if second and pipeline.then:
        then = pipeline.then._replace(pipeline=_narrowed(pipeline.then.pipeline, second))
        pipeline = replace(
            pipeline, then=then, form=replace(pipeline.form, then=then.pipeline.form)
        )
    if not choice:
        return replace(pipeline)
    report, scheme = Decision.from_bytes(choice)
    graph, found = narrow_graph(pipeline.graph, scheme), pipeline.survey
    if scheme.products:
        found = survey(graph, {port.name: found.tensors[port.name] for port in graph.inputs})
    return replace(
        pipeline, graph=graph, survey=found, form=replace(pipeline.form, precision=report)
    )
