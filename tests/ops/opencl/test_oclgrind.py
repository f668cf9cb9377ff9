"""Kernels under a simulator that has a small GPU's limits, and reports races and stray accesses."""

import pytest

from tests.ops.opencl.cases import CASES

SAMPLE = [
    *("convolution", "quantised product", "batched product", "depthwise", "attention"),
    *("l2 pooling", "integer mean", "log softmax", "join", "gather", "scatter of sums", "largest"),
    *("tiled attention", "dot products"),
]
RACE = """
import pyopencl as cl
context = cl.create_some_context(interactive=False)
program = cl.Program(context, "kernel void race(global int *x) { *x = get_global_id(0); }").build()
with cl.CommandQueue(context) as queue:
    program.race(queue, (4,), None, cl.Buffer(context, cl.mem_flags.READ_WRITE, 4))
"""


@pytest.fixture
def findings(python, tmp_path):
    """What Oclgrind logs while Python runs. It exits with 0 whatever it finds."""

    def run(*arguments):
        log = tmp_path / "findings.txt"
        limits = "--max-wgsize", "256", "--local-mem-size", "32768"
        # At its default level, its compiler makes 128-bit integers that it cannot simulate.
        limits += "--build-options", "-O2"
        oclgrind = "oclgrind", "--data-races", "--uniform-writes", *limits, "--log", log
        return python(*arguments, under=oclgrind, PYOPENCL_NO_CACHE=1).stdout, log.read_text()

    return run


def test_a_race_is_found(findings):
    assert "race" in findings("-c", RACE)[1]


def test_a_sample_is_clean(findings):
    assert findings("-m", "tests.ops.opencl.running", "first", *SAMPLE) == (
        "Oclgrind Simulator\n",
        "",
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_variant_is_clean(findings, name):
    assert findings("-m", "tests.ops.opencl.running", "all", name) == ("Oclgrind Simulator\n", "")
