"""Recurrent layers, unrolled over time. One GEMM multiplies the inputs of all the time steps."""

from collections.abc import Sequence
from typing import ClassVar

from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.immutable import immutable
from edgepool.ops.layers.base import Layer, layer, require_floats
from edgepool.ops.layers.elementwise import Activation
from edgepool.ops.layers.indexing import entry
from edgepool.ops.layers.movement import Stack
from edgepool.ops.layers.products import MatMul

MAX_TIME_STEPS = 2**14
SIGMOID, TANH = Activation("Sigmoid"), Activation("TanH", 1, 1)


@immutable
class Matrix:
    """Weights with one row for each output."""

    values: Tensor

    def times(self, lowering: Lowering, x: Tensor, addend: Tensor | None) -> Tensor:
        if self.values.rank != 2:
            raise ShapeError(f"the weights must be a matrix, not {describe(self.values)}")
        y = self.product(lowering, x)
        return y if addend is None else lowering.apply("Add", y, addend.broadcast(y.shape))

    def product(self, lowering: Lowering, x: Tensor) -> Tensor:
        return MatMul(transpose_b=True).lower(lowering, x, self.values)


@immutable
class Weights:
    """The weights that every time step uses: the recurrent matrix, and a layer's own extras."""

    recurrent: Matrix
    extras: tuple[Tensor | None, ...] = ()


def parts(x: Tensor, count: int) -> list[Tensor]:
    """Equal parts of the last axis."""
    each = x.shape[-1] // count
    return [x.sliced(x.rank - 1, range(i * each, (i + 1) * each)) for i in range(count)]


def check_time_steps(x: Tensor) -> None:
    if x.rank != 3 or not 0 < x.shape[0] <= MAX_TIME_STEPS:
        raise ShapeError(
            f"it takes [1 to {MAX_TIME_STEPS:,} steps, batch, features], not {describe(x)}"
        )


@layer
class Rnn(Layer):
    """One direction over [time, batch, features]. Gives all outputs, then the last state.

    A sequence ends at its entry in `lengths`, after which its outputs are zero. `clip` bounds what
    goes into the activations, unless it is 0.
    """

    gates: ClassVar[int] = 1
    activations: tuple[Activation, ...] = (TANH,)
    clip: float = 0.0
    reverse: bool = False

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Tensor,
        recurrent: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        return self.unrolled(
            lowering, x, Matrix(weights), bias, lengths, [hidden], Weights(Matrix(recurrent))
        )

    def unrolled(
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Matrix,
        bias: Tensor | None,
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
        others: Weights,
    ) -> tuple[Tensor, ...]:
        require_floats(x)
        recurrent = others.recurrent.values
        check_time_steps(x)
        inputs = weights.times(lowering, x, bias)
        time, batch, width = inputs.shape
        if recurrent.rank != 2 or recurrent.shape[0] != width or width % self.gates:
            raise ShapeError(f"{describe(recurrent)} does not suit {describe(weights.values)}")
        sides = recurrent.shape[1], width // self.gates
        zero = Tensor.of(0, x.dtype)
        state = [(s or zero).broadcast((batch, n)) for s, n in zip(initial, sides, strict=False)]
        outputs = {}
        for t in range(time)[:: -1 if self.reverse else 1]:
            after = self.time_step(lowering, entry(inputs, 0, t), state, others)
            outputs[t] = after[0]
            if lengths is not None and (lengths.scalar or 0) <= t:
                live = lowering.apply("Greater", lowering.reshape(lengths, (batch, 1)), t)
                outputs[t] = lowering.apply("Where", live, after[0], 0)
                after = [lowering.apply("Where", live, *s) for s in zip(after, state, strict=True)]
            state = after
        return Stack().lower(lowering, *[outputs[t] for t in range(time)]), *state

    def time_step(
        self, lowering: Lowering, x: Tensor, state: list[Tensor], weights: Weights
    ) -> list[Tensor]:
        return [self.activated(lowering, 0, weights.recurrent.times(lowering, state[0], x))]

    def activated(self, lowering: Lowering, which: int, x: Tensor) -> Tensor:
        return self.activations[which].lower(lowering, clipped(lowering, x, self.clip))


def clipped(lowering: Lowering, x: Tensor, bound: float) -> Tensor:
    return lowering.apply("BoundedReLu", x, a=bound, b=-bound) if bound > 0 else x


@layer
class Gru(Rnn):
    """The gates are update, reset and candidate. The recurrent product has a bias of its own."""

    gates = 3
    activations: tuple[Activation, ...] = (SIGMOID, TANH)
    linear_before_reset: bool = False

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Tensor,
        recurrent: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
        recurrent_bias: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        others = Weights(Matrix(recurrent), (recurrent_bias,))
        return self.unrolled(lowering, x, Matrix(weights), bias, lengths, [hidden], others)

    def time_step(
        self, lowering: Lowering, x: Tensor, state: list[Tensor], weights: Weights
    ) -> list[Tensor]:
        apply, (hidden,), (bias,) = lowering.apply, state, weights.extras
        fresh, carried = parts(x, 3), parts(weights.recurrent.times(lowering, hidden, bias), 3)
        update, reset = (
            self.activated(lowering, 0, apply("Add", fresh[i], carried[i])) for i in (0, 1)
        )
        if self.linear_before_reset:
            recalled = apply("Mul", reset, carried[2])
        else:
            matrix = parts(weights.recurrent.values.permuted((1, 0)), 3)[2].permuted((1, 0))
            recalled = Matrix(matrix).times(
                lowering, apply("Mul", reset, hidden), bias and parts(bias, 3)[2]
            )
        candidate = self.activated(lowering, 1, apply("Add", fresh[2], recalled))
        renewed = apply("Mul", apply("Sub", 1, update), candidate)
        return [apply("Add", renewed, apply("Mul", update, hidden))]
