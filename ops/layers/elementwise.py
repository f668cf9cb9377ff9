"""Layers that work element by element."""

from typing import ClassVar

import numpy as np

from edgepool.ops.compiler.formulas import ACTIVATIONS, FORMULAS
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Tensor, broadcast_shapes
from edgepool.ops.errors import ModelError, ShapeError
from edgepool.ops.layers.base import Layer, Layout, channel_axis, layer
from edgepool.ops.wire import is_numeric

_UNARY, _BINARY = (
    [name for name, formula in FORMULAS.items() if formula.arity == arity and name != "Cast"]
    for arity in (1, 2)
)
_MAX_MULTIPLIED_POWER = 4


@layer
class Activation(Layer):
    function: str
    a: float = 0.0
    b: float = 0.0
    tables: ClassVar = {"function": ACTIVATIONS}

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        return lowering.apply(self.function, x, a=self.a, b=self.b)


def activate(lowering: Lowering, x: Tensor, activation: Activation | None) -> Tensor:
    return x if activation is None else activation.lower(lowering, x)


@layer
class ElementwiseUnary(Layer):
    operation: str
    tables: ClassVar = {"operation": _UNARY}

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        return lowering.apply(self.operation, x)


@layer
class ElementwiseBinary(Layer):
    """With NumPy's broadcasting. `Power` takes any two types and gives that of its base."""

    operation: str
    activation: Activation | None = None
    tables: ClassVar = {"operation": _BINARY}

    def lower(self, lowering: Lowering, x: Tensor, y: Tensor) -> Tensor:
        if self.operation == "Power":
            result = _power(lowering, x, y)
        elif self.operation in ("ShiftLeft", "ShiftRight"):
            result = _shift(lowering, self.operation, x, y)
        else:
            result = lowering.apply(self.operation, x, y)
        return activate(lowering, result, self.activation)


def _shift(lowering: Lowering, operation: str, x: Tensor, y: Tensor) -> Tensor:
    """A signed number keeps its sign to the right. A count beyond the width shifts all out."""
    apply, unsigned = lowering.apply, f"u{x.dtype.itemsize}"
    if x.dtype.kind not in "iu":
        raise ShapeError(f"it shifts integers, not {describe(x)}")
    signs = Tensor.of(0, x.dtype)
    if x.dtype.kind == "i" and operation == "ShiftRight":
        signs = apply("Neg", lowering.cast(apply("Less", x, 0), x.dtype))
    bits, count = lowering.cast(apply("Xor", x, signs), unsigned), lowering.cast(y, unsigned)
    moved = apply(
        "Where", apply("Less", count, 8 * x.dtype.itemsize), apply(operation, bits, count), 0
    )
    return apply("Xor", lowering.cast(moved, x.dtype), signs)


def _power(lowering: Lowering, base: Tensor, exponent: Tensor) -> Tensor:
    whole = exponent.scalar or 0
    if whole in range(1, _MAX_MULTIPLIED_POWER + 1) and exponent.size == 1:
        base = base.broadcast(broadcast_shapes(base.shape, exponent.shape))
        result = base
        for _ in range(int(whole) - 1):
            result = lowering.apply("Mul", result, base)
        return result
    real = base.dtype if base.dtype.kind == "f" else np.dtype(np.float64)
    result = lowering.apply("Power", lowering.cast(base, real), lowering.cast(exponent, real))
    return lowering.cast(result, base.dtype)


@layer
class Clip(Layer):
    """Clamps between bounds that are tensors. Either may be left out."""

    def lower(
        self, lowering: Lowering, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
    ) -> Tensor:
        x = x if low is None else lowering.apply("Maximum", x, low)
        return x if high is None else lowering.apply("Minimum", x, high)


@layer
class Where(Layer):
    def lower(self, lowering: Lowering, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return lowering.apply("Where", condition, x, y)


@layer
class Cast(Layer):
    """Converts to `dtype`, or if that is None, to the type of a second input."""

    dtype: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None and not (
            self.dtype in np.sctypeDict and is_numeric(np.dtype(self.dtype))
        ):
            raise ModelError(f"Cast has no type {self.dtype!r}. Give a NumPy name, as 'float32'.")

    def lower(self, lowering: Lowering, x: Tensor, like: Tensor | None = None) -> Tensor:
        return lowering.cast(x, self.dtype or (like or x).dtype)


@layer
class ChannelAffine(Layer):
    """`x * scale + shift` with one of each per channel: batch normalisation at inference."""

    layout: Layout = "NCHW"

    def lower(self, lowering: Lowering, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        axis = channel_axis(x, self.layout)
        for operation, operand in (("Mul", scale), ("Add", shift)):
            if operand.shape != (x.shape[axis],):
                raise ShapeError(f"{describe(operand)} is not one value a channel of {describe(x)}")
            per_channel = operand.viewed(operand.shape + (1,) * (x.rank - axis - 1))
            x = lowering.apply(operation, x, lowering.cast(per_channel, x.dtype))
        return x
