"""Puts a launch's program together, and packs its arguments to match."""

import functools
import struct
from collections.abc import Mapping
from importlib import resources

import numpy as np

from edgepool.ops.opencl.codegen.expressions import stored_type
from edgepool.ops.opencl.codegen.launch import Argument, DevicePointer, Divisor, Launch

FOLDER = resources.files("edgepool.ops.opencl.kernels")


def pointers(launch: Launch) -> dict[str, DevicePointer]:
    """The kernel's buffer parameters, in order. One struct of all else follows them."""
    return {name: x for name, x in launch.arguments.items() if isinstance(x, DevicePointer)}


def source(launch: Launch) -> str:
    defines = {"WIDTH": 1, **launch.defines}
    parts = [f"#define {name} {value}" for name, value in defines.items()]
    parts += [_read("prelude.cl"), _operands(launch), launch.generated]
    return "\n".join([*parts, *map(_read, launch.files)])


def packed_numbers(launch: Launch, starts: Mapping[str, int]) -> bytes:
    """The struct `Given`. `starts` has each pointer's distance into its buffer, in bytes."""
    packed = b"".join(_bytes(starts.get(name), x) for name, x in _in_struct_order(launch))
    return packed + bytes(-len(packed) % 8)


@functools.cache
def _read(name: str) -> str:
    return FOLDER.joinpath(name).read_text()


def _operands(launch: Launch) -> str:
    """Declares `Operands`, a kernel's `PARAMETERS`, and `OPERANDS`, which converts them."""
    given, members, parameters, values = [], [], [], []
    for name, argument in _in_struct_order(launch):
        kind = _c_type(argument, "HALF" in launch.defines)
        members.append(f"{kind} {name};")
        if isinstance(argument, DevicePointer):
            given.append(f"ulong {name};")
            values.append(f"({kind})({name}_memory + given.{name})")
        else:
            given.append(f"{kind} {name};")
            values.append(f"given.{name}")
    # Mesa copies a struct that has gaps through memory for every call that takes it.
    size = sum(len(_bytes(0, argument)) for argument in launch.arguments.values())
    members += [f"char gap{index};" for index in range(-size % 8)]
    values += ["0"] * (-size % 8)
    for name, pointer in pointers(launch).items():
        parameters.append(f"global {_access(pointer)}char *restrict {name}_memory")
    return "\n".join(
        [
            f"typedef struct {{ {' '.join(given)} }} Given;",
            f"typedef struct {{ {' '.join(members)} }} Operands;",
            f"#define PARAMETERS {', '.join(parameters)}, const Given given",
            f"#define OPERANDS {{ {', '.join(values)} }}",
        ]
    )


def _in_struct_order(launch: Launch) -> list[tuple[str, Argument]]:
    """The most aligned first, so that no compiler puts padding between members."""
    return sorted(launch.arguments.items(), key=lambda item: -_alignment(item[1]))


def _alignment(argument: Argument) -> int:
    if isinstance(argument, np.generic):
        return argument.itemsize
    return 8 if isinstance(argument, DevicePointer) else 4


def _access(pointer: DevicePointer) -> str:
    return "" if pointer.is_written else "const "


def _c_type(argument: Argument, has_half: bool) -> str:
    match argument:
        case DevicePointer() if has_half and argument.dtype == np.float16:
            return f"global {_access(argument)}half *"
        case DevicePointer():
            return f"global {_access(argument)}{stored_type(argument.dtype)} *"
        case Divisor():
            return "Divisor"
        case np.generic():
            return stored_type(argument.dtype)
    return "int" if isinstance(argument, int) else "float"


def _bytes(start: int | None, argument: Argument) -> bytes:
    match argument:
        case DevicePointer():
            return struct.pack("=Q", start)
        case Divisor():
            return struct.pack("=3I", *argument.words)
        case np.generic():
            return argument.tobytes()
        case int():
            # Only a stride along a side of 1 can be too large, and it is multiplied by 0.
            return struct.pack("=I", argument % 2**32)
    with np.errstate(over="ignore"):
        return np.float32(argument).tobytes()
