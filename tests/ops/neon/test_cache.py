"""Compiled kernels on disk."""

import os
import signal
import subprocess
import sys

import pytest

from edgepool.ops.neon.jit import library
from edgepool.ops.neon.machine import instruction_set, supported
from edgepool.ops.runtime.cores import default_threads

PROGRAM = """
import sys, numpy as np, edgepool
graph, rng = edgepool.Graph(), np.random.default_rng(0)
rows, depth = map(int, sys.argv[1:])
x, weights = rng.random((rows, depth), np.float32), rng.random((depth, 4), np.float32)
graph.output("y", graph.fully_connected(graph.input("x", x.shape), weights))
np.testing.assert_allclose(edgepool.Session(graph, "neon").run({"x": x})["y"], x @ weights, 1e-5)
assert not {"numba", "llvmlite"} & set(sys.modules)
"""


def start(cache, sizes=("3", "5"), **environment):
    environment = {**os.environ, "EDGEPOOL_CACHE": str(cache), **environment}
    command = [sys.executable, "-c", PROGRAM, *sizes]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def compiles(process):
    said = process.communicate()[1]
    assert process.returncode == 0, said
    return "Compiling kernels" in said


def entries(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Filled by two processes at once."""
    folder = tmp_path_factory.mktemp("cache")
    both = [start(folder), start(folder)]
    assert True in [compiles(process) for process in both]
    return folder


def test_a_new_shape_compiles_nothing(cache):
    assert not compiles(start(cache, ("70", "300")))
    assert {path.parent.parent.name for path in entries(cache)} == {"neon"}


def test_entries_damaged_by_a_power_cut_are_made_again(cache):
    paths = entries(cache)
    sizes = [path.stat().st_size for path in paths]
    empty, short, zeroed = paths[:3]
    empty.write_bytes(b"")
    short.write_bytes(short.read_bytes()[:-100])
    zeroed.write_bytes(zeroed.read_bytes()[:-512] + bytes(512))
    assert compiles(start(cache))
    assert [path.stat().st_size for path in entries(cache)] == sizes
    assert not compiles(start(cache))


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()  # Unlike permissions, this stops root too.
    assert compiles(start(tmp_path / "file" / "cache"))


@pytest.mark.skipif(len(supported()) < 2, reason="this CPU has one instruction set")
def test_another_instruction_set_has_entries_of_its_own(cache):
    before = entries(cache)
    assert compiles(start(cache, EDGEPOOL_ISA=supported()[0]))
    assert len(entries(cache)) == 2 * len(before)


@pytest.mark.skipif(default_threads() < 2, reason="there is one core")
def test_missing_kernels_compile_side_by_side(tmp_path):
    program = """
import psutil
from edgepool.ops.neon.jit import library
library.allow_compilers(2)
codes = [library.kernel("copying.move", size, "row", n) for size in (1, 4) for n in (0, 1, 2)]
assert not psutil.Process().children()
assert codes[0].address and len(psutil.Process().children()) == 2
"""
    environment = {**os.environ, "EDGEPOOL_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert len(entries(tmp_path)) == 6


def test_a_compiler_that_was_ended_while_idle_starts_again():
    """Ctrl-C at a prompt reaches the whole process group."""
    compiler = library.Compiler(instruction_set())
    try:
        built = compiler.build("team.run", (), "run")
        compiler._process.send_signal(signal.SIGINT)
        compiler._process.wait()
        assert len(compiler.build("team.run", (), "run")) == len(built)
    finally:
        compiler.close()


def test_a_compiler_gives_its_memory_back_after_some_kernels(monkeypatch):
    monkeypatch.setattr(library, "_KERNELS_A_LIFE", 2)
    compiler, running = library.Compiler(instruction_set()), []
    try:
        for _ in range(3):
            assert compiler.build("copying.move", (4, "row", 1), "move")
            running.append(compiler.is_running)
    finally:
        compiler.close()
    assert running == [True, False, True]
