"""Opens a job's inputs as a source, and picks the model's pipeline for their kind."""

import copy
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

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
from edgepool.jobs.model import JobModel
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.rows.decode import Decode
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.outputs.named import check_kept_names
from edgepool.outputs.pictures import check_folders
from edgepool.recipes.photos import PHOTO
from edgepool.scheduler.options import flag

Inputs: TypeAlias = PathLike | Iterable[Any] | Mapping[str, Any]


class Opened(NamedTuple):
    """Inputs as a source, the pipeline that they go through, and the paths that they come from."""

    pipeline: RowPipeline
    source: Source
    paths: Sequence[Path] = ()


def open_inputs(model: JobModel, inputs: Inputs) -> Opened:
    """Checks the model, the inputs and the options against one another."""
    opened = _opened(model, inputs)
    check_folders(opened.pipeline.form, opened.paths)
    return opened


def open_calibration(model: JobModel) -> Opened:
    """The rows of `--calibrate`. They are read as the job's own are, but without `--limit`."""
    plain = copy.copy(model)  # It shares the model's pipelines.
    plain.options = replace(model.options, limit=None, list_skipped=False)
    try:
        return _opened(plain, model.options.calibrate)
    except InputError as error:
        raise InputError(f"Cannot use --calibrate: {error}") from None


def as_in_journal(model: JobModel, opened: Opened, recipe: str | None) -> Opened:
    """Photos stay frames in an output that has videos, even when the last of those is gone."""
    is_other = isinstance(opened.source, PhotoSource) and recipe != model.digest(opened.pipeline)
    if recipe and is_other and recipe == model.digest(model.video_pipeline()):
        return _media(model, "video", opened.paths)
    return opened


def _opened(model: JobModel, inputs: Inputs) -> Opened:
    if isinstance(inputs, Mapping):
        return _in_memory(model, inputs)
    if memory.is_table(table := memory.as_table(inputs)):
        return _in_frames(model, [table])
    wants_texts = model.reads_texts and model.takes("text")
    if isinstance(inputs, str) and wants_texts and not _may_be_path(inputs):
        raise InputError(f"There is no file {inputs!r:.80}. Put texts in a list, even one.")
    rows = memory.as_rows(inputs, takes_photos := model.takes("photos"))
    if not len(rows):
        raise InputError("There are no rows in the input.")
    if all(map(memory.is_table, rows)):
        return _in_frames(model, rows)
    if memory.are_cells(rows, model.graph.inputs):
        return _in_frames(model, [list(rows)])
    if not isinstance(inputs, str) and wants_texts and any(map(memory.is_text, rows)):
        return _in_memory(model, memory.as_texts(rows))
    if all(isinstance(row, str | os.PathLike) for row in rows):
        return _in_files(model, checked_paths(rows))
    if any(map(memory.is_image, rows)) or (takes_photos and memory.is_frame(rows[0])):
        _check_options(model, "photos")
        return Opened(model.photo_pipeline(), PhotosInMemory(rows[: model.options.limit], PHOTO))
    return _in_memory(model, memory.as_columns(rows, model.graph.inputs))


def _in_frames(model: JobModel, frames: Iterable[Any]) -> Opened:
    from edgepool.inputs.tables.frames import FrameTable

    kind: Kind = "text" if model.takes("text") else "tables"
    _check_options(model, kind)
    return _in_tables(model, kind, [FrameTable(x, model.options.id_column) for x in frames], [])


def _in_files(model: JobModel, paths: Sequence[Path]) -> Opened:
    options = model.options
    _check_options(model, kind := input_kind(paths, model.takes))
    if kind == "photos":
        return _photos(model, list(map(under_a_name, paths)))
    if kind == "sound":
        return _media(model, "sound", list(map(under_a_name, paths)))
    if kind == "text" and are_documents(paths, options):
        return _documents(model, Documents(paths, options), paths)
    if kind in ("tables", "text"):
        return _in_tables(model, kind, paths, paths)
    arrays = arrays_in_files(paths, model.graph.inputs, options.id_column, options.limit)
    return _arrays(model, arrays, paths)


def _in_memory(model: JobModel, given: Mapping[str, Any]) -> Opened:
    options = model.options
    if options.id_column or options.column or options.keep or options.drop:
        raise InputError(
            "These rows have no columns to choose. Give a DataFrame, or leave out column, "
            "id_column, keep and drop."
        )
    if given and all(map(memory.has_text, given.values())) and model.takes("text"):
        _check_options(model, "text")
        return _text(model, texts_in_memory(list(given.values()), options.limit), [])
    _check_options(model, "arrays")
    return _arrays(model, arrays_in_memory(given, model.graph.inputs, options.limit), [])


def _photos(model: JobModel, paths: Sequence[Path]) -> Opened:
    photos = PhotoSource(paths, PHOTO, model.options.limit)
    if takes_videos(photos, paths, model.options):
        return _media(model, "video", paths)
    _check_files(model, photos, paths)
    pipeline = model.photo_pipeline()
    photos.framing = next(x.framing for x in pipeline.before if isinstance(x, Decode))
    return Opened(pipeline, photos, paths)


def _media(model: JobModel, kind: Literal["video", "sound"], paths: Sequence[Path]) -> Opened:
    takes = listing.has_frames if kind == "video" else listing.has_sound
    files = PhotoSource(paths, PHOTO, model.options.limit, takes=takes)
    _check_files(model, files, paths)
    pipeline = model.video_pipeline() if kind == "video" else model.sound_pipeline()
    return Opened(pipeline, media_source(files, pipeline, model.options, model.is_submitted), paths)


def _arrays(model: JobModel, arrays: ArraySource, paths: Sequence[Path]) -> Opened:
    check_count(arrays, paths)
    pipeline = model.array_pipeline(arrays.infos)
    schemas = {port.name: port.schema for port in model.graph.inputs}
    arrays.convert_for([replace(p, schema=schemas.get(p.name)) for p in pipeline.graph.inputs])
    return Opened(pipeline, arrays, paths)


def _in_tables(
    model: JobModel, kind: Kind, given: Sequence[Path | Table], paths: Sequence[Path]
) -> Opened:
    tables, options = Tables(given, model.options), model.options
    if kind == "text":
        opened = _text(model, texts_in_tables(tables, options), paths)
    else:
        opened = _features(model, tables, paths)
    if options.keep:
        from edgepool.inputs.tables.kept_columns import kept_columns

        opened.source.kept = kept = kept_columns(list(tables.counts.items()), options)
        check_kept_names(kept.names if kept else (), opened.pipeline.form)
    return opened


def _features(model: JobModel, tables: Tables, paths: Sequence[Path]) -> Opened:
    ports = model.on_reals.inputs
    features = Features(ports, model.options)
    check_count(source := SpooledSource(features.parse(tables)), paths)
    row = {p.name: TensorInfo(np.dtype(p.dtype), features.feeds[p].shape) for p in ports}
    return Opened(model.table_pipeline(row), source, paths)


def _documents(model: JobModel, documents: Documents, paths: Sequence[Path]) -> Opened:
    opened = _text(model, documents, paths)
    opened.source.notes = {**opened.source.notes, "skipped": len(documents.skipped)}
    opened.source.skipped_names = documents.skipped
    _check_files(model, opened.source, paths)
    return opened


def _text(model: JobModel, texts: Iterable[Texts], paths: Sequence[Path]) -> Opened:
    check_count(source := model.tokens.source(texts), paths)
    source.is_always_stamped = True
    return Opened(model.text_pipeline(), source, paths)


def _check_files(model: JobModel, files: Source, paths: Sequence[Path]) -> None:
    for name in files.skipped() if model.options.list_skipped else ():
        print(f"Skipped {name!r}", file=sys.stderr)
    check_count(files, paths)


def _check_options(model: JobModel, kind: Kind) -> None:
    """An option that would be ignored is a sign that the results would not be as meant."""
    declared = model.options.declared()
    for name in model.options.given():
        if kind not in (declared[name].inputs or (kind,)):
            raise InputError(f"{flag(name)} does not apply to {kind}. Leave it out.")


def _may_be_path(text: str) -> bool:
    return text == "-" or "*" in text or os.path.exists(os.path.expanduser(text))
