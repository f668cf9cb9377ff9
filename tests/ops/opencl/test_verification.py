"""A kernel that really computes wrong values is found out before it is used."""

import contextlib

import numpy as np
import pytest

import edgepool
from edgepool.ops.compiler import primitives as p
from edgepool.ops.errors import DeviceError
from edgepool.ops.opencl import verification
from edgepool.ops.opencl.backend import OpenCLBackend
from edgepool.ops.opencl.codegen import source
from edgepool.ops.opencl.samples import randomised, shrunk
from edgepool.ops.opencl.workloads import variants
from tests.ops.opencl import cases
from tests.ops.opencl.cases import CASES, constant, given
from tests.ops.opencl.running import check

LARGE = {
    "convolution": cases.convolution((32, 56, 56, 64), 256, 3, residual=True, stride=2, pad=1),
    "depthwise": cases.convolution((32, 112, 112, 32), 32, 3, groups=32, pad=1),
    "quantised": cases.quantised((8, 56, 56, 96), 128, 1, "int8", "int8"),
    "product": cases.matmul(
        given(64, 128, 384), constant(3000, 384).moved(0, 1).broadcast((64, 384, 3000))
    ),
    "attention": cases.attention(96, 512, 512, 32, 32),
    "pooling": cases.pooling("Max", (32, 112, 112, 64), 3, stride=2, pad=1),
    "softmax": cases.along(p.Softmax(log=False), (50_000, 384, 1)),
    "sum": cases.elementwise([given(64, 3136, 256), constant(256)], ("Add", (0, 1), "float32")),
    "join": cases.op(
        p.Copy((((128, 1), 0), ((128, 1), 64))), [given(100_000, 64)] * 2, (100_000, 128)
    ),
    "embedding": cases.op(
        p.Gather(),
        [constant(1, 1, 30_000, 64).broadcast((64, 1, 30_000, 64)), given(64, 128, dtype="int64")],
        (64, 1, 128, 64),
    ),
}


@pytest.fixture
def miscompile(monkeypatch, entries):
    """Replaces some text in the kernels, as a driver's faulty optimisation might."""

    def replace(right, wrong):
        read = source._read
        assert any(right in read(f.name) for f in source.FOLDER.glob("*.cl"))
        monkeypatch.setattr(source, "_read", lambda name: read(name).replace(right, wrong))

    return replace


def test_a_wrong_variant_gives_way_to_a_right_one(miscompile, caplog):
    op, backend = CASES["integer mean"], OpenCLBackend()
    first = variants(op, backend.hardware)[0]
    is_first = f"TEAMS == {first.launches[0].defines['TEAMS']}"
    miscompile("return total / o.divisor;", f"return total / o.divisor + ({is_first});")
    with pytest.raises(AssertionError):
        check(backend, op, first)
    check(backend, op, backend.create(op).variant)
    assert f"miscompiles Reduce ({first.name})" in caplog.text


def test_a_variant_that_does_not_build_gives_way_to_one_that_does(miscompile, caplog):
    """As where a driver lists an extension, and its compiler turns down the code that uses it."""
    miscompile("#if DOT\n", "#if DOT\n#error no dot products\n")
    op, backend = cases.quantised((4, 32, 32, 32), 32, 1, "int8", "int8", 1, 0), OpenCLBackend()
    backend.device.hardware = cases.HARDWARE["mali"]
    for _ in range(2):
        check(backend, op, backend.create(op).variant)
    assert 0 < caplog.text.count("Another variant is used") == len(set(caplog.messages))


def test_with_no_right_variant_the_model_runs_elsewhere_or_is_refused(miscompile, entries):
    miscompile("return best.y;", "return best.y & ~4;")
    graph = edgepool.Graph()
    graph.output("y", graph.arg_min_max(graph.input("x", [1, 9]), "Max", 1))
    x = np.eye(9, dtype=np.float32)
    session = edgepool.Session(graph, ["opencl", "reference"])
    assert session.map({"x": x})["y"].ravel().tolist() == list(range(9))
    assert session.backends_used == {"reference"}
    verdicts = entries("verdicts")
    with pytest.raises(DeviceError, match=r"answers wrongly: every ArgReduce.*Allow another"):
        edgepool.Session(graph, "opencl").map({"x": x})
    assert entries("verdicts") == verdicts


def test_constants_that_would_hide_a_fault_do_not(miscompile):
    miscompile("return sums + x *", "return sums - x *")
    op = cases.convolution((1, 9, 8, 5), 5, 3, groups=5)
    op.inputs[1].storage.constant[:] = 0
    with pytest.raises(DeviceError, match="answers wrongly"):
        OpenCLBackend().create(op)


def test_rounding_that_a_model_magnifies_is_no_fault(entries):
    program = [("Exp", 0, 0), ("Linear", 1e6, 0.1), ("Sin", 0, 0), ("Floor", 0, 0)]
    chain = [p.Instruction(f, (i,), np.dtype("f4"), a, b) for i, (f, a, b) in enumerate(program)]
    OpenCLBackend().create(cases.op(p.Elementwise(tuple(chain)), [given(20_000)], (20_000,)))
    assert len(entries("verdicts")) == 1


ARGMAX_ON_STRUCTS = """
typedef struct { float value; int position; } State;
INLINE State start(Operands o, int pass) { return (State){o.neutral, INT_MAX}; }
INLINE State term(Operands o, int pass, float x, int at, State first) { return (State){x, at}; }
INLINE State join(Operands o, int pass, State a, State b) {
    const bool is_earlier = b.position < a.position, is_nan = b.value != b.value;
    const bool wins = a.value != a.value
        ? is_nan & is_earlier
        : is_nan | (b.value > a.value) | ((b.value == a.value) & is_earlier);
    return (State){wins ? b.value : a.value, wins ? b.position : a.position};
}
INLINE State settle(Operands o, int pass, State best) { return best; }
INLINE OUTPUT finish(Operands o, State best) { return best.position; }
"""


def test_a_right_kernel_is_trusted_only_where_the_driver_compiles_it_rightly(miscompile):
    """Mesa 25.0, on which `make test-rusticl` runs this, miscompiles that kernel once inlined."""
    miscompile(source._read("arg_reduce.cl"), ARGMAX_ON_STRUCTS)
    miscompile("INLINE static inline\n", "INLINE static inline __attribute__((always_inline))\n")
    backend, op = OpenCLBackend(), CASES["argmax of columns"]
    alone = next(v for v in variants(op, backend.hardware) if v.name == "teams of 1")
    is_faulty = backend.device.info.driver.startswith("rusticl 25.0.")
    with pytest.raises(AssertionError) if is_faulty else contextlib.nullcontext():
        check(backend, op, alone)
    assert verification.Verifier().is_right(backend, op, alone) != is_faulty


@pytest.mark.parametrize("name", LARGE)
def test_a_large_op_is_checked_on_a_small_one_with_the_same_programs(name):
    op, hardware = LARGE[name], cases.HARDWARE["mali"]
    variant = variants(op, hardware)[0]
    small = shrunk(op, lambda half: verification.counterpart(variant, half, hardware) is not None)
    sample, flats = randomised(small, np.random.default_rng(0))
    assert max(sample.output.size, *map(len, flats), sample.multiplications // 32) <= 2**19
    assert verification.counterpart(variant, sample, hardware)
    inputs = [x.over(flat) for x, flat in zip(sample.inputs, flats, strict=True)]
    assert len(np.unique(verification.expected_result(sample, inputs))) > 50


@pytest.mark.slow
@pytest.mark.parametrize("op", [*CASES.values(), *LARGE.values()], ids=[*CASES, *LARGE])
def test_no_right_kernel_is_turned_down(opencl, op):
    verifier = verification.Verifier()
    for variant in variants(op, opencl.hardware)[: 1 if opencl.device.shares_memory else 8]:
        if verification.create(opencl, op, variant):
            assert verifier.is_right(opencl, op, variant), variant.name
