"""Checks unpacked fields against a descriptor's annotations.

Parameters end up in kernels' source and in their arguments, so text must never stand where a
number is declared.
"""

import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_hints = functools.cache(get_type_hints)


def check_fields(descriptor: type, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if not _conforms(value, _hints(descriptor)[name]):
            raise TypeError(f"the {name} of {descriptor.__name__} cannot be {value!r:.60}")


def _conforms(value: Any, hint: Any) -> bool:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return True
    if origin in (Union, types.UnionType):
        return any(_conforms(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin in (bool, int, float):
        return isinstance(value, int | float)
    if origin is Mapping:
        return isinstance(value, dict) and all(_conforms(x, tuple[parts]) for x in value.items())  # type: ignore[valid-type]
    if origin in (tuple, Sequence):
        return isinstance(value, tuple) and _each_conforms(value, origin, parts)
    if getattr(origin, "_is_protocol", False):
        return all(hasattr(value, name) for name in vars(origin) if not name.startswith("_"))
    return isinstance(value, origin)


def _each_conforms(values: tuple[Any, ...], origin: Any, parts: tuple[Any, ...]) -> bool:
    if origin is Sequence or parts[-1] is Ellipsis:
        if parts[0] in (int, float, str):  # One value of each type stands for all, of thousands.
            values = tuple(dict(zip(map(type, values), values, strict=True)).values())
        return parts[0] is Any or all(_conforms(value, parts[0]) for value in values)
    return len(values) == len(parts) and all(map(_conforms, values, parts))
