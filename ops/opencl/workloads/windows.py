"""Windows that slide over each channel alone: pooling, and the loop of depthwise convolution."""

import math
from dataclasses import replace

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import FLOAT16, Shape, limits
from edgepool.ops.immutable import immutable
from edgepool.ops.multiples import ceil_div
from edgepool.ops.opencl.codegen import expressions
from edgepool.ops.opencl.codegen.launch import (
    LARGE,
    Arguments,
    Defines,
    Divisor,
    Hardware,
    Launch,
    Variant,
    input_of,
    output_of,
)

_MOST_UNROLLED_TAPS = 25
_STRIPS = {True: (2, 4, 7, 1), False: (7, 14, 4, 2)}
"""Strip lengths to try, by whether items load vectors. Scalar loads need longer strips."""


@immutable
class WindowGeometry:
    """A window, and the height and width of its input and of its output."""

    window: p.Window
    sides: Shape
    output_sides: Shape

    @classmethod
    def of(cls, window: p.Window, op: p.Op) -> "WindowGeometry":
        return cls(window, op.inputs[0].shape[1:3], op.output.shape[1:3])

    @property
    def arguments(self) -> Arguments:
        window = self.window
        arguments: Arguments = {}
        for axis, (letter, side) in enumerate([("y", "height"), ("x", "width")]):
            arguments |= {
                side: self.sides[axis],
                f"output_{side}": Divisor(self.output_sides[axis]),
                f"padded_{side}": window.before[axis] + self.sides[axis] + window.after[axis],
                f"stride_{letter}": window.strides[axis],
                f"dilation_{letter}": window.dilations[axis],
                f"before_{letter}": window.before[axis],
            }
        return arguments


def pooling(primitive: p.Pooling, op: p.Op, hardware: Hardware) -> list[Variant]:
    dtype, is_max = op.output.dtype, primitive.function == "Max"
    held = expressions.widened(dtype)
    arguments: Arguments = {
        "y": output_of(op),
        "neutral": held.type(limits(dtype)[0] if is_max else 0),
        "k": float(primitive.k),
        "alpha": float(primitive.alpha),
        "beta": float(primitive.beta),
    }
    defines: Defines = {
        f"POOL_{primitive.function}": 1,
        "INPUT": expressions.stored_type(dtype),
        "NUMBER": expressions.held_type(held),
        "COUNTS_PADDING": int(primitive.counts_padding),
    }
    if dtype == FLOAT16:
        defines |= {"HALF": 1, "INPUT": "half"}
    combine = expressions.function("combine", "Maximum" if is_max else "Add", [held] * 2, held)
    found = []
    for variant in sliding(primitive.window, op, "pooling.cl", hardware, arguments):
        (launch,) = variant.launches
        launch = replace(launch, defines={**launch.defines, **defines}, generated=combine)
        found.append(Variant(variant.name, (launch,)))
    return found


def sliding(
    window: p.Window, op: p.Op, file: str, hardware: Hardware, own: Arguments
) -> list[Variant]:
    """`windows.cl` with the functions of `file`, which take the arguments in `own`."""
    images, height, width, channels = op.output.shape
    is_large = op.multiplications >= LARGE
    lanes = hardware.width(channels) if is_large else 1
    arguments: Arguments = {
        **own,
        **WindowGeometry.of(window, op).arguments,
        "x": input_of(op, 0),
        "channels": channels,
        "vectors": Divisor(channels // lanes),
        "kernel_height": window.kernel[0],
        "kernel_width": window.kernel[1],
    }
    is_unrolled = is_large and math.prod(window.kernel) <= _MOST_UNROLLED_TAPS
    defines = _window_defines(window, is_unrolled) | {"WIDTH": lanes, "WHOLE_VECTORS": 1}
    defines["IS_UNROLLED"] = int(is_unrolled)
    defines["CHANNELS"] = 1 if is_unrolled and channels == 1 else "o.channels"

    def variant(strip: int, group: int) -> Variant:
        strips = ceil_div(height, strip)
        items = images * strips * width * channels // lanes
        sizes: Arguments = {**arguments, "strips": Divisor(strips), "items": items}
        launch = Launch((file, "windows.cl"), sizes, items, group, {**defines, "STRIP": strip})
        return Variant(f"strips of {strip} in groups of {group}", (launch,))

    shares_rows = is_unrolled and window.dilations[0] == 1 and window.strides[0] <= window.kernel[0]
    is_plenty = op.output.size // lanes >= 4 * hardware.full_items and height >= 4
    strips = (_STRIPS[lanes > 1] if is_plenty else (1, 2, 4)) if shares_rows else (1,)
    groups = dict.fromkeys([min(hardware.group, 128), hardware.group])
    return [variant(strip, group) for group in groups for strip in strips]


def _window_defines(window: p.Window, is_unrolled: bool) -> Defines:
    if is_unrolled:
        return {
            "EACH_TAP": "FOR_EACH",
            "KERNEL_HEIGHT": window.kernel[0],
            "KERNEL_WIDTH": window.kernel[1],
            "STRIDE_Y": window.strides[0],
            "DILATION_Y": window.dilations[0],
            "DILATION_X": window.dilations[1],
        }
    return {
        "EACH_TAP(i, count)": "for (int i = 0; i < (count); i++)",
        "KERNEL_HEIGHT": "o.kernel_height",
        "KERNEL_WIDTH": "o.kernel_width",
        "STRIDE_Y": "o.stride_y",
        "DILATION_Y": "o.dilation_y",
        "DILATION_X": "o.dilation_x",
    }
