"""Holds a fast backend against the reference on one layer."""

import functools

import numpy as np
from hypothesis import strategies as st

from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import Port
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.registry import Backends

seeds = st.integers(0, 2**32 - 1)
layouts = st.sampled_from(["NCHW", "NHWC"])
SPECIALS = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0], np.float32)
TAILS = range(1, 68)
"""Every length up to past four of the widest vectors."""


class Fixed:
    """An operand that is a constant of the graph."""

    def __init__(self, value, dtype=None):
        self.value = np.asarray(value, dtype)


def normal(rng, *shape, specials=0):
    """Random floats, with a few NaNs, infinities and zeros if asked."""
    x = rng.standard_normal(shape, np.float32)
    if specials and x.size:
        x.reshape(-1)[rng.integers(0, x.size, specials)] = rng.choice(SPECIALS, specials)
    return x


def in_layout(x, layout):
    """From NHWC."""
    return np.moveaxis(x, -1, 1) if layout == "NCHW" else x


@functools.cache
def opened(threads):
    return Backends(threads)


def execute(backend, build, operands, threads=1, rows=None):
    """`build(add, *names)` adds layers and returns the name of the result."""
    builder, inputs, names = GraphBuilder(), {}, []
    for index, operand in enumerate(operands):
        if isinstance(operand, Fixed):
            names.append(builder.constant(operand.value))
        elif operand is None:
            names.append(None)
        else:
            names.append(builder.input(Port(f"x{index}")))
            inputs[names[-1]] = np.asarray(operand)
    result = build(lambda layer, *sources: builder.add(layer, sources, "layer")[0], *names)
    executor = Executor(builder.graph([Port(result)]), [backend], opened(threads))
    kinds = []
    if rows is not None:
        return executor.map(inputs, rows)[result], kinds
    return executor.run(inputs, lambda event: kinds.append(event.kind))[result], kinds


def assert_close(actual, expected, rtol=1e-5, atol=1e-5, terms=0):
    """`atol` is relative to the largest finite value expected, or to the size of the `terms` of a
    sum that may cancel."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=terms))
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol * scale + 1e-37)


def check_graph(backend, build, *operands, threads=1, **tolerances):
    """Gives the kinds of workload that the backend ran."""
    actual, kinds = execute(backend, build, operands, threads)
    assert_close(actual, execute("reference", build, operands)[0], **tolerances)
    return kinds


def check(backend, layer, *operands, **options):
    return check_graph(backend, lambda add, *names: add(layer, *names), *operands, **options)
