"""Recurrent layers, unrolled over time. The input's share of every step is one product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer, require_floats
from edgepool.ops.layers.elementwise import Activation
from edgepool.ops.layers.indexing import entry
from edgepool.ops.layers.normalisation import LayerNormalization
from edgepool.ops.layers.products import multiply
from edgepool.ops.lowering import Lowering, describe
from edgepool.ops.tensor import Tensor

MAX_STEPS = 2**14
SIGMOID, TANH = Activation("Sigmoid"), Activation("TanH", 1, 1)


@dataclass(frozen=True)
class Weights:
    """What a step needs beyond its input. Matrices have one row for each output."""

    recurrent: Tensor
    extras: tuple[Tensor | None, ...]


def parts(x: Tensor, count: int) -> list[Tensor]:
    """Equal parts of the last axis."""
    each = x.shape[-1] // count
    return [x.sliced(x.rank - 1, range(i * each, (i + 1) * each)) for i in range(count)]


def check_steps(x: Tensor) -> None:
    if x.rank != 3 or not 0 < x.shape[0] <= MAX_STEPS:
        raise ShapeError(f"it takes [1 to {MAX_STEPS:,} steps, batch, features], not {describe(x)}")


def stacked(lowering: Lowering, steps: Sequence[Tensor]) -> Tensor:
    return lowering.concatenate([x.viewed((1, *x.shape)) for x in steps], 0)


def _affine(lowering: Lowering, x: Tensor, weights: Tensor, addend: Tensor | None) -> Tensor:
    if weights.rank != 2:
        raise ShapeError(f"the weights must be a matrix, not {describe(weights)}")
    y = multiply(lowering, x, weights.permuted((1, 0)))
    return y if addend is None else lowering.apply("Add", y, addend.broadcast(y.shape))


@layer
class Rnn(Layer):
    """One direction over [time, batch, features]. Gives every step's output, then the last state.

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
        return self.unrolled(lowering, x, weights, bias, lengths, [hidden], Weights(recurrent, ()))

    def unrolled(
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
        others: Weights,
    ) -> tuple[Tensor, ...]:
        require_floats(x, weights, others.recurrent)
        check_steps(x)
        inputs = _affine(lowering, x, weights, bias)
        time, batch, width = inputs.shape
        if others.recurrent.rank != 2 or others.recurrent.shape[0] != width or width % self.gates:
            raise ShapeError(f"{describe(others.recurrent)} does not suit {describe(weights)}")
        sides = others.recurrent.shape[1], width // self.gates
        zero = Tensor.of(0, x.dtype)
        state = [(s or zero).broadcast((batch, n)) for s, n in zip(initial, sides, strict=False)]
        outputs = {}
        for t in range(time)[:: -1 if self.reverse else 1]:
            after = self.step(lowering, entry(inputs, 0, t), state, others)
            outputs[t] = after[0]
            if lengths is not None and (lengths.scalar or 0) <= t:
                live = lowering.apply("Greater", lowering.reshape(lengths, (batch, 1)), t)
                outputs[t] = lowering.apply("Where", live, after[0], 0)
                after = [lowering.apply("Where", live, *s) for s in zip(after, state, strict=True)]
            state = after
        return stacked(lowering, [outputs[t] for t in range(time)]), *state

    def step(
        self, lowering: Lowering, x: Tensor, state: list[Tensor], weights: Weights
    ) -> list[Tensor]:
        return [self.activated(lowering, 0, _affine(lowering, state[0], weights.recurrent, x))]

    def activated(self, lowering: Lowering, which: int, x: Tensor) -> Tensor:
        return self.activations[which].lower(lowering, _clipped(lowering, x, self.clip))


def _clipped(lowering: Lowering, x: Tensor, bound: float) -> Tensor:
    return lowering.apply("BoundedReLu", x, a=bound, b=-bound) if bound > 0 else x


@layer
class Gru(Rnn):
    """The gates are update, reset and candidate. The recurrent product has a bias of its own."""

    gates = 3
    activations: tuple[Activation, ...] = (SIGMOID, TANH)
    linear_before_reset: bool = False

    def lower(  # type: ignore[override]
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
        others = Weights(recurrent, (recurrent_bias,))
        return self.unrolled(lowering, x, weights, bias, lengths, [hidden], others)

    def step(
        self, lowering: Lowering, x: Tensor, state: list[Tensor], weights: Weights
    ) -> list[Tensor]:
        apply, (hidden,), (bias,) = lowering.apply, state, weights.extras
        fresh, carried = parts(x, 3), parts(_affine(lowering, hidden, weights.recurrent, bias), 3)
        update, reset = (
            self.activated(lowering, 0, apply("Add", fresh[i], carried[i])) for i in (0, 1)
        )
        if self.linear_before_reset:
            recalled = apply("Mul", reset, carried[2])
        else:
            matrix = parts(weights.recurrent.permuted((1, 0)), 3)[2].permuted((1, 0))
            recalled = _affine(
                lowering, apply("Mul", reset, hidden), matrix, bias and parts(bias, 3)[2]
            )
        candidate = self.activated(lowering, 1, apply("Add", fresh[2], recalled))
        renewed = apply("Mul", apply("Sub", 1, update), candidate)
        return [apply("Add", renewed, apply("Mul", update, hidden))]


@layer
class Lstm(Rnn):
    """The gates are input, output, forget and cell. The state is the output and the cell.

    `coupled` names a gate that is one less the other of input and forget. With `norm`, each gate
    is standardised and scaled by it before the bias is added.
    """

    gates = 4
    activations: tuple[Activation, ...] = (SIGMOID, TANH, TANH)
    coupled: str | None = None
    cell_clip: float = 0.0
    projection_clip: float = 0.0

    def lower(  # type: ignore[override]
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Tensor,
        recurrent: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
        cell: Tensor | None = None,
        peepholes: Tensor | None = None,
        projection: Tensor | None = None,
        projection_bias: Tensor | None = None,
        norm: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        width = recurrent.shape[recurrent.axis(0)]
        for vector, size in ((peepholes, width // 4 * 3), (norm, width), (bias, width)):
            if vector is not None and vector.shape != (size,):
                raise ShapeError(f"{describe(vector)} does not suit {describe(recurrent)}")
        others = Weights(recurrent, (peepholes, projection, projection_bias, norm, norm and bias))
        early = None if norm else bias
        return self.unrolled(lowering, x, weights, early, lengths, [hidden, cell], others)

    def step(
        self, lowering: Lowering, x: Tensor, state: list[Tensor], weights: Weights
    ) -> list[Tensor]:
        apply, (hidden, cell) = lowering.apply, state
        peepholes, projection, projection_bias, norm, bias = weights.extras
        sums = parts(_affine(lowering, hidden, weights.recurrent, x), 4)

        def gate(index: int, cell: Tensor) -> Tensor:
            y = sums[index]
            if peepholes is not None and index < 3:
                y = apply("Add", y, apply("Mul", cell, parts(peepholes, 3)[index]))
            if norm is not None:
                affine = parts(norm, 4)[index], bias and parts(bias, 4)[index]
                y = LayerNormalization(eps=1e-8).lower(lowering, y, *affine)
            return self.activated(lowering, index // 3, y)

        admit, keep = gate(0, cell), gate(2, cell)
        if self.coupled == "input":
            admit = apply("Sub", 1, keep)
        elif self.coupled == "forget":
            keep = apply("Sub", 1, admit)
        cell = apply("Add", apply("Mul", keep, cell), apply("Mul", admit, gate(3, cell)))
        cell = _clipped(lowering, cell, self.cell_clip)
        hidden = apply("Mul", gate(1, cell), self.activations[2].lower(lowering, cell))
        if projection is not None:
            hidden = _affine(lowering, hidden, projection, projection_bias)
            hidden = _clipped(lowering, hidden, self.projection_clip)
        return [hidden, cell]
