"""Pipelines whose rows are stretches of video or pieces of recordings."""

from collections.abc import Sequence
from dataclasses import replace

from edgepool.ops.errors import InputError
from edgepool.ops.rows.children import Splitter
from edgepool.ops.rows.findings import USUAL_OBJECTS
from edgepool.ops.rows.frames import FRAME, TIME, VideoFrames
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.options import JobOptions
from edgepool.recipes.assembly import Assembly
from edgepool.recipes.photos import PHOTO

_PARENT_MULTIPLICATIONS = 6e10
"""A slow board does so many in a third of a task's time limit."""

_PARENT_BYTES = 2**25


def for_video(photos: Assembly, options: JobOptions) -> Assembly:
    """Each frame goes the way of a photo."""
    if options.every and options.fps:
        raise InputError("--every and --fps both choose frames. Give one of them.")
    return with_children(photos, VideoFrames(PHOTO), (FRAME, TIME))


def with_children(assembly: Assembly, splitter: Splitter | None, keys: Sequence[str]) -> Assembly:
    form = assembly.pipeline.form
    if taken := [name for name in keys if name in form.names]:
        raise InputError(
            f"Records have a field {taken[0]!r}, and the model has an output of that name. "
            "Choose others with --outputs."
        )
    form = replace(form, names=(*keys, *form.names), keys=tuple(keys))
    pipeline = replace(assembly.pipeline, form=form, splitter=splitter)
    return assembly._replace(pipeline=pipeline, revisions=(*assembly.revisions, *keys))


def most_children(pipeline: RowPipeline) -> int:
    """How many a parent may have, since a task cannot be smaller than one parent."""
    work, nbytes = _multiplications(pipeline), pipeline.result_bytes or _output_bytes(pipeline)
    if then := pipeline.then:
        work, nbytes = work + USUAL_OBJECTS * _multiplications(then.pipeline), then.row_bytes
    return max(int(min(_PARENT_MULTIPLICATIONS / max(work, 1), _PARENT_BYTES / nbytes)), 1)


def _output_bytes(pipeline: RowPipeline) -> int:
    infos = map(pipeline.survey.tensors.get, (port.name for port in pipeline.graph.outputs))
    return sum(info.nbytes for info in infos if info) or 1


def _multiplications(pipeline: RowPipeline) -> int:
    return sum(node.multiplications for node in pipeline.survey.nodes)
