"""How an option is declared, and those that say where a job runs. It needs no NumPy."""

import os
from collections.abc import Callable, Iterable
from dataclasses import field, fields
from numbers import Integral
from typing import Any, Literal, Self, get_args

from edgepool.ops.errors import InputError
from edgepool.ops.immutable import immutable

LABEL_RULE = "1 to 100 printable characters"
Split = Literal["auto", "workload"]
Parser = Callable[[Any], Any]
"""Takes a value as people write it. Its `ValueError` follows the option's name."""


@immutable
class Option:
    """All that the command line, the Python API and resuming know of one option.

    `typed` is its type on the command line. `inputs` names the kinds of input that it applies to,
    if not all. Saved rows are reused only if the options `in_digest` are as they were. One is left
    out only if it changes no result, or if its effect shows in another digest, as that of the rows.
    """

    parse: Parser
    metavar: str | None
    help: str
    typed: Any = str
    inputs: tuple[str, ...] = ()
    in_digest: bool = True


def option(default: Any, *declared: Any, **details: Any) -> Any:
    """A dataclass field with the arguments of `Option`."""
    metadata = {"option": Option(*declared, **details)}
    return field(default_factory=lambda: default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def one_of(choices: Any) -> Parser:
    def parse(value: Any) -> Any:
        if value not in get_args(choices):
            raise ValueError(f"is one of {get_args(choices)}")
        return value

    return parse


def whole_number(value: Any) -> int:
    if not isinstance(value, Integral):
        raise ValueError("must be a whole number")
    return int(value)


def count(value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError("must be a whole number from 1")
    return int(value)


def switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("must be True or False")
    return bool(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a string")
    return value


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("must be a path")
    return os.fspath(value)


def names(value: Any) -> tuple[str, ...]:
    given = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in given):
        raise ValueError("must be a name, or a list of names")
    return given


def is_label(text: str) -> bool:
    """Whether a worker may have this name or tag."""
    return bool(text.strip()) and text.isprintable() and len(text) <= 100


def _tags(value: Any) -> tuple[str, ...]:
    if not all(map(is_label, names(value))):
        raise ValueError(f"takes tags of {LABEL_RULE}")
    return names(value)


def _backends(value: Any) -> tuple[str, ...]:
    return tuple(part.strip() for name in names(value) for part in name.split(","))


def _unchanging(default: Any, *declared: Any) -> Any:
    return option(default, *declared, in_digest=False)


@immutable(kw_only=True)
class RunOptions:
    """Where and how a job runs. None of these changes a result."""

    backends: tuple[str, ...] | None = _unchanging(
        None, _backends, "LIST", "Allow only these of neon, opencl and reference."
    )
    split: Split = _unchanging(
        "auto", one_of(Split), "auto|workload", "Cut the model where it pays, or at every workload."
    )
    require: tuple[str, ...] = _unchanging(
        (), _tags, "TAG", "Use only workers with this tag. May repeat.", list[str]
    )
    priority: int = _unchanging(0, whole_number, "N", "Jobs with a higher number go first.", int)
    wait: bool = _unchanging(
        False, switch, None, "Queue the job even if no live worker can run it.", bool
    )
    batch_size: int | None = _unchanging(
        None, count, "N", "Rows in a task. By default, chosen from time and memory.", int
    )
    threads: int | None = _unchanging(None, count, "N", "Threads for the CPU's kernels.", int)
    trace: str | None = _unchanging(
        None, path, "FILE", "Write a timeline of the tasks, for Perfetto or chrome://tracing."
    )

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {own.name: own.metadata["option"] for own in fields(cls)}

    @classmethod
    def of(cls, **given: Any) -> Self:
        """From keywords as people write them. None stands for an option that was not given."""
        declared, parsed = cls.declared(), {}
        for name, value in given.items():
            if name not in declared:
                raise InputError(f"There is no job option {name!r}. Choose from {list(declared)}.")
            try:
                if value is not None:
                    parsed[name] = declared[name].parse(value)
            except ValueError as error:
                raise InputError(f"{flag(name)} {error}, not {value!r:.80}.") from None
        return cls(**parsed)

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        usual = vars(type(self)())
        return {
            name: value
            for name, value in vars(self).items()
            if (value is not None if usual[name] is None else value != usual[name])
        }
