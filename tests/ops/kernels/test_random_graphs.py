"""All rewrites together on changing shapes, with each tensor just before an unreadable page."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest

from edgepool.ops.graph.passes import optimise
from edgepool.ops.neon.backend import NeonBackend
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.runtime.backend import BYTE
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.host import HostBackend
from edgepool.ops.runtime.program import Program
from edgepool.scheduler.importers.onnx.model import convert
from tests.ops.kernels.harness import opened
from tests.support.onnx_text import assert_close
from tests.support.random_graphs import SIZES, Bytes, Images, Tokens

pytestmark = [pytest.mark.parametrize("cpu", ["neon"]), pytest.mark.parametrize("seed", range(4))]
STALE = 0x7B
_protect = ctypes.CDLL(None).mprotect


@pytest.fixture(autouse=True)
def fenced(monkeypatch):
    margins, bind = [], Program.bind

    def allocate(backend, dtype, size, room):
        nbytes = size * dtype.itemsize
        end = -(-(nbytes + room + 64) // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
        assert not _protect(ctypes.c_void_p(pages.ctypes.data + end), mmap.PAGESIZE, 0)
        pages[:end], start = STALE, end - room - nbytes
        margins.extend([pages[start - 64 : start], pages[end - room : end]])
        return HostBackend.wrap(backend, pages[start : end - room].view(dtype))

    def bind_apart(program):
        if not isinstance(backend := program.backend, NeonBackend):
            bind(program)
        elif not program.buffers:
            program.buffers = {
                s: allocate(backend, s.dtype, s.size, 32 * (s.dtype.itemsize == 1))
                for s in program._offsets
            }
            program._scratch = allocate(backend, BYTE, program._scratch_bytes, 64)
            for workload in program.workloads:
                program._lend(workload, program.buffers)

    monkeypatch.setattr(Program, "bind", bind_apart)
    yield
    assert (np.concatenate(margins) == STALE).all()


def compare(backend, writer, tolerance, float16=False):
    graph = optimise(convert(writer.model))
    executor = Executor(replace(graph, float16=float16), [backend], opened(writer.pick(1, 3)))
    oracle = Executor(graph, ["reference"], opened(1))
    for sizes in SIZES:
        rows = [writer.row(*sizes) for _ in range(writer.pick(1, 1, 2, 5))]
        odd = writer.pick(1, 1, 1e5, np.nan, np.inf) if len(rows) > 1 else 1
        rows[0]["x"] *= np.float32(odd)
        columns = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        actual = executor.map(columns, len(rows))
        for index, row in list(enumerate(rows))[odd != 1 :]:  # An odd row spoils no other.
            for name, expected in oracle.run(row).items():
                assert_close(np.asarray(actual[name][index]), expected, tolerance)
        if odd == 1e5:
            assert all(np.isfinite(x[0]).all() for x in actual.values())


@pytest.mark.parametrize("kind", [Images, Tokens])
def test_floats(cpu, seed, kind):
    compare(cpu, kind(seed), 2e-4)


@pytest.mark.skipif(not instruction_set().has_float16, reason="this CPU has no float16")
@pytest.mark.parametrize("kind", [Images, Tokens])
def test_float16(cpu, seed, kind):
    compare(cpu, kind(seed), 0.1, float16=True)


def test_integers(cpu, seed):
    compare(cpu, Bytes(seed), 0)
