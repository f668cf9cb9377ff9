"""TFLite's integer LSTM: 8-bit inputs, weights and outputs, and 16-bit gates and cell."""

import functools

import numpy as np

from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import FLOAT32, Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer
from edgepool.ops.layers.indexing import entry, take
from edgepool.ops.layers.movement import Stack
from edgepool.ops.layers.products import MatMul
from edgepool.ops.layers.quantised.integer import IntegerSummation
from edgepool.ops.layers.quantised.quantisation import Quantisation
from edgepool.ops.layers.recurrent import check_time_steps, parts

_LEVELS, _GATE_SCALE = 2**16, 2**-12


@functools.cache
def _curves(scale: float) -> Tensor:
    """A table of tanh, and then of the sigmoid, at every 16-bit multiple of `scale`."""
    x = (np.arange(_LEVELS) - _LEVELS // 2) * scale
    curves = np.concatenate([np.tanh(x), (1 + np.tanh(x / 2)) / 2])
    return Tensor.of(np.minimum(np.rint(curves * 2**15), 2**15 - 1) / 2**15, FLOAT32)


def _saturated(lowering: Lowering, x: Tensor, bound: float = _LEVELS // 2) -> Tensor:
    return lowering.apply("BoundedReLu", x, a=min(bound, _LEVELS // 2 - 1), b=-bound)


@layer
class QuantisedLstm(Layer):
    """Over [time, batch, features] from a state of zero, with the gates in `Lstm`'s order.

    Each matrix has a scale for each gate. With `coupled`, the input gate is one less the forget.
    """

    input: Quantisation
    output: Quantisation
    weight_scales: tuple[float, ...]
    recurrent_scales: tuple[float, ...]
    cell_scale: float
    cell_clip: float = 0.0
    coupled: bool = False

    def lower(
        self, lowering: Lowering, x: Tensor, weights: Tensor, recurrent: Tensor, bias: Tensor
    ) -> Tensor:
        check_time_steps(x)
        apply, width = lowering.apply, bias.size // 4
        if not width or recurrent.shape != (4 * width, width) or weights.shape[:1] != bias.shape:
            raise ShapeError(f"{describe(weights)} and {describe(recurrent)} are not four gates")
        sums = apply("Add", self._sums(lowering, x, weights, self.input), bias)
        inputs = _saturated(
            lowering, self._gate_levels(lowering, sums, self.input, self.weight_scales)
        )
        entries = Tensor.of(np.repeat([1, 1, 1, 0], width) * _LEVELS + _LEVELS // 2, FLOAT32)
        hidden = Tensor.of(np.full((x.shape[1], width), self.output.zero_point), self.output.dtype)
        cell, outputs = Tensor.of(0, FLOAT32), []
        for t in range(x.shape[0]):
            sums = self._sums(lowering, hidden, recurrent, self.output)
            levels = self._gate_levels(lowering, sums, self.output, self.recurrent_scales)
            levels = _saturated(lowering, apply("Add", levels, entry(inputs, 0, t)))
            places = lowering.cast(apply("Add", levels, entries), np.int32)
            hidden, cell = self._time_step(
                lowering, take(lowering, _curves(_GATE_SCALE), places, 0), cell
            )
            outputs.append(hidden)
        return Stack().lower(lowering, *outputs)

    def _time_step(self, lowering: Lowering, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        apply = lowering.apply
        admit, show, keep, candidate = parts(gates, 4)
        admit = apply("Sub", 1 - 2**-15, keep) if self.coupled else admit
        fresh = apply("RoundedProduct", apply("Mul", admit, candidate), 1 / self.cell_scale, 0)
        cell = apply("RoundedProduct", keep, cell, fresh)
        bound = self.cell_clip // self.cell_scale if self.cell_clip > 0 else _LEVELS
        cell = _saturated(lowering, cell, min(bound, _LEVELS // 2))
        places = lowering.cast(apply("Add", cell, _LEVELS // 2), np.int32)
        hidden = apply("Mul", show, take(lowering, _curves(self.cell_scale), places, 0))
        return self.output.stored(lowering, hidden, 1 / self.output.scale), cell

    def _sums(self, lowering: Lowering, x: Tensor, weights: Tensor, of: Quantisation) -> Tensor:
        summation = IntegerSummation(Tensor.of(of.arrays()[1]), Tensor.of(0, weights.dtype))
        return summation.multiply(lowering, MatMul(transpose_b=True), x, weights)

    def _gate_levels(
        self, lowering: Lowering, sums: Tensor, of: Quantisation, scales: tuple[float, ...]
    ) -> Tensor:
        factors = np.repeat(scales, sums.shape[-1] // 4) * of.scale / _GATE_SCALE
        return lowering.apply(
            "RoundedProduct", lowering.cast(sums, FLOAT32), Tensor.of(factors, FLOAT32), 0
        )
