import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgepool
from edgepool.ops import layers
from tests.ops.kernels.harness import TAILS, Fixed, check, execute, seeds

dtypes = st.sampled_from(["uint8", "float32", "int64"])
sides = st.sampled_from([1, 2, 3, 4, 7, 16, 33, 70])


def counted(shape, dtype="float32"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


@given(
    st.lists(sides, min_size=1, max_size=3).flatmap(
        lambda s: st.tuples(st.just(s), st.permutations(range(len(s))))
    ),
    dtypes,
)
def test_transpose(fast_backend, case, dtype):
    shape, order = case
    check(
        fast_backend,
        layers.Transpose(tuple(order)),
        counted(shape, dtype),
        threads=3,
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("step", [1, 2, 3, -1])
def test_every_tail_of_a_slice(fast_backend, step):
    for n in TAILS:
        bounds = ([1], [999]) if step > 0 else ([-1], [-999])
        check(
            fast_backend,
            layers.Slice(),
            counted((2, n + 1)),
            *map(Fixed, (*bounds, [1], [step])),
            rtol=0,
            atol=0,
        )


@pytest.mark.parametrize("channels", [2, 3, 4, 20])
def test_every_tail_of_a_change_of_layout(fast_backend, channels):
    for n in TAILS:
        check(fast_backend, layers.Transpose((0, 2, 1)), counted((2, channels, n)), rtol=0, atol=0)


@given(st.lists(sides, min_size=2, max_size=4), st.integers(0, 2), dtypes)
def test_concat(fast_backend, lengths, axis, dtype):
    pieces = [counted(np.roll([n, 3, 5], axis), dtype) + n for n in lengths]
    check(fast_backend, layers.Concat(axis), Fixed(pieces[0]), *pieces[1:], rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
@given(st.lists(st.integers(0, 9), min_size=6, max_size=6))
def test_pad_agrees_with_numpy(backend, mode, pads):
    x = counted((1, 3, 6)) + 1
    actual, _ = execute(
        backend, lambda add, *names: add(layers.Pad(mode), *names), [x, Fixed(pads)]
    )
    np.testing.assert_array_equal(
        actual, np.pad(x, list(zip(pads[:3], pads[3:], strict=True)), mode)
    )


def test_tile_and_expand(fast_backend):
    check(fast_backend, layers.Tile(), counted((2, 1, 5)), Fixed([2, 19, 3]))
    check(fast_backend, layers.Expand(), counted((5, 1)), Fixed([2, 5, 37]))


@given(
    st.tuples(sides, sides, sides),
    st.integers(0, 2),
    st.sampled_from(["int32", "int64"]),
    dtypes,
    st.booleans(),
    seeds,
)
def test_gather(fast_backend, shape, axis, index_type, dtype, is_fixed, seed):
    table = counted(shape, dtype)
    indices = np.random.default_rng(seed).integers(-shape[axis], shape[axis], (2, 9), index_type)
    operands = Fixed(table) if is_fixed else table, indices
    check(fast_backend, layers.Gather(axis), *operands, threads=3, rtol=0, atol=0)


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_is_an_error_that_does_not_stick(backend, index):
    graph = edgepool.Graph()
    graph.output("y", graph.gather(counted((5, 3)), graph.input("i", ["n"], "int64")))
    session = edgepool.Session(graph, [backend])
    with pytest.raises(edgepool.Error, match="outside the 5 entries"):
        session.run({"i": [1, index]})
    assert session.run({"i": [1, -1]})["y"].tolist() == [[3, 4, 5], [12, 13, 14]]
