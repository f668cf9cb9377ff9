"""The fused recurrent operators. Their state starts at zero for every run."""

import math
from typing import Any

import tflite

from edgepool.ops import layers
from edgepool.ops.layers.recurrent import SIGMOID, TANH
from edgepool.scheduler.importers.site import NotSupported, Results
from edgepool.scheduler.importers.tflite.subgraph import (
    OperatorSite,
    operator,
)

_GATES = (0, 3, 1, 2)
"""Where the file has the input, output, forget and cell gates."""

_SWAPPED = layers.Transpose((1, 0, 2))
_LINEAR = layers.Activation("Linear", 1.0)


def _gate_inputs(site: OperatorSite, first: int, gates: tuple[int, ...] = _GATES) -> list[int]:
    """A coupled input gate has no weights of its own, so those of the forget gate stand in."""
    return [first + (gate if site.has(first + gate) else 1) for gate in gates]


def _joined(site: OperatorSite, places: list[int]) -> str:
    return site.add(layers.Concat(0), *map(site.real, places)) if site.has(places[-1]) else ""


def _state(site: OperatorSite, place: int) -> str:
    return "" if not site.has(place) or site.tensor(place).is_state else site.real(place)


def _lstm(
    site: OperatorSite, options: Any, x: str, first: int, state: int, reverse: bool = False
) -> str:
    """One direction in floats, whose 17 weights start at the input `first`."""
    activation, clip = site.fused(options) or _LINEAR, options.CellClip()
    if cell := site.tensor(state + 1).quantisation:
        clip = min(clip or math.inf, cell.scale * 2**15)
    coupled = None if site.has(first) else "input"
    layer = layers.Lstm(
        (SIGMOID, activation, activation), 0.0, reverse, coupled, clip, options.ProjClip()
    )
    matrices = [_joined(site, _gate_inputs(site, first + offset)) for offset in (0, 4, 11)]
    peepholes = _joined(site, _gate_inputs(site, first + 8, (0, 2, 1)))
    norm = _joined(site, _gate_inputs(site, 20)) if len(site.inputs) == 24 else ""
    others = peepholes, site.real(first + 15), site.real(first + 16), norm
    return site.add(
        layer, x, *matrices, None, _state(site, state), _state(site, state + 1), *others
    )


def _integer_lstm(
    site: OperatorSite, options: Any
) -> tuple[layers.QuantisedLstm, list[str]] | None:
    """The layer and its weights, if the operator is of the plain all-integer kind."""
    weights, recurrent, biases = (_gate_inputs(site, first) for first in (1, 5, 12))
    found = [site.tensor(place).quantisation for place in (0, 18, 19, *weights, *recurrent)]
    known = [quantisation for quantisation in found if quantisation]
    extras = any(map(site.has, (10, 16, 21))) or _state(site, 18) or _state(site, 19)
    if len(known) < len(found) or extras or site.fused(options) != TANH or known[0].dtype != "int8":
        return None
    x, hidden, cell, *matrices = known
    scales = tuple(quantisation.scale for quantisation in matrices)
    layer = layers.QuantisedLstm(
        x, hidden, scales[:4], scales[4:], cell.scale, options.CellClip(), not site.has(1)
    )
    return layer, [
        site.add(layers.Concat(0), *map(site.raw, some)) for some in (weights, recurrent, biases)
    ]


def _time_major(site: OperatorSite, options: Any, x: str) -> str:
    """Also turns a result back."""
    return x if options.TimeMajor() else site.add(_SWAPPED, x)


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _sequence_lstm(site: OperatorSite) -> str:
    options = site.options("UnidirectionalSequenceLSTM")
    if options.DiagonalRecurrentTensors():
        raise NotSupported("with diagonal recurrent weights")
    if integer := _integer_lstm(site, options):
        y = site.add(integer[0], _time_major(site, options, site.raw(0)), *integer[1])
        return _time_major(site, options, y)
    y = _lstm(site, options, _time_major(site, options, site.real(0)), 1, 18)
    return site.stored(_time_major(site, options, y))


@operator("LSTM")
def _lstm_step(site: OperatorSite) -> Results:
    options = site.options("LSTM")
    if options.KernelType() == tflite.LSTMKernelType.BASIC:
        return _basic_lstm_step(site)
    if integer := _integer_lstm(site, options):
        y = site.add(integer[0], site.add(layers.Stack(), site.raw(0)), *integer[1])
        return site.entry(y, 0)
    y = _lstm(site, options, site.add(layers.Stack(), site.real(0)), 1, 18)
    return site.stored(site.entry(y, 0))


def _basic_lstm_step(site: OperatorSite) -> Results:
    """One matrix holds all the gates, and the state is passed in and out, with two workings."""
    x = site.add(layers.Concat(-1), site.real(0), site.real(1))
    product = layers.FullyConnected(True, keep_axes=True)
    sums = site.add(product, x, site.real(2), site.bias(3, 0, 2))
    admit, candidate, keep, show = site.add_many(layers.Split(4, -1), 4, sums)
    fresh = site.binary("Mul", site.add(SIGMOID, admit), site.add(TANH, candidate))
    cell = site.binary("Add", site.binary("Mul", site.add(SIGMOID, keep), site.real(4)), fresh)
    hidden = site.binary("Mul", site.add(SIGMOID, show), site.add(TANH, cell))
    return tuple(site.stored(y, place=place) for place, y in enumerate((hidden, cell, x, sums)))


@operator("BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional_lstm(site: OperatorSite) -> Results:
    options = site.options("BidirectionalSequenceLSTM")
    if site.has(39):
        raise NotSupported("with an auxiliary input")
    x = _time_major(site, options, site.real(0))
    both = _lstm(site, options, x, 1, 35), _lstm(site, options, x, 18, 37, reverse=True)
    results = tuple(_time_major(site, options, y) for y in both)
    return site.add(layers.Concat(2), *results) if options.MergeOutputs() else results


@operator("UNIDIRECTIONAL_SEQUENCE_RNN")
def _sequence_rnn(site: OperatorSite) -> str:
    options = site.options("SequenceRNN")
    x, layer = (
        _time_major(site, options, site.real(0)),
        layers.Rnn((site.fused(options) or _LINEAR,)),
    )
    y = site.add(layer, x, site.real(1), site.real(2), site.real(3), None, _state(site, 4))
    return site.stored(_time_major(site, options, y))
