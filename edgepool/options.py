"""What a user may choose about a job. The command line imports this, so it needs no NumPy."""

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, Protocol, TypedDict

from edgepool.ops.errors import InputError
from edgepool.ops.immutable import immutable
from edgepool.scheduler.options import (
    Parser,
    RunOptions,
    Split,
    count,
    names,
    one_of,
    option,
    path,
    switch,
    text,
    whole_number,
)

Scores = Literal["softmax", "sigmoid"]
Embed = Literal["auto", "mean", "cls", "last"]
Resize = Literal["stretch", "crop", "letterbox"]
Precision = Literal["float32", "float16", "int8", "auto"]
Decimal = Literal[".", ","]
Names = str | Sequence[str]
File = str | os.PathLike[str]

SAMPLE_ROWS = 96
"""The most rows that a precision is measured on."""


class HasJobModel(Protocol):
    """A `Pipeline`, as the second model of another job."""

    @property
    def job_model(self) -> object: ...


def _numbers(kind: type, separator: str, counts: Sequence[int], example: str) -> Parser:
    def parse(value: Any) -> tuple[Any, ...]:
        parts = value.lower().split(separator) if isinstance(value, str) else value
        try:
            numbers = tuple(map(kind, parts if hasattr(parts, "__iter__") else [parts]))
        except (TypeError, ValueError):
            numbers = ()
        if len(numbers) not in counts:
            raise ValueError(f"is written like {example}")
        return numbers

    return parse


def _from_zero(value: Any) -> int:
    if (number := whole_number(value)) < 0:
        raise ValueError("must be a whole number from 0")
    return number


def _assignments(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    if not all("=" in assignment for assignment in names(value)):
        raise ValueError("is written NAME=VALUE, as in sr=16000")
    return dict(assignment.split("=", 1) for assignment in names(value))


def _score(value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError("must be a number")
    return float(value)


def _one_name(value: Any) -> str:
    if len(given := names(value)) != 1:
        raise ValueError("names one column (--keep copies others to the output)")
    return given[0]


def _class_names(value: Any) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    if not (found := names([str(x) if isinstance(x, Integral) else x for x in given])):
        raise ValueError("must name a class")
    return found


def _folder(value: Any) -> str:
    if not (folder := path(value)):
        raise ValueError("must name a folder")
    return os.path.normpath(os.path.expanduser(folder))


def _second_model(value: Any) -> Any:
    if hasattr(value, "job_model"):
        return value
    if not isinstance(value, str | os.PathLike):
        raise ValueError('is "MODEL [OPTIONS]", or a Pipeline')
    return os.fspath(value)


def _positive(value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1e9:
        raise ValueError("must be a number above 0")
    return float(value)


_size = _numbers(int, "x", (1, 2), "224 or 480x640 (height x width)")
_channels = _numbers(float, ",", (1, 3), "0.5 or 0.485,0.456,0.406")
_for_photos = functools.partial(option, inputs=("photos",))
_for_sound = functools.partial(option, inputs=("sound",))
# These options shape the parsed rows, whose own digest therefore covers them.
_for_text = functools.partial(option, inputs=("text",), in_digest=False)
_for_tables = functools.partial(option, inputs=("tables",), in_digest=False)
_for_columns = functools.partial(option, inputs=("tables", "text"), in_digest=False)


@immutable(kw_only=True)
class JobOptions(RunOptions):
    """The options of `edgepool run`, under the names that `Pool.submit` takes as keywords."""

    # What is found in photos. The digest has that of the second model.
    detect: bool = _for_photos(False, switch, None, "Give the objects in each photo.", bool)
    iou: float | None = _for_photos(
        None, _score, "SHARE", "Of a class's boxes that overlap more, keep the best (0.45).", float
    )
    classes: tuple[str, ...] = _for_photos(
        (), _class_names, "LIST", "Keep only these classes, such as bird,cat.", list[str]
    )
    then: Any = _for_photos(
        None, _second_model, "'MODEL [OPTIONS]'", "Run this on each object.", in_digest=False
    )
    masks: str | None = _for_photos(
        None, _folder, "DIR", "Save a segmentation's classes there, as PNG."
    )
    draw: str | None = _for_photos(
        None, _folder, "DIR", "Save the photos there, with boxes or masks drawn on."
    )

    # What comes out. The digest has the labels themselves, and not their file's name.
    outputs: tuple[str, ...] = option(
        (), names, "NAME", "Keep only this output of the model. May repeat.", list[str]
    )
    embed: Embed | None = option(
        None,
        one_of(Embed),
        "HOW",
        "One normalised vector a row: auto (as published), mean, cls or last.",
    )
    scores: Scores | None = option(
        None, one_of(Scores), "softmax|sigmoid", "Turn logits into probabilities."
    )
    top_k: int | None = option(None, count, "K", "Give each row's K best classes.", int)
    min_score: float | None = option(
        None, _score, "SCORE", "Drop classes and objects that score less.", float
    )
    labels: str | None = option(
        None, path, "FILE", "The classes' names, one a line, if not the model's.", in_digest=False
    )

    # How photos become tensors.
    preprocess: str | None = _for_photos(
        None, path, "HOW", "imagenet, unit, signed, raw, or the publisher's JSON config."
    )
    size: tuple[int, ...] | None = _for_photos(
        None, _size, "HxW", "The size to give photos, where the model leaves it open."
    )
    resize: Resize | None = _for_photos(None, one_of(Resize), "HOW", "stretch, crop or letterbox.")
    mean: tuple[float, ...] | None = _for_photos(
        None, _channels, "A,B,C", "Subtracted from pixels, in the model's order of channels."
    )
    std: tuple[float, ...] | None = _for_photos(
        None, _channels, "A,B,C", "Divides pixels, after the mean."
    )
    bgr: bool = _for_photos(False, switch, None, "The model takes blue, green, red.", bool)
    geometry: bool = _for_photos(
        False,
        switch,
        None,
        "Add each photo's size, and the map from model pixels to its own.",
        bool,
    )
    list_skipped: bool = _for_photos(
        False,
        switch,
        None,
        "Name each file that is skipped.",
        bool,
        in_digest=False,
        inputs=("photos", "sound"),
    )

    # Which frames of a video are taken, and how sound is cut.
    every: int | None = _for_photos(None, count, "N", "Take a video's frames 0, N, 2N...", int)
    fps: float | None = _for_photos(None, _positive, "F", "Take F frames a second of video.", float)
    rate: int | None = _for_sound(None, count, "HZ", "The model's sample rate.", int)
    window: float | None = _for_sound(
        None, _positive, "SECONDS", "A window of sound, where the model leaves it open.", float
    )
    hop: float | None = _for_sound(
        None, _positive, "SECONDS", "From one window's start to the next. Else a window.", float
    )

    # How tables are read.
    column: tuple[str, ...] = _for_columns(
        (), names, "NAME", "A table's column of text or numbers. May repeat.", list[str]
    )
    id_column: str | None = _for_columns(
        None,
        _one_name,
        "NAME",
        "The table's column that names each row in the output.",
        list[str],
        inputs=("tables", "text", "arrays"),
    )
    keep: tuple[str, ...] = _for_columns(
        (),
        names,
        "COLUMN",
        "Copy a table's column to the output, or `all` of them. May repeat.",
        list[str],
        in_digest=True,
    )
    drop: tuple[str, ...] = _for_columns(
        (), names, "COLUMN", "Leave a column out of the model's input. May repeat.", list[str]
    )
    header: bool | None = _for_columns(
        None, switch, None, "Whether a CSV file's first row names its columns.", bool
    )
    totals: bool | None = _for_columns(
        None, switch, None, "Whether a table may have rows of totals, which do not run.", bool
    )
    decimal: Decimal | None = _for_tables(
        None, one_of(Decimal), ".|,", "A table's decimal mark, where its numbers leave it in doubt."
    )

    # How text becomes tensors.
    tokenizer: str | None = _for_text(
        None, path, "FILE", "tokenizer.json or vocab.txt, if it is not beside the model."
    )
    max_tokens: int | None = _for_text(None, count, "N", "Cut longer texts to this length.", int)
    prefix: str | None = _for_text(
        None, text, "TEXT", "Put this before each text, as E5 needs.", in_digest=True
    )
    chunk: int | None = _for_text(
        None, count, "TOKENS", "Cut each text into passages of this length.", int, in_digest=True
    )
    overlap: int = _for_text(
        0, _from_zero, "TOKENS", "How much a passage shares with the last.", int, in_digest=True
    )

    # For any input. The digest has the constants' values, and the rows' own covers the limit.
    constant: Mapping[str, Any] = option(
        {},
        _assignments,
        "NAME=VALUE",
        "An input shared by all rows: JSON or a .npy file.",
        list[str],
        in_digest=False,
    )
    limit: int | None = option(None, count, "N", "Run only the first N rows.", int, in_digest=False)

    update: bool = option(
        False,
        switch,
        None,
        "Run only inputs that are new or changed, and merge them into OUT.",
        bool,
        in_digest=False,
    )

    # A journal keeps the scales themselves, so the rows that gave them may go.
    precision: Precision = option(
        "float32",
        one_of(Precision),
        "HOW",
        "float32, float16, int8, or auto: the fastest mix that keeps the answers.",
    )
    calibrate: Any = option(
        None,
        lambda rows: rows,
        "INPUT",
        "Rows to measure a precision on, in place of a sample of the job's. May repeat.",
        list[str],
        in_digest=False,
    )

    def refuse_update(self) -> None:
        """For a job that writes no file."""
        if self.update:
            raise InputError(
                "--update needs a file to merge into: `run -o OUT`, or a call's `out`."
            )


class JobKeywords(TypedDict, total=False):
    """The options as Python callers may write them, for editors and type checkers."""

    backends: Names | None
    split: Split
    require: Names
    priority: int
    wait: bool
    batch_size: int | None
    threads: int | None
    trace: File | None
    preprocess: File | None
    size: int | str | Sequence[int] | None
    resize: Resize | None
    mean: float | str | Sequence[float] | None
    std: float | str | Sequence[float] | None
    bgr: bool
    geometry: bool
    list_skipped: bool
    every: int | None
    fps: float | None
    rate: int | None
    window: float | None
    hop: float | None
    column: Names
    id_column: str | None
    keep: Names
    drop: Names
    header: bool | None
    totals: bool | None
    decimal: Decimal | None
    tokenizer: File | None
    max_tokens: int | None
    prefix: str | None
    chunk: int | None
    overlap: int
    constant: Mapping[str, Any] | Names
    limit: int | None
    update: bool
    precision: Precision
    calibrate: Any
    outputs: Names
    embed: Embed | None
    scores: Scores | None
    top_k: int | None
    min_score: float | None
    labels: File | None
    detect: bool
    iou: float | None
    classes: str | int | Sequence[str | int]
    then: File | HasJobModel | None
    masks: File | None
    draw: File | None
