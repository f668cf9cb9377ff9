"""The fused recurrent operators. Their state starts at zero for every run."""

import math
from typing import Any

import tflite

from edgepool.ops import layers
from edgepool.ops.layers.recurrent import SIGMOID, TANH
from edgepool.scheduler.importers.context import Results, UnsupportedForm
from edgepool.scheduler.importers.tflite.subgraph import TfliteContext, operator

_GATES = (0, 3, 1, 2)
"""Where the file has the input, output, forget and cell gates."""

_SWAPPED = layers.Transpose((1, 0, 2))
_LINEAR = layers.Activation("Linear", 1.0)


def _gate_inputs(ctx: TfliteContext, first: int, gates: tuple[int, ...] = _GATES) -> list[int]:
    """A coupled input gate has no weights of its own, so those of the forget gate stand in."""
    return [first + (gate if ctx.has(first + gate) else 1) for gate in gates]


def _joined(ctx: TfliteContext, places: list[int]) -> str:
    return ctx.add(layers.Concat(0), *map(ctx.real, places)) if ctx.has(places[-1]) else ""


def _state(ctx: TfliteContext, place: int) -> str:
    return "" if not ctx.has(place) or ctx.tensor(place).is_state else ctx.real(place)


def _lstm(
    ctx: TfliteContext, options: Any, x: str, first: int, state: int, reverse: bool = False
) -> str:
    """One direction in floats, whose 17 weights start at the input `first`."""
    activation, clip = ctx.fused(options) or _LINEAR, options.CellClip()
    if cell := ctx.tensor(state + 1).quantisation:
        clip = min(clip or math.inf, cell.scale * 2**15)
    coupled = None if ctx.has(first) else "input"
    layer = layers.Lstm(
        (SIGMOID, activation, activation), 0.0, reverse, coupled, clip, options.ProjClip()
    )
    matrices = [_joined(ctx, _gate_inputs(ctx, first + offset)) for offset in (0, 4, 11)]
    peepholes = _joined(ctx, _gate_inputs(ctx, first + 8, (0, 2, 1)))
    norm = _joined(ctx, _gate_inputs(ctx, 20)) if len(ctx.inputs) == 24 else ""
    others = peepholes, ctx.real(first + 15), ctx.real(first + 16), norm
    return ctx.add(layer, x, *matrices, None, _state(ctx, state), _state(ctx, state + 1), *others)


def _integer_lstm(
    ctx: TfliteContext, options: Any
) -> tuple[layers.QuantisedLstm, list[str]] | None:
    """The layer and its weights, if the operator is of the plain all-integer kind."""
    weights, recurrent, biases = (_gate_inputs(ctx, first) for first in (1, 5, 12))
    found = [ctx.tensor(place).quantisation for place in (0, 18, 19, *weights, *recurrent)]
    known = [quantisation for quantisation in found if quantisation]
    extras = any(map(ctx.has, (10, 16, 21))) or _state(ctx, 18) or _state(ctx, 19)
    if len(known) < len(found) or extras or ctx.fused(options) != TANH or known[0].dtype != "int8":
        return None
    x, hidden, cell, *matrices = known
    scales = tuple(quantisation.scale for quantisation in matrices)
    layer = layers.QuantisedLstm(
        x, hidden, scales[:4], scales[4:], cell.scale, options.CellClip(), not ctx.has(1)
    )
    return layer, [
        ctx.add(layers.Concat(0), *map(ctx.raw, some)) for some in (weights, recurrent, biases)
    ]


def _time_major(ctx: TfliteContext, options: Any, x: str) -> str:
    """Swaps the batch and time axes unless time is first. A second call swaps them back."""
    return x if options.TimeMajor() else ctx.add(_SWAPPED, x)


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _sequence_lstm(ctx: TfliteContext) -> str:
    options = ctx.options("UnidirectionalSequenceLSTM")
    if options.DiagonalRecurrentTensors():
        raise UnsupportedForm("with diagonal recurrent weights")
    if integer := _integer_lstm(ctx, options):
        y = ctx.add(integer[0], _time_major(ctx, options, ctx.raw(0)), *integer[1])
        return _time_major(ctx, options, y)
    y = _lstm(ctx, options, _time_major(ctx, options, ctx.real(0)), 1, 18)
    return ctx.stored(_time_major(ctx, options, y))


@operator("LSTM")
def _lstm_step(ctx: TfliteContext) -> Results:
    options = ctx.options("LSTM")
    if options.KernelType() == tflite.LSTMKernelType.BASIC:
        return _basic_lstm_step(ctx)
    if integer := _integer_lstm(ctx, options):
        y = ctx.add(integer[0], ctx.add(layers.Stack(), ctx.raw(0)), *integer[1])
        return ctx.entry(y, 0)
    y = _lstm(ctx, options, ctx.add(layers.Stack(), ctx.real(0)), 1, 18)
    return ctx.stored(ctx.entry(y, 0))


def _basic_lstm_step(ctx: TfliteContext) -> Results:
    """One matrix holds all the gates. The outputs are the state and two scratch tensors."""
    x = ctx.add(layers.Concat(-1), ctx.real(0), ctx.real(1))
    product = layers.FullyConnected(True, keep_axes=True)
    sums = ctx.add(product, x, ctx.real(2), ctx.bias(3, 0, 2))
    admit, candidate, keep, show = ctx.add_many(layers.Split(4, -1), 4, sums)
    fresh = ctx.binary("Mul", ctx.add(SIGMOID, admit), ctx.add(TANH, candidate))
    cell = ctx.binary("Add", ctx.binary("Mul", ctx.add(SIGMOID, keep), ctx.real(4)), fresh)
    hidden = ctx.binary("Mul", ctx.add(SIGMOID, show), ctx.add(TANH, cell))
    return tuple(ctx.stored(y, place=place) for place, y in enumerate((hidden, cell, x, sums)))


@operator("BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional_lstm(ctx: TfliteContext) -> Results:
    options = ctx.options("BidirectionalSequenceLSTM")
    if ctx.has(39):
        raise UnsupportedForm("with an auxiliary input")
    x = _time_major(ctx, options, ctx.real(0))
    both = _lstm(ctx, options, x, 1, 35), _lstm(ctx, options, x, 18, 37, reverse=True)
    results = tuple(_time_major(ctx, options, y) for y in both)
    return ctx.add(layers.Concat(2), *results) if options.MergeOutputs() else results


@operator("UNIDIRECTIONAL_SEQUENCE_RNN")
def _sequence_rnn(ctx: TfliteContext) -> str:
    options = ctx.options("SequenceRNN")
    x = _time_major(ctx, options, ctx.real(0))
    layer = layers.Rnn((ctx.fused(options) or _LINEAR,))
    y = ctx.add(layer, x, ctx.real(1), ctx.real(2), ctx.real(3), None, _state(ctx, 4))
    return ctx.stored(_time_major(ctx, options, y))
