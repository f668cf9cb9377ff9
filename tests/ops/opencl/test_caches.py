"""Binaries and tuning are kept on disk, by default."""

import json

import pytest

from edgepool.ops.cache import read_entry, write_entry
from edgepool.ops.opencl.backend import OpenCLBackend
from edgepool.ops.opencl.workloads import variants
from tests.ops.opencl.cases import CASES, convolution
from tests.ops.opencl.running import check


def large(images=8):
    return convolution((images, 48, 48, 32), 32, 3, groups=32, pad=1)


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Gives an empty cache, and a function that lists its entries of one kind with their ages."""
    monkeypatch.setenv("EDGEPOOL_CACHE", str(tmp_path))
    monkeypatch.setenv("EDGEPOOL_OPENCL_TUNING", "500")
    return lambda kind: {x: x.stat().st_mtime_ns for x in tmp_path.glob(f"opencl/*/{kind}/*")}


def test_a_warm_cache_builds_and_tunes_nothing(entries):
    chosen = OpenCLBackend().create(large()).variant.name
    kept = entries("*")
    assert all(map(entries, ["binaries", "tuning", "selftest"]))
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


def test_damaged_entries_are_made_again(entries):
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
