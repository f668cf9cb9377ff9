"""What a user may choose about a job. The command line imports this, so it needs no NumPy."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from edgepool.ops.errors import InputError

Split = Literal["auto", "workload"]
Scores = Literal["softmax", "sigmoid"]
Embed = Literal["mean", "cls"]
Resize = Literal["stretch", "crop", "letterbox"]
Decimal = Literal[".", ","]

_CHOICES = {"split": Split, "scores": Scores, "embed": Embed, "resize": Resize, "decimal": Decimal}
_COUNTS = ("batch_size", "threads", "limit", "top_k", "max_tokens")
_NAME_LISTS = ("backends", "require", "outputs", "column")
_PATHS = ("trace", "labels", "tokenizer", "preprocess")


@dataclass(frozen=True)
class JobOptions:
    """The options of `edgepool run`, under the names that `Pool.submit` takes as keywords."""

    # Where and how the job runs. None of these changes a result.
    backends: tuple[str, ...] | None = None
    split: Split = "auto"
    require: tuple[str, ...] = ()
    priority: int = 0
    wait: bool = False
    batch_size: int | None = None
    threads: int | None = None
    trace: str | None = None

    # Which rows it reads.
    limit: int | None = None
    column: tuple[str, ...] = ()
    id_column: str | None = None
    decimal: Decimal | None = None
    constant: Mapping[str, Any] = field(default_factory=dict)

    # How photos and text become tensors.
    preprocess: str | None = None
    size: tuple[int, ...] | None = None
    resize: Resize | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    tokenizer: str | None = None
    max_tokens: int | None = None

    # What comes out.
    outputs: tuple[str, ...] = ()
    embed: Embed | None = None
    scores: Scores | None = None
    top_k: int | None = None
    labels: str | None = None
    geometry: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *get_args(choices)):
                raise InputError(f"{flag(name)} is one of {get_args(choices)}, not {value!r}.")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and not (hasattr(value, "__index__") and value >= 1):
                raise InputError(f"{flag(name)} must be a whole number from 1, not {value!r}.")

    @classmethod
    def of(cls, **given: Any) -> JobOptions:
        """From keywords as people write them: one name or a list, a path or a string."""
        known = [option.name for option in fields(cls)]
        if "constants" in given:
            given["constant"] = given.pop("constants")
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"There is no job option {unknown[0]!r}. Choose from {known}.")
        return cls(**{name: _tidied(name, x) for name, x in given.items() if x is not None})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _tidied(name: str, value: Any) -> Any:
    if name in _PATHS:
        return os.fspath(value)
    if name == "backends" and isinstance(value, str):
        return tuple(part.strip() for part in value.split(","))
    if name in _NAME_LISTS:
        return (value,) if isinstance(value, str) else tuple(value)
    if name == "size":
        return _numbers(name, value, int, "x", "224 or 480x640 (height x width)", (1, 2))
    if name in ("mean", "std"):
        return _numbers(name, value, float, ",", "0.5 or 0.485,0.456,0.406", (1, 3))
    if name == "constant" and not isinstance(value, Mapping):
        return dict(_assignment(text) for text in ([value] if isinstance(value, str) else value))
    return value


def _numbers(
    name: str, value: Any, kind: type, separator: str, example: str, counts: Sequence[int]
) -> tuple[Any, ...]:
    parts = value.lower().split(separator) if isinstance(value, str) else value
    try:
        numbers = tuple(map(kind, parts if hasattr(parts, "__iter__") else [parts]))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in counts:
        raise InputError(f"{flag(name)} is written like {example}, not {value!r}.")
    return numbers


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--constant is written NAME=VALUE, as in sr=16000, not {text!r}.")
    return name, value
