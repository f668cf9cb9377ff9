"""What a release must know to run a job, in words that are read off the descriptors.

| Word                 | Stands for                    |
|----------------------|-------------------------------|
| `Decode`             | a descriptor                  |
| `Decode.to_srgb`     | a field that is packed        |
| `Pad.mode=wrap`      | one of a field's choices      |
| `Resize/3`           | a layer with this many inputs |

Every worker of this wire version knows the words in `first_words.txt`, which are those of 0.1.0.
That list never changes. Jobs and slots name only the words beyond it.
"""

import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any, Literal, get_args, get_origin, get_type_hints

from edgepool.ops import wire
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.layers import Layer
from edgepool.ops.rows.children import CHILDREN
from edgepool.scheduler.planning.fleet import Abilities

_FIRST_WORDS = frozenset(
    (resources.files(__package__) / "first_words.txt").read_text(encoding="utf-8").split()
)
_IMPORT = "import "
_of_graphs: weakref.WeakKeyDictionary[FrozenGraph, frozenset[str]] = weakref.WeakKeyDictionary()


def needed_by(values: Iterable[object], has_children: bool = False) -> Abilities:
    """What it takes to unpack the values and run them, on rows that may have children."""
    return _abilities({*_words_in(tuple(values)), *[CHILDREN] * has_children})


def known_here() -> Abilities:
    """The words of the descriptors that this process has imported, and the modules they name."""
    words = {CHILDREN}
    for kind, (name, fields) in wire.descriptors().items():
        words.update([name, *_imports(kind)])
        for key, choices in _choices(kind).items():
            words.update(f"{name}.{key}={choice}" for choice in choices)
        words.update(f"{name}.{key}" for key in fields)
        if Layer in kind.__mro__:
            words.update(_inputs(kind, count) for count in range(len(_parameters(kind)) + 1))
    return _abilities(words)


def _abilities(words: set[str]) -> Abilities:
    imports = {word for word in words if word.startswith(_IMPORT)}
    modules = frozenset(word.removeprefix(_IMPORT) for word in imports)
    return Abilities(frozenset(words - imports - _FIRST_WORDS), modules)


def _words_in(value: Any) -> Iterable[str]:
    if not isinstance(value, FrozenGraph):
        return _walk(value)
    if value not in _of_graphs:
        _of_graphs[value] = frozenset(_walk(value))
    return _of_graphs[value]


def _walk(value: Any) -> Iterator[str]:
    if isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _words_in(part)
    elif packed := wire.as_packed(value):
        name, fields = packed
        kind: type = type(value)
        yield from (name, *_imports(value))
        for key, field in fields.items():
            yield from (f"{name}.{key}", *_words_in(field))
            if choices := _choices(kind).get(key):
                chosen = field if isinstance(field, tuple) else (field,)
                yield from (f"{name}.{key}={x}" for x in chosen if x in choices)
        if isinstance(value, Node):
            layer: type = type(value.layer)
            yield _inputs(layer, len(value.inputs))


def _imports(descriptor: object) -> list[str]:
    """A step or a splitter names the optional modules that it uses in `needs`."""
    return [_IMPORT + module for module in getattr(descriptor, "needs", ())]


@functools.cache
def _choices(kind: type) -> dict[str, tuple[Any, ...]]:
    """For each field on the wire, the values that a `Literal` or a layer's `tables` list."""
    hints, tables = get_type_hints(kind), getattr(kind, "tables", {})
    fields = wire.descriptors()[kind][1]
    return {key: (*_literals(hints[f]), *tables.get(f, ())) for key, f in fields.items()}


def _literals(hint: Any) -> Iterable[Any]:
    if get_origin(hint) is Literal:
        return get_args(hint)
    return [choice for part in get_args(hint) for choice in _literals(part)]


@functools.cache
def _inputs(layer: type, count: int) -> str:
    takes_any = any(x.kind is x.VAR_POSITIONAL for x in _parameters(layer))
    return f"{layer.__name__}/{'any' if takes_any else count}"


def _parameters(layer: Any) -> list[inspect.Parameter]:
    """Control flow has no `lower`, and takes any number of inputs."""
    lower = getattr(layer, "lower", lambda self, lowering, *inputs: None)
    return list(inspect.signature(lower).parameters.values())[2:]
