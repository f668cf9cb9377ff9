"""Tells what kind of input a job has, and joins it to the model."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from edgepool.inputs import archives, listing
from edgepool.inputs.arrays import ArraySource, arrays_in_files, arrays_in_memory
from edgepool.inputs.features import Features
from edgepool.inputs.photos import PhotoSource
from edgepool.inputs.source import Source, unreadable
from edgepool.inputs.spool import SpooledSource
from edgepool.inputs.tables import TABLE_SUFFIXES
from edgepool.inputs.texts import Texts, texts_in_files, texts_in_memory
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.real_values import with_real_values
from edgepool.ops.rows.batch import RowStep
from edgepool.options import JobOptions, flag
from edgepool.recipes.photos import PHOTO, for_photos, takes_photos
from edgepool.recipes.text import Tokens, takes_text

PathLike: TypeAlias = str | os.PathLike[str]
Inputs: TypeAlias = PathLike | Iterable[PathLike] | Mapping[str, Any]
Kind = Literal["photos", "text", "tables", "arrays"]

_ARRAY_SUFFIXES = (".npy", ".npz")
_SAMPLE_TOKENS = 32
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "save the sheet as 'CSV UTF-8'"),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst"), "decompress it first"),
    **dict.fromkeys((".docx", ".pdf"), "save its text as a .txt file"),
    ".json": "write one JSON object on each line, in a .jsonl file",
}
_USED_BY: dict[Kind, tuple[str, ...]] = {
    "photos": ("preprocess", "size", "resize", "mean", "std", "bgr", "geometry"),
    "text": ("column", "id_column", "tokenizer", "max_tokens"),
    "tables": ("column", "id_column", "decimal"),
    "arrays": ("id_column",),
}


@dataclass(frozen=True)
class Feed:
    """`row` is one row as the graph gets it, after `steps`.

    Rows of text differ in length, so `longest_row` is another. `source` reads the input, and is
    told whether results are the same in shape for both.
    """

    graph: FrozenGraph
    row: Mapping[str, TensorInfo]
    source: Callable[[bool], Source]
    steps: tuple[RowStep, ...] = ()
    longest_row: Mapping[str, TensorInfo] | None = None


def feed(graph: FrozenGraph, model: str | None, inputs: Inputs, options: JobOptions) -> Feed:
    if isinstance(inputs, Mapping):
        return _from_memory(graph, model, inputs, options)
    paths = checked_paths(inputs)
    kinds = {_kind(path, graph, model, options): path for path in paths}
    if len(kinds) > 1:  # A shell's `folder/*` brings in whatever lies among the photos.
        if not any(listing.is_photo(path.name) for path in paths):
            found = " and ".join(f"{kind} ({path})" for kind, path in kinds.items())
            raise InputError(f"A job takes one kind of input, but here are {found}.")
        kinds = {"photos": paths[0]}
    _check_options(kind := next(iter(kinds)), options)
    if kind == "photos":
        photos = PhotoSource(paths, PHOTO, options.limit)
        _check_count(photos, paths)
        graph, decode, row = for_photos(graph, model, options)
        return Feed(graph, row, lambda pooled: photos, (decode,))
    if kind == "text":
        return _from_text(graph, model, texts_in_files(paths, options), paths, options)
    if kind == "tables":
        return _from_tables(graph, paths, options)
    arrays = arrays_in_files(paths, graph.inputs, options.id_column, options.limit)
    return _from_arrays(graph, arrays, paths)


def checked_paths(inputs: PathLike | Iterable[PathLike]) -> list[Path]:
    """Patterns that match arrays, tables or archives are spelled out. Photos may be millions."""
    given = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not given or not all(isinstance(path, str | os.PathLike) and path for path in given):
        raise InputError("Give the inputs as paths, or as a dict of arrays by the model's names.")
    paths = []
    whole = (*_ARRAY_SUFFIXES, *TABLE_SUFFIXES, *archives.SUFFIXES, *listing.LIST_SUFFIXES)
    for path in (Path(os.path.expanduser(path)) for path in given):
        if not listing.is_pattern(path):
            try:
                path.stat()
            except OSError as error:
                raise unreadable(path, error) from None
            paths.append(path)
        elif path.name.lower().endswith(whole):
            paths += listing.matching(path)
        else:
            paths.append(path)
    return paths


def _kind(path: Path, graph: FrozenGraph, model: str | None, options: JobOptions) -> Kind:
    suffix = path.suffix.lower()
    if (
        path.is_dir()
        or not path.exists()
        or listing.is_photo(path.name)
        or archives.is_archive(path)
    ):
        return "photos"
    if suffix in _ARRAY_SUFFIXES:
        return "arrays"
    if suffix not in TABLE_SUFFIXES and takes_photos(graph):
        return "photos"
    if suffix in _UNREAD:
        raise InputError(f"Cannot read {path}: {_UNREAD[suffix]}.")
    return "text" if takes_text(graph.inputs, model, options) else "tables"


def _check_options(kind: Kind, options: JobOptions) -> None:
    """An option that would be ignored is a sign that the results would not be as meant."""
    for names in _USED_BY.values():
        for name in names:
            if getattr(options, name) and name not in _USED_BY[kind]:
                raise InputError(f"{flag(name)} does not apply to {kind}. Leave it out.")


def _check_count(source: Source, paths: Sequence[Path]) -> Source:
    if source.count:
        return source
    where = ", ".join(map(str, paths[:3])) or "the input"
    if not isinstance(source, PhotoSource):
        raise InputError(f"There are no rows in {where}.")
    skipped = f", only {n} other files" if (n := source.notes["skipped"]) else ""
    raise InputError(
        f"There are no rows in {where}: no JPEG, PNG, WebP, BMP or TIFF{skipped}. "
        "Arrays, tables and archives are named as files, as in folder/*.npy."
    )


def _from_memory(
    graph: FrozenGraph, model: str | None, given: Mapping[str, Any], options: JobOptions
) -> Feed:
    if options.id_column or options.column:
        raise InputError(
            "Rows in memory have no columns to choose. Leave out column and id_column."
        )
    if given and all(map(_is_text, given.values())) and takes_text(graph.inputs, model, options):
        _check_options("text", options)
        texts = texts_in_memory(list(given.values()), options.limit)
        return _from_text(graph, model, texts, [], options)
    _check_options("arrays", options)
    return _from_arrays(graph, arrays_in_memory(given, graph.inputs, options.limit), [])


def _is_text(column: Any) -> bool:
    is_list = isinstance(column, Collection) and getattr(column, "ndim", 1) == 1
    return is_list and not isinstance(column, str) and isinstance(next(iter(column), None), str)


def _from_arrays(graph: FrozenGraph, arrays: ArraySource, paths: Sequence[Path]) -> Feed:
    _check_count(arrays, paths)
    graph = with_real_values(graph, {name: info.dtype for name, info in arrays.infos.items()})
    arrays.convert_for(graph.inputs)
    return Feed(graph, arrays.infos, lambda pooled: arrays)


def _from_tables(graph: FrozenGraph, paths: Sequence[Path], options: JobOptions) -> Feed:
    graph = with_real_values(graph, {port.name: np.dtype(np.float32) for port in graph.inputs})
    features = Features(graph.inputs, options)
    source = _check_count(SpooledSource(features.parse(paths)), paths)
    row = {p.name: TensorInfo(np.dtype(p.dtype), features.shapes[p.name]) for p in graph.inputs}
    return Feed(graph, row, lambda pooled: source)


def _from_text(
    graph: FrozenGraph,
    model: str | None,
    texts: Iterable[Texts],
    paths: Sequence[Path],
    options: JobOptions,
) -> Feed:
    tokens = Tokens(graph.inputs, model, options)
    row = tokens.row(min(_SAMPLE_TOKENS, tokens.longest - 1))
    graph = with_real_values(graph, {name: info.dtype for name, info in row.items()})

    def source(pooled: bool) -> Source:
        spooled = SpooledSource(tokens.parse(texts, pooled))
        spooled.notes = {"truncated": tokens.truncated}
        return _check_count(spooled, paths)

    return Feed(graph, row, source, longest_row=tokens.row(tokens.longest))
