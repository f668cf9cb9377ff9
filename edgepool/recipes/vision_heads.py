"""What is added after a model to find things in photos: `--detect`, `--masks` and `--draw`."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.batch import Batch, RowStep
from edgepool.ops.rows.decode import Decode
from edgepool.ops.rows.findings import DRAWN, FOUND, MASK, SIZE, THEN, USUAL_OBJECTS
from edgepool.ops.rows.framing import Size
from edgepool.ops.rows.full_size import AtFullSize
from edgepool.ops.rows.masks import MOST_CLASSES, FindClasses, MaskLayout
from edgepool.ops.rows.objects import FindObjects
from edgepool.ops.rows.pipeline import ResultForm, RowPipeline, Then
from edgepool.ops.rows.row_axis import row_form
from edgepool.ops.rows.team import apply_steps
from edgepool.ops.runtime.survey import Survey
from edgepool.options import JobOptions
from edgepool.recipes import detectors, heads
from edgepool.recipes.description import Description
from edgepool.recipes.intake import Intake
from edgepool.scheduler.options import flag

MIN_SCORE, IOU = 0.25, 0.45
_FOUND_BYTES, _PICTURE_BYTES = 2**9, 2**19
_LEAST_MASK_SIDE = 4

_NEEDS = {
    "iou": ("detect",),
    "classes": ("detect",),
    "then": ("detect",),
    "draw": ("detect", "masks"),
}
_EXCLUDES = {
    "detect": ("masks", "top_k", "embed", "geometry"),
    "masks": ("top_k", "embed", "geometry", "min_score"),
}


def check_options(options: JobOptions) -> None:
    given = options.given()
    for name, others in _NEEDS.items():
        if name in given and not given.keys() & others:
            raise InputError(f"{flag(name)} needs {' or '.join(map(flag, others))}. Add that.")
    for name, others in _EXCLUDES.items():
        if name in given and (other := next(filter(given.__contains__, others), None)):
            mend = " To classify each object, use --then." * (name == "detect" and other == "top_k")
            raise InputError(f"{flag(name)} and {flag(other)} do not go together.{mend}")


def finding(intake: Intake, model: str | None, options: JobOptions) -> RowPipeline:
    """The pipeline of a job with `--detect` or `--masks`."""
    (decode,) = (step for step in intake.steps if isinstance(step, Decode))
    head = _objects if options.detect else _classes
    enter, survey, leave = row_form(intake.graph, intake.row)
    height, width, _ = intake.row[decode.name].shape
    graph, find, form = head(intake.graph, survey, (width, height), Description(model), options)
    if graph is not intake.graph:
        enter, survey, leave = row_form(graph, intake.row)
    steps = (
        replace(step, keeps_place=True, keeps_original=bool(options.draw or options.then))
        if isinstance(step, Decode)
        else step
        for step in intake.steps
    )
    after: tuple[RowStep, ...] = (leave, find)
    if options.draw:
        after += (AtFullSize(True, form.labels or ()),)
    folders = {DRAWN: options.draw, MASK: options.masks}
    pictures = tuple((name, os.path.abspath(x)) for name, x in folders.items() if x is not None)
    result_bytes = _FOUND_BYTES + len(pictures) * _PICTURE_BYTES
    name, form = Path(model or "graph").name, replace(form, pictures=pictures)
    return RowPipeline(name, graph, survey, (*steps, enter), after, form, result_bytes)


def _entries(pipeline: RowPipeline) -> tuple[tuple[str, str, tuple[int, ...]], ...]:
    """What the last steps make of the surveyed outputs, if all of those are known."""
    columns = {}
    for port in pipeline.graph.outputs:
        if not (info := pipeline.survey.tensors.get(port.name)):
            return ()
        columns[port.name] = np.zeros((1, *info.shape), info.dtype)
    done = apply_steps(pipeline.after, Batch(np.arange(1), columns)).columns
    return tuple((name, np.asarray(x).dtype.name, np.shape(x[0])) for name, x in done.items())


def followed_by(detector: RowPipeline, second: RowPipeline, options: JobOptions) -> RowPipeline:
    """The detector's last step cuts and frames the objects, so only those pixels travel on.

    `options` are the second model's.
    """
    (decode, *before), after = second.before, list(detector.after)
    assert isinstance(decode, Decode)
    last = after.pop() if isinstance(after[-1], AtFullSize) else AtFullSize()
    assert isinstance(last, AtFullSize)
    tensors = second.survey.tensors
    crop_bytes = USUAL_OBJECTS * tensors[decode.name].nbytes
    outputs = (tensors[port.name].nbytes for port in second.graph.outputs if port.name in tensors)
    own_bytes = detector.result_bytes or 0
    second_form = replace(second.form, entries=_entries(second))
    return replace(
        detector,
        after=(*after, replace(last, cut=decode)),
        form=replace(detector.form, names=(*detector.form.names, THEN), then=second_form),
        result_bytes=own_bytes + USUAL_OBJECTS * (second.result_bytes or sum(outputs)),
        then=Then(
            replace(second, before=tuple(before)),
            own_bytes + crop_bytes,
            options.backends,
            options.require,
        ),
    )


def _objects(
    graph: FrozenGraph, survey: Survey, frame: Size, description: Description, options: JobOptions
) -> tuple[FrozenGraph, RowStep, ResultForm]:
    found = detectors.recognised(graph, survey.tensors, frame, description, options)
    if options.scores and not found.head.startswith("detr"):
        raise InputError("This detector's scores are probabilities already. Leave out --scores.")
    min_score = MIN_SCORE if options.min_score is None else options.min_score
    iou = (1.0 if found.end_to_end else IOU) if options.iou is None else options.iou
    for name, value in {"min_score": min_score, "iou": iou}.items():
        if not 0 <= value <= 1:
            raise InputError(f"{flag(name)} is from 0 to 1, not {value:g}.")
    classes = found.classes or len(heads.given_labels(options))
    labels = heads.class_names(options, classes, description.labels(classes))
    wanted = _wanted(options.classes, labels or (), classes)
    find = FindObjects(found.head, found.outputs, classes, min_score, iou, wanted)
    form = ResultForm((FOUND, SIZE), labels=labels, finds="objects")
    is_whole = len(found.outputs) == len(graph.outputs) == 1
    return graph if is_whole else graph.pruned(found.outputs), find, form


def _wanted(given: Sequence[str], labels: Sequence[str], classes: int) -> tuple[int, ...]:
    """The indices of classes that are given by name, in any case, or by index."""
    folded, wanted = [label.casefold() for label in labels], set[int]()
    for entry in (entry.casefold() for entry in given):
        for name in [entry] if entry in folded else map(str.strip, entry.split(",")):
            if name in folded:
                wanted.update(index for index, label in enumerate(folded) if label == name)
            elif name.isdecimal() and int(name) < (classes or MOST_CLASSES):
                wanted.add(int(name))
            elif not labels:
                raise InputError(
                    f"The model has no class {name!r:.60}, and does not name its classes. "
                    "Give --labels, or indices from 0."
                )
            else:
                import difflib

                near = difflib.get_close_matches(name, folded, 3, 0)
                raise InputError(f"The model has no class {name!r:.60}. The nearest are {near}.")
    return tuple(sorted(wanted))


def _classes(
    graph: FrozenGraph, survey: Survey, frame: Size, description: Description, options: JobOptions
) -> tuple[FrozenGraph, RowStep, ResultForm]:
    port = heads.sole_output(graph, "--masks")
    info = survey.tensors.get(port.name)
    shape = info.shape if info else ()
    given = survey.tensors[graph.inputs[0].name].shape
    is_batched = len(given) == 4 and shape[:1] == given[:1]
    sides, (width, height) = [n for n in shape[is_batched:] if n != 1], frame

    def is_picture(down: int, across: int) -> bool:
        is_alike = math.isclose(across / down, width / height, rel_tol=0.1)
        return is_alike and min(down, across) >= _LEAST_MASK_SIDE

    layout: MaskLayout
    if info and len(sides) == 2 and is_picture(*sides):
        layout, classes = ("chance", 2) if info.dtype.kind == "f" else ("indices", 0)
    elif len(sides) == 3 and (is_picture(*sides[1:]) or is_picture(*sides[:2])):
        first, last = (abs(math.log(x / y * height / width)) for y, x in (sides[1:], sides[:2]))
        layout, classes = (
            ("classes_first", sides[0]) if first <= last else ("classes_last", sides[2])
        )
    else:
        raise InputError(
            f"--masks needs a class, or scores, for each pixel, but {port.name!r} has the shape "
            f"{list(shape)}. Leave it out to get the whole output."
        )
    if layout == "chance" and options.scores:
        graph = heads.with_scores(graph, survey.tensors, options.scores)
    labels = heads.given_labels(options) or next(description.label_lists(port.name), ())
    if layout == "chance" and len(labels) == 1:
        labels = ("background", *labels)
    elif classes:
        labels = heads.class_names(options, classes, description.labels(classes, port.name)) or ()
    form = ResultForm((FOUND, SIZE), labels=labels or None, finds="classes")
    return graph, FindClasses(port.name, layout, classes), form
