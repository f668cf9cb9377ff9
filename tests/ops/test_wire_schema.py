"""Stored jobs know each descriptor by its wire name and fields, so those can only be added to.

`python -m tests.ops.test_wire_schema` prints the present schema, to pin at a release.
"""

import dataclasses
import importlib
import json
import os
import re
import types
from pathlib import Path
from typing import Literal, Union, get_args, get_origin, get_type_hints

import pytest

import edgepool
from edgepool.ops import wire

PINNED = json.loads(Path(__file__).with_name("wire_schema.json").read_text())


def descriptors():
    """Every class that travels, by its wire name."""
    root = Path(edgepool.__file__).parent
    for folder, _, files in os.walk(root, followlinks=True):
        for path in (Path(folder, file) for file in files if file.endswith(".py")):
            if re.search(r"^@(\w+\.)?(travels|layer)", path.read_text(), re.MULTILINE):
                parts = path.relative_to(root.parent).with_suffix("").parts
                importlib.import_module(".".join(parts))
    return wire._descriptors


def alternatives(hint):
    """A type as the sorted list of what it allows, with each descriptor under its wire name."""
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, types.UnionType):
        return sorted(name for part in parts for name in alternatives(part))
    if origin is Literal:
        return sorted(map(repr, parts))
    if hint is Ellipsis:
        return ["..."]
    name = next((n for n, kind in wire._descriptors.items() if kind is origin), origin.__name__)
    if not parts or name in ("ndarray", "NDArray"):
        return [name.replace("NDArray", "ndarray")]
    return [f"{name}[{', '.join(' | '.join(alternatives(part)) for part in parts)}]"]


def fields(descriptor):
    """Its fields by their wire names."""
    keys = {field: key for key, field in wire._fields.get(descriptor, {}).items()}
    return {keys.get(f.name, f.name): f for f in dataclasses.fields(descriptor)}


def schema(descriptor):
    hints = get_type_hints(descriptor)
    return {key: " | ".join(alternatives(hints[f.name])) for key, f in fields(descriptor).items()}


def breaks(pinned, descriptor):
    """The fields that stand in the way of opening what was stored. New choices of text do not."""
    now = schema(descriptor)
    changed = {
        name
        for name, before in pinned.items()
        if name not in now
        or any(
            kind not in now[name].split(" | ") or not kind.startswith("'")
            for kind in set(before.split(" | ")) ^ set(now[name].split(" | "))
        )
    }
    required = {
        key
        for key, field in fields(descriptor).items()
        if field.default is field.default_factory is dataclasses.MISSING
    }
    return changed | (required - pinned.keys())


def test_every_released_descriptor_keeps_its_name_and_fields():
    now = descriptors()
    assert wire.VERSION == 1
    assert not PINNED.keys() - now.keys()
    assert not {(name, field) for name in PINNED for field in breaks(PINNED[name], now[name])}


@pytest.mark.parametrize(
    ("declared", "broken"),
    [
        ([("mode", Literal["a", "b"]), ("size", int), ("new", int, 0)], set()),
        ([("mode", Literal["a", "b", "c"]), ("size", int)], set()),
        ([("mode", Literal["a"]), ("size", int)], {"mode"}),
        ([("mode", Literal["a", "b"]), ("size", float)], {"size"}),
        ([("mode", Literal["a", "b"]), ("size", int | None)], {"size"}),
        ([("mode", Literal["a", "b"]), ("length", int, 0)], {"size"}),
        ([("mode", Literal["a", "b"]), ("size", int), ("new", int)], {"new"}),
    ],
)
def test_only_additions_pass(declared, broken):
    pinned = {"mode": "'a' | 'b'", "size": "int"}
    assert breaks(pinned, dataclasses.make_dataclass("Changed", declared)) == broken


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps(schema(kind))}' for name, kind in descriptors().items())
    print("{\n" + ",\n".join(sorted(lines)) + "\n}")
