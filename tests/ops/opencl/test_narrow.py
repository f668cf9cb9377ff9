"""float16 and 8-bit dot products. `make test-rusticl` has a device with both extensions."""

from dataclasses import replace

import numpy as np
import pytest

from edgepool.ops.compiler.tensor import FLOAT16, Tensor
from edgepool.ops.opencl.backend import OpenCLBackend
from edgepool.ops.opencl.verification import agree, device_result, expected_result
from edgepool.ops.opencl.workloads import variants
from tests.ops.kernels.harness import assert_close, normal
from tests.ops.kernels.test_float16 import WORK, between_products, convolved, executor, weights
from tests.ops.opencl.cases import CASES, HARDWARE, constant, given, matmul
from tests.ops.opencl.running import check, random_inputs

DEEP = matmul(given(5, 4096), constant(4096, 8))


@pytest.fixture
def halves(opencl):
    if not opencl.has_float16:
        pytest.skip("this device has no cl_khr_fp16")
    return opencl


def in_halves(op):
    def narrow(x):
        return (
            x
            if x.is_constant
            else replace(x, storage=Tensor.new(FLOAT16, (x.storage.size,)).storage)
        )

    return replace(op, inputs=tuple(map(narrow, op.inputs)), output=narrow(op.output))


def named(op, device, words):
    return next(v for v in variants(op, HARDWARE[device]) if words in v.name)


@pytest.mark.parametrize("name", ["dot products", "grouped dot products"])
def test_dot_products_come_first_on_a_mali_and_are_exact(opencl, name):
    first = variants(CASES[name], HARDWARE["mali"])[0]
    assert first.name.endswith("in fours")
    check(opencl, CASES[name], first)


def test_a_narrow_variant_is_timed_where_local_memory_is_fast_too():
    adreno = replace(HARDWARE["mali"], local_is_dedicated=True)
    assert "in fours" in variants(CASES["dot products"], adreno)[1].name
    assert "in halves" in variants(in_halves(CASES["convolution"]), adreno)[1].name


def test_halves_that_round_to_zero_are_not_used(halves, monkeypatch):
    """Their sums stop at the largest half, so no overflow would be seen."""
    import pyopencl as cl  # After the backend, which turns off its cache.

    monkeypatch.setattr(cl.Device, "half_fp_config", cl.device_fp_config.ROUND_TO_ZERO)
    assert not OpenCLBackend().has_float16


def test_dot_products_need_the_extension_and_weights_that_fit_a_byte():
    for name, device in ("dot products", "desktop"), ("quantised convolution", "mali"):
        assert not any("fours" in v.name for v in variants(CASES[name], HARDWARE[device]))


@pytest.mark.parametrize(
    ("op", "device", "words"),
    [
        (CASES["convolution"], "mali", "in halves"),
        (CASES["convolution"], "desktop", "tiled"),
        (CASES["convolution of a photo"], "mali", "in halves"),
        (CASES["product"], "avx2", "direct"),
        (CASES["depthwise"], "mali", "strips"),
        (CASES["max pooling"], "mali", "strips"),
        (CASES["standardise"], "desktop", "teams"),
        (DEEP, "mali", "in halves"),
    ],
)
def test_float16_kernels_agree_with_the_reference(halves, op, device, words):
    narrow = in_halves(op)
    flats = random_inputs(narrow)
    wide = [x.over(flat).astype(np.float32) for x, flat in zip(narrow.inputs, flats, strict=True)]
    actual = device_result(halves, narrow, named(narrow, device, words), flats)
    expected = expected_result(op, wide)
    assert agree(actual, expected)
    assert_close(actual.astype(np.float32), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", ["layer norm", "softmax", "average pool", "gate", "pad", "resize"])
def test_a_network_is_close_to_float32_with_or_without_the_extension(opencl, name):
    write, shape = between_products(WORK[name], 12), (1, 7, 9, 8)
    x = {"x": normal(np.random.default_rng(0), *shape)}
    narrow = executor("opencl", write, shape)
    assert_close(narrow.run(x)["y"], executor("reference", write, shape).run(x)["y"], 0, 4e-3)
    assert narrow.specialised(x).chunked.plan.is_narrowed == opencl.has_float16
    assert "_float32_program" not in vars(narrow.specialised(x).chunked)


def test_a_convolution_that_winograd_suits_stays_in_float32(halves):
    def write(g, x):
        return convolved(g, convolved(g, x, 64, 64, 3), 64, 8)

    x = {"x": np.zeros((1, 8, 8, 64), np.float32)}
    ops = executor("opencl", write, (1, 8, 8, 64)).specialised(x).chunked.plan.ops
    assert [op.output.dtype.name for op in ops if op.kind == "Convolution"] == [
        "float32",
        "float16",
    ]


@pytest.mark.parametrize("size", [4e4, 1e6], ids=["in a sum", "in the input"])
def test_only_a_row_that_overflows_is_computed_in_float32(halves, size):
    """ReLu would hide that the sum of a bad row is minus infinity in float16."""
    first = np.float32([[-1] * 8, [-1] * 8, [1] * 8, [1] * 8, [3] * 8, *weights(3, 8)])

    def write(g, x):
        return g.matmul(g.activation(g.matmul(x, first), "ReLu"), weights(8, 8))

    rows = normal(np.random.default_rng(0), 6, 1, 8)
    rows[3] = [*[size] * 4, 1, 0, 0, 0]
    actual, expected = (
        executor("opencl", write, (1, 8), flag).map({"x": rows}, 6)["y"] for flag in (True, False)
    )
    np.testing.assert_array_equal(actual[3], expected[3])
    assert np.abs(expected[3]).max() > 0.5
    assert_close(actual, expected, 0, 4e-3)
    assert not np.array_equal(actual[4:], expected[4:])
