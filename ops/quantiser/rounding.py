"""Rounds a product's weights to int8, with a scale for each output."""

from collections.abc import Iterable

import numpy as np

from edgepool.ops.compiler.tensor import FLOAT32, Array


def weight_bits(instruction_sets: Iterable[str]) -> int:
    """x86 without VNNI sums products in int16, and is fastest on weights that leave room there."""
    return 8 if {"avx2", "avx512"}.isdisjoint(instruction_sets) else 7


def rounded(weights: Array, bits: int, least_scale: Array | float = 0) -> tuple[Array, Array]:
    """Takes [outputs, taps, inputs], and gives the integers and the scales.

    Depthwise weights get all 8 bits, since no kernel is faster for fewer.
    """
    limit = 2 ** (bits - 1) - 1 if weights.shape[2] > 1 else 127
    scale = np.abs(weights).max(axis=(1, 2)) / limit
    scale = np.maximum(scale, least_scale).clip(1e-30).astype(FLOAT32)
    levels = weights / scale[:, np.newaxis, np.newaxis]
    whole = np.rint(levels)
    if weights.shape[1] > 1:
        _balance(whole, levels - whole)
    return whole.clip(-limit, limit).astype(np.int8), scale


def _balance(whole: Array, errors: Array) -> None:
    """Rounds some taps the other way, so that the errors of each window nearly cancel.

    Neighbouring pixels are much alike, so it is the sum of those errors that shows in the output.
    """
    excess = np.rint(errors.sum(axis=1))
    outputs, inputs = np.nonzero(excess)
    while len(outputs):
        signs = np.sign(excess[outputs, inputs])
        taps = (errors[outputs, :, inputs] * signs[:, np.newaxis]).argmax(axis=1)
        whole[outputs, taps, inputs] += signs
        errors[outputs, taps, inputs] -= signs
        excess[outputs, inputs] -= signs
        left = excess[outputs, inputs] != 0
        outputs, inputs = outputs[left], inputs[left]
