"""Variants planned for other devices run on this one too, so all of them are checked anywhere."""

import numpy as np
import pytest

import edgepool
from edgepool.ops.compiler import primitives as p
from edgepool.ops.opencl.codegen.launch import Divisor
from edgepool.ops.opencl.codegen.source import FOLDER
from edgepool.ops.opencl.workloads import PRIMITIVES, variants
from tests.ops.opencl import cases
from tests.ops.opencl.cases import CASES, HARDWARE, along, elementwise, given, pooling, scatter
from tests.ops.opencl.running import check, distinct_variants


def check_all(opencl, op, found):
    for variant in found:
        check(opencl, op, variant)
        check(opencl, op, variant, [np.nan, np.inf, -np.inf])


@pytest.mark.parametrize("name", CASES)
def test_the_first_choice_for_a_gpu_agrees_with_the_reference(opencl, name):
    check_all(opencl, CASES[name], distinct_variants(CASES[name], ["desktop", "mali"], most=1))


@pytest.mark.parametrize("device", ["mali", "avx512"])
@pytest.mark.parametrize("name", ["winograd", "winograd of odd channels"])
def test_winograd_keeps_nan_and_infinity_to_their_windows(opencl, name, device):
    found = [v for v in variants(CASES[name], HARDWARE[device]) if "winograd" in v.name]
    check_all(opencl, CASES[name], [found[0]])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_other_variants_agree_with_the_reference(opencl, name):
    """All of them on a GPU. PoCL takes seconds to build each, so it leaves most to Oclgrind."""
    most = 2 if opencl.device.hardware.is_cpu else None
    check_all(opencl, CASES[name], distinct_variants(CASES[name], HARDWARE, most))


def test_a_confident_log_softmax_keeps_its_small_logarithm():
    graph = edgepool.Graph()
    graph.output("y", graph.softmax(graph.input("x", [2, 3]), log=True))
    x = np.array([[0, 20, -np.inf], [5, 5, 5]], np.float32)
    y = edgepool.Session(graph, "opencl").run({"x": x})["y"]
    np.testing.assert_allclose(y, [[-20, -np.exp(-20), -np.inf], [-np.log(3)] * 3], rtol=1e-6)


def test_the_cases_reach_every_primitive_and_every_file():
    found = [v for op in CASES.values() for v in distinct_variants(op, HARDWARE)]
    used = {file for variant in found for launch in variant.launches for file in launch.files}
    assert used | {"prelude.cl"} == {f.name for f in FOLDER.iterdir() if f.name.endswith(".cl")}
    assert {type(op.primitive) for op in CASES.values()} == PRIMITIVES


def test_mali_needs_no_local_memory():
    for name, op in CASES.items():
        first, *rest = variants(op, HARDWARE["mali"])
        plain = [v for v in (first, *rest) if not any(x.local_bytes for x in v.launches)]
        assert plain, name
        assert first is plain[0] or name == "sum of rows"


@pytest.mark.parametrize("value", [1, 2, 3, 7, 49, 1000, 2**16 + 1, 2**30 + 1, 2**31 - 1])
def test_a_divisor_is_exact_for_every_index(value):
    _, multiplier, shift = Divisor(value).words
    last = (2**31 - 1) // value * value
    assert multiplier < 2**32
    for index in {0, value - 1, value, last - 1, last, 2**31 - 1}:
        assert ((index * multiplier >> 32) + index) % 2**32 >> shift == index // value


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "bool"])
def test_narrow_types_in_every_kernel_that_compares_them(opencl, dtype):
    """Choosing between bytes is where Mesa's compiler has crashed."""
    x, y = given(5, 7, dtype=dtype), given(5, 7, dtype=dtype)
    chain = ("Maximum", (1, 2), dtype), ("Where", (0, 3, 2), dtype), ("Minimum", (4, 1), dtype)
    ops = [
        elementwise([given(5, 7, dtype=bool), x, y], *chain),
        elementwise([given(5, 7)], ("Log", (0,), "float32"), ("Cast", (1,), dtype)),
        pooling("Max", (2, 5, 7, 3), 3, dtype, stride=2, pad=1),
        along(p.Reduce("Max"), (3, 37, 5), dtype),
        along(p.ArgReduce("Min"), (3, 37, 5), dtype, "int32"),
        scatter("Maximum", dtype),
        cases.op(p.TopK(largest=True), [x], (5, 3), "int32"),
    ]
    for each in ops:
        check(opencl, each, variants(each, opencl.hardware)[0])
