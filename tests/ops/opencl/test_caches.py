"""Binaries, verdicts and tuning are kept on disk, by default."""

import json

import pytest

from edgepool.ops.cache import read_entry, write_entry
from edgepool.ops.opencl import verification
from edgepool.ops.opencl.backend import OpenCLBackend
from edgepool.ops.opencl.codegen import source
from edgepool.ops.opencl.workloads import variants
from tests.ops.opencl.cases import CASES, convolution
from tests.ops.opencl.running import check


def large(images=8):
    return convolution((images, 48, 48, 32), 32, 3, groups=32, pad=1)


def test_a_warm_cache_builds_and_tunes_nothing(entries):
    chosen = OpenCLBackend().create(large()).variant.name
    kept = entries("*")
    assert all(map(entries, ["binaries", "tuning", "verdicts"]))
    backend = OpenCLBackend()
    again = backend.create(large())
    assert (again.variant.name, entries("*")) == (chosen, kept)
    check(backend, again.op, again.variant)


def test_the_stored_choice_is_used_also_for_a_batch_of_a_like_size(entries):
    backend = OpenCLBackend()
    backend.create(large())
    (entry,) = entries("tuning")
    last = variants(large(), backend.device.hardware)[-1].name
    write_entry(entry, json.dumps([last, None]).encode())
    assert backend.create(large(images=9)).variant.name == last


def test_tuning_cut_short_goes_on_only_with_a_larger_budget(entries, monkeypatch):
    monkeypatch.setenv("EDGEPOOL_OPENCL_TUNING", "0")
    backend = OpenCLBackend()
    default = variants(large(), backend.device.hardware)[0].name
    assert backend.create(large()).variant.name == default
    (entry,) = kept = entries("tuning")
    assert json.loads(read_entry(entry)) == [default, 0]
    OpenCLBackend().create(large())
    assert entries("tuning") == kept
    monkeypatch.setenv("EDGEPOOL_OPENCL_TUNING", "500")
    OpenCLBackend().create(large())
    assert json.loads(read_entry(entry))[1] is None


def test_damaged_entries_are_made_again(entries, monkeypatch):
    monkeypatch.setenv("EDGEPOOL_OPENCL_TUNING", "0")  # Timing decides which rivals get a verdict.
    OpenCLBackend().create(large())
    for entry in entries("*"):
        entry.write_bytes(entry.read_bytes()[:-3])
    backend = OpenCLBackend()
    again = backend.create(large())
    check(backend, again.op, again.variant)
    assert all(map(read_entry, entries("*")))


def test_a_binary_that_the_driver_turns_down_is_built_again(entries):
    op = CASES["gather"]
    OpenCLBackend().create(op)
    for entry in entries("binaries"):
        write_entry(entry, b"from another driver")
    backend = OpenCLBackend()
    check(backend, op, backend.create(op).variant)


def test_other_sizes_need_no_other_program(entries):
    backend = OpenCLBackend()
    backend.create(convolution((1, 9, 9, 8), 12, 3))
    built = entries("binaries")
    backend.create(convolution((3, 7, 10, 8), 12, 2, residual=True, stride=2, pad=1))
    assert entries("binaries") == built


def test_another_release_asks_for_a_new_verdict(entries, monkeypatch):
    OpenCLBackend().create(CASES["gather"])
    monkeypatch.setattr(verification, "RELEASE", "another")
    OpenCLBackend().create(CASES["gather"])
    assert (len(entries("verdicts")), len(entries("binaries"))) == (2, 1)


def test_an_edited_kernel_is_built_and_checked_again(entries, monkeypatch):
    OpenCLBackend().create(CASES["gather"])
    read = source._read
    monkeypatch.setattr(source, "_read", lambda name: read(name) + "\n" * (name == "gather.cl"))
    OpenCLBackend().create(CASES["gather"])
    assert (len(entries("verdicts")), len(entries("binaries"))) == (2, 2)


@pytest.mark.parametrize("first", ["", "import pyopencl"])
def test_pyopencl_keeps_no_binaries_and_so_takes_no_lock(python, tmp_path, first):
    """It has a cache of binaries for any driver that it does not know, as on a board."""
    script = f"""
{first}
from edgepool.ops.opencl.backend import OpenCLBackend
from tests.ops.opencl.cases import CASES
backend = OpenCLBackend()
import pyopencl.characterize
pyopencl.characterize.has_src_build_cache = lambda device: None
backend.create(CASES["gather"])
"""
    home = tmp_path / "home"
    python("-c", script, XDG_CACHE_HOME=home, EDGEPOOL_CACHE=tmp_path, PYOPENCL_NO_CACHE=0)
    assert list(tmp_path.glob("opencl/*/binaries/*"))
    assert not list(home.glob("pyopencl"))
    assert first or not list(home.glob("pytools"))
