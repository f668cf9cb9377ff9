"""Layers that collapse axes."""

from collections.abc import Collection
from typing import Literal

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import Shape, Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, Layout, channel_axis, layer


def collapse(
    lowering: Lowering,
    x: Tensor,
    axes: Collection[int],
    primitive: primitives.AlongAxis,
    dtype: str | None = None,
) -> Tensor:
    """Applies a reducing primitive over `axes`, which stay with size 1."""
    ordered = [axis for axis in x.memory_order if axis in axes]
    return lowering.along(
        x, ordered, lambda x: lowering.emit(primitive, [x], (x.shape[0], 1, x.shape[2]), dtype)
    )


def without(x: Tensor, axes: Collection[int]) -> Tensor:
    """Drops axes of size 1."""
    return x.viewed([side for axis, side in enumerate(x.shape) if axis not in axes])


@layer
class Reduce(Layer):
    """Reduces over `axes`, or over those that a second input lists.

    If none are given it reduces over all axes, or with `empty_is_all` off, over no axis.
    """

    function: Literal["Sum", "Mean", "Max", "Min", "Product", "L1", "L2", "SumSquare"]
    axes: Shape = ()
    keepdims: bool = False
    empty_is_all: bool = True

    def lower(self, lowering: Lowering, x: Tensor, axes: Tensor | None = None) -> Tensor:
        chosen = {x.axis(i) for i in (self.axes if axes is None else lowering.integers(axes))}
        if not chosen and self.empty_is_all:
            chosen = set(range(x.rank))
        if x.dtype.kind == "b":
            if self.function not in ("Max", "Min"):
                raise ShapeError(f"there is no {self.function} of booleans")
            y = collapse(
                lowering, lowering.cast(x, "uint8"), chosen, primitives.Reduce(self.function)
            )
            y = lowering.cast(y, bool)
        elif self.function in ("L1", "L2", "SumSquare"):
            x = lowering.apply("Abs" if self.function == "L1" else "Square", x)
            y = collapse(lowering, x, chosen, primitives.Reduce("Sum"))
        else:
            y = collapse(lowering, x, chosen, primitives.Reduce(self.function))
        if self.function == "L2":
            real = y if y.dtype.kind == "f" else lowering.cast(y, "float64")
            y = lowering.cast(lowering.apply("Sqrt", real), y.dtype)
        return y if self.keepdims else without(y, chosen)


@layer
class GlobalPooling(Layer):
    """Pools over all spatial axes, which stay with size 1."""

    function: Literal["Mean", "Max", "Sum", "L2"] = "Mean"
    layout: Layout = "NCHW"

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        spatial = set(range(1, x.rank)) - {channel_axis(x, self.layout)}
        return Reduce(self.function, tuple(spatial), True, False).lower(lowering, x)


@layer
class ArgMinMax(Layer):
    """The index of the first extreme, or with `last` of the last. A NaN beats every number."""

    function: Literal["Max", "Min"]
    axis: int = -1
    dtype: Literal["int32", "int64"] = "int32"
    keepdims: bool = False
    last: bool = False

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        axis = x.axis(self.axis)
        length = x.shape[axis]
        if not length:
            raise ShapeError(f"axis {axis} is empty, so it has no extreme")
        x = x.sliced(axis, range(length)[::-1]) if self.last else x
        y = collapse(lowering, x, [axis], primitives.ArgReduce(self.function), self.dtype)
        y = lowering.apply("Sub", length - 1, y) if self.last else y
        return y if self.keepdims else without(y, [axis])
