"""Chooses the instruction for some 8-bit weights by their values, and packs them for it."""

import itertools
from collections.abc import Container, Iterator

import numpy as np

from edgepool.ops.compiler.primitives import IntegerConvolution, Op
from edgepool.ops.compiler.tensor import Array, Tensor, limits, type_name
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.microkernels import MICROKERNELS, ROUNDER_BITS, Microkernel, fastest
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.epilogue import integer_finish
from edgepool.ops.neon.workloads.layout import ceil_div, filled, round_up
from edgepool.ops.neon.workloads.packing import Form
from edgepool.ops.runtime.cores import are_cortex_a55

_OFFSETS = {("uint8", "int8"): -128, ("int8", "uint8"): 128}
_MOST_EXTRA_STEPS = {"vpmaddubsw_7_bits": 0.2, "vpmaddwd": 0.5}
"""Each of these microkernels is faster than so many extra steps for each regular one."""

_SMALL = 2**22


class IntegerWeights:
    """The constants of an `IntegerConvolution`, its epilogue, and its kernel's types."""

    def __init__(self, builder: WorkloadBuilder, op: Op) -> None:
        assert isinstance(op.primitive, IntegerConvolution)
        self._builder, self._op, self._primitive = builder, op, op.primitive
        self._zero = zero = op.primitive.weight_zero
        facts = builder.packed(op.inputs[1], ("facts", zero), lambda w: _facts(w, zero))
        self._lowest, self._highest, self._sums, self._gains = facts.view(np.int64).reshape(4, -1)
        self.element = type_name(op.inputs[0].dtype)
        self.finish, self.result = integer_finish(op)
        self._bias, self._scale = (x.array for x in op.inputs[2:4])
        if self.result == self.element and (small := self._as_small()):
            (self._bias, self._scale), self.result = small, f"{self.result} small"

    def _as_small(self) -> tuple[Array, Array] | None:
        """A bias and a scale, if any, with which no input needs the general requantisation.

        Trained models have dead channels, whose huge bias fixes their result. They get another.
        """
        primitive, bounds = self._primitive, limits(np.dtype(self.element))
        if primitive.output_zero % 2 or (primitive.low, primitive.high) != bounds:
            return None
        ends = np.array([bounds, bounds[::-1]]) - primitive.input_zero
        extremes = ends @ [self._gains, self._sums - self._gains]

        def levels(bias: Array, scale: Array) -> Array:
            real: Array = np.rint((extremes + bias).astype(np.float32) * scale)
            return real.clip(self.finish.low, self.finish.high)

        if np.abs(extremes + self._bias).max() >= 2**31 or not (np.abs(self._scale) < 1e20).all():
            return None
        own = levels(self._bias, self._scale)
        other = np.full_like(self._bias, _SMALL // 2), own[0] / np.float32(_SMALL // 2)
        is_dead = (own[0] == own[1]) & (levels(*other) == own).all(0)
        bias, scale = (
            np.where(is_dead, other[0], self._bias),
            np.where(is_dead, other[1], self._scale),
        )
        largest = np.abs(extremes + bias).max(0)
        is_small = largest.max() < _SMALL and np.abs(largest * scale).max() < 2**15 - 512
        return (bias, scale.astype(np.float32)) if is_small else None

    @property
    def largest_sum(self) -> int:
        """A bound on the size of a sum of products, whatever the input."""
        return 255 * int(np.maximum(self._gains, self._gains - self._sums).max())

    def method(self, among: Container[str] = MICROKERNELS) -> Microkernel:
        low, high = self._lowest.min(), self._highest.max()
        return fastest(instruction_set(), self.element, low, high, among, are_cortex_a55())

    def bias_and_scale(self, method: Microkernel, widths: list[int], groups: int = 1) -> Array:
        """For each run of columns its int32 bias and then its float32 scale.

        The input's zero point goes into the bias, so padding has to hold that zero point.
        """
        zero = self._primitive.input_zero + _OFFSETS.get((self.element, method.reads_as), 0)
        start = ROUNDER_BITS * self.result.endswith("small") - zero * self._sums
        both = np.zeros((2, groups, sum(widths)), np.int32)
        real = (self._bias + start).astype(np.int32), self._scale.view(np.int32)
        both[..., : len(start) // groups] = np.reshape(real, (2, groups, -1))
        edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
        return np.concatenate([x[:, start:stop] for start, stop in edges for x in both], axis=1)

    def for_gemm(self, view: Tensor, taps: int) -> tuple[Form, Array]:
        """Packs the weights, seen as [groups, ..., columns]."""
        words, zero = ceil_div(view.size // (view.shape[0] * taps * view.shape[-1]), 4), self._zero

        def form_for(method: Microkernel) -> Form:
            depth = round_up(words, method.step_words)
            return Form(taps, depth, view.shape[-1], method.name, spare=method.reads_ahead)

        form = form_for(self.method())
        if form.microkernel.largest_sum:
            key = "extra steps", form, zero
            extra = self._builder.packed(view, key, lambda w: _extra_steps(form, w, zero))
            other = self.method(MICROKERNELS.keys() - {form.method})
            if extra.view(np.int64).mean() > _MOST_EXTRA_STEPS[other.name] * taps * words / 2:
                form = form_for(other)
            else:
                form = form._replace(spare=1 + 3 * int(extra.view(np.int64).max()))
        pack = _spread if form.microkernel.largest_sum else _interleaved
        return form, self._builder.packed(view, (form, zero), lambda w: pack(form, w, zero))

    def for_depthwise(self, method: Microkernel, rows: int, order: list[int]) -> Array:
        """Packs the weights as [block of channels, column, run of lines, channel, line in run]."""

        def pack(weights: Array) -> Array:
            (channels, height, width, _), block = weights.shape, len(order)
            margins = (0, -channels % block), (0, -height % rows), (0, 0)
            padded = np.pad(weights[..., 0].astype(np.int16) - self._zero, margins)
            runs = padded.reshape(len(padded) // block, block, -1, rows, width)
            return np.ascontiguousarray(runs[:, order].transpose(0, 4, 2, 1, 3), method.packed)

        key = "depthwise", method.name, self._zero
        return self._builder.packed(self._op.inputs[1], key, pack)


def _facts(weights: Array, zero: int) -> Array:
    """For each output: its lowest and highest weight, the sum of all, and of the positive ones."""
    centred, axes = weights.astype(np.int16) - zero, (1, 2, 3)
    sums = [x.sum(axes, np.int64) for x in (centred, np.maximum(centred, 0))]
    return np.stack([centred.min(axes), centred.max(axes), *sums])


def _centred(form: Form, weights: Array, zero: int, words: int, dtype: str) -> Array:
    """As [group, tap, depth, column], with each tap filled to `words`."""
    runs = weights.reshape(len(weights), form.taps, -1, form.columns)
    padded = np.zeros((len(weights), form.taps, 4 * words, form.columns), dtype)
    padded[:, :, : runs.shape[2]] = runs.astype(np.int16) - zero if zero else runs
    return padded


def _interleaved(form: Form, weights: Array, zero: int) -> Array:
    method = form.microkernel
    padded = _centred(form, weights, zero, form.depth, method.packed)
    steps = padded.reshape(len(weights), -1, 4 * method.step_words, form.columns)
    return form.pack(steps[:, :, np.array(method.interleave)].swapaxes(-1, -2))


def _steps(form: Form, weights: Array, zero: int) -> Iterator[tuple[Array, Array]]:
    """For each panel, its weights as [tap, step, word, column, byte], where a step has two words.

    With them comes the number of parts that each step must be cut into, for int16 to hold its sums.
    """
    padded = _centred(form, weights, zero, round_up(form.depth, 2), "int16")
    most = form.microkernel.largest_sum
    for group in padded.reshape(len(weights), form.taps, -1, 2, 2, 2, form.columns):
        one_sign = np.maximum(group, 0).sum((2, 4), np.int16)
        load = np.maximum(one_sign, one_sign - group.sum((2, 4), np.int16)).max(2)
        words = group.reshape(form.taps, -1, 2, 4, form.columns).swapaxes(-1, -2)
        for column, width, _ in form.strips:
            largest = load[..., column : column + width].max(-1)
            # Rounding can add almost 1 to each of a part's four weights.
            parts = np.where(largest <= most, 1, -(-largest // (most - 3)))
            yield words[..., column : column + width, :], parts


def _extra_steps(form: Form, weights: Array, zero: int) -> Array:
    return np.array([(parts - 1).sum() for _, parts in _steps(form, weights, zero)], np.int64)


def _spread(form: Form, weights: Array, zero: int) -> Array:
    """Cuts large weights into near-equal parts. All but the first go after the panel."""
    regular, panels = form.taps * form.depth, []
    for words, parts in _steps(form, weights, zero):
        width = words.shape[-2]
        panel = np.zeros((regular + form.spare, round_up(width, form.lanes), 4), np.int8)
        first, (taps, steps) = words.copy(), np.nonzero(parts > 1)
        first[taps, steps] //= parts[taps, steps].reshape(-1, 1, 1, 1)
        rows = first.reshape(form.taps, -1, width, 4)[:, : form.depth]
        panel[:regular, :width] = rows.reshape(regular, width, 4)
        taps, steps, later = np.nonzero(parts[..., np.newaxis] > np.arange(1, parts.max()))
        numbers = panel.view(np.int32)[..., 0]
        extra = slice(regular + 1, regular + 1 + 3 * len(taps))
        numbers[regular, 0] = len(taps)
        numbers[extra][::3, :2] = np.stack([taps, 8 * steps], 1)
        nudge, count = (x.reshape(-1, 1, 1, 1) for x in (later + 1, parts[taps, steps]))
        entries = panel[extra].reshape(-1, 3, *panel.shape[1:])
        entries[:, 1:, :width] = (words[taps, steps] + nudge) // count
        panels.append(panel.reshape(-1))
    return np.concatenate(panels, out=filled(len(weights) * form.nbytes, dtype=np.int8))
