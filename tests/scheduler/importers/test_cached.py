"""Models in the cache: a warm start does little, and no entry ever gives a wrong value."""

import gc
import os
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest
from onnx import numpy_helper

import edgepool
from edgepool.ops import cache, mapped, stamps
from edgepool.ops.graph import stored
from edgepool.ops.neon.workloads.packing import Form
from edgepool.scheduler import importers
from edgepool.scheduler.importers import cached

WIDTH = 256
X = np.random.default_rng(0).standard_normal((3, WIDTH), np.float32)
PROGRAM = """
import sys, numpy as np, edgepool
print(edgepool.Session(sys.argv[1], "neon").run({"x": np.ones((3, 256), "f")})["y"].sum())
print(*sys.modules)
"""


def weights(seed):
    return np.random.default_rng(seed).standard_normal((WIDTH, WIDTH), np.float32)


def save(path, seed=0, external=False):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        product (float[rows, {WIDTH}] x) => (float[rows, {WIDTH}] y) {{ y = MatMul(x, w) }}"""
    )
    model.graph.initializer.append(numpy_helper.from_array(weights(seed), "w"))
    onnx.save(model, path, save_as_external_data=external, location="weights.bin")
    return path


def check(path, seed=0):
    session = edgepool.Session(path, "neon", 1)
    np.testing.assert_allclose(session.run({"x": X})["y"], X @ weights(seed), atol=1e-3)
    return session


def edit(path, change):
    """In place, with the modification time put back."""
    before, content = path.stat(), change(path.read_bytes())
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache but for the kernels, which trusts the stamps of files that are new."""
    check(save(tmp_path / "first.onnx"))
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "neon").symlink_to(cache.cache_folder() / "neon")
    monkeypatch.setenv("EDGEPOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(stamps, "SETTLING_SECONDS", 0)
    return tmp_path / "cache" / cache.MODELS


@pytest.fixture
def model(tmp_path, folder):
    return save(tmp_path / "model.onnx")


def test_a_warm_start_parses_hashes_and_packs_nothing(model, monkeypatch):
    check(model)
    for owner, name in [
        (importers, "load_model"),
        (stamps.hashlib, "file_digest"),
        (mapped, "_checked"),
        (Form, "pack"),
    ]:
        monkeypatch.setattr(owner, name, None)
    check(model)


def test_only_the_packed_weights_are_in_memory(model, folder):
    def resident():
        maps = psutil.Process().memory_maps()
        return {m.path.rpartition("/")[2]: m.rss for m in maps if m.path.startswith(str(folder))}

    session = check(model)
    sizes = resident()
    assert sizes.pop("graph") < weights(0).nbytes / 2 < sum(sizes.values())
    del session
    gc.collect()
    assert not resident()


@pytest.mark.parametrize("external", [False, True])
def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path, folder, external):
    check(model := save(tmp_path / "model.onnx", external=external))
    file = tmp_path / "weights.bin" if external else model
    edit(file, lambda content: content.replace(weights(0).tobytes(), weights(1).tobytes()))
    check(model, seed=1)


def test_an_edit_through_a_mapping_that_stays_open_is_noticed(tmp_path, folder):
    model = save(tmp_path / "model.onnx", external=True)
    values = np.memmap(tmp_path / "weights.bin", np.float32, shape=(WIDTH, WIDTH))
    for seed in (1, 2):
        values[:] = weights(seed)
        check(model, seed)


def test_a_model_that_changes_as_it_is_read_is_not_kept(model, monkeypatch):
    load = importers.load_model
    with monkeypatch.context() as patch:
        patch.setattr(importers, "load_model", lambda path: load(save(path, seed=1)))
        check(model, seed=1)
    check(save(model, seed=0))


DAMAGE = {
    "emptied": lambda content: b"",
    "cut": lambda content: content[:-20],
    "zeroed": lambda content: bytes(len(content)),
    "changed": lambda content: content[:40] + b"\x7f\x7f\x7f\x7f" + content[44:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["*/graph", f"*/{'?' * 32}", "*/*.checked", "../file-facts/*"])
def test_a_damaged_entry_is_made_again(model, folder, pattern, damage, monkeypatch):
    check(model)
    entries = list(folder.glob(pattern))
    assert entries
    for entry in entries:
        edit(entry, DAMAGE[damage])
    check(model)
    monkeypatch.setattr(importers, "load_model", None)
    monkeypatch.setattr(Form, "pack", None)
    check(model)


def test_an_entry_under_another_models_name_is_not_used(tmp_path, model, folder):
    check(model), check(other := save(tmp_path / "other.onnx", seed=1), seed=1)
    a, b = folder.iterdir()
    a.rename(folder / "spare"), b.rename(a), (folder / "spare").rename(b)
    check(model), check(other, seed=1)


def test_entries_are_checked_again_after_a_boot(model, monkeypatch):
    check(model)
    read, checked = [], mapped._checked
    monkeypatch.setattr(stamps, "_boot", lambda: "another")
    monkeypatch.setattr(mapped, "_checked", lambda *given: read.append(1) or checked(*given))
    check(model), check(model)
    assert len(read) == 2


@pytest.mark.parametrize(("module", "name"), [(stored, "RELEASE"), (cached, "_IMPORTERS")])
def test_another_release_has_entries_of_its_own(model, folder, module, name, monkeypatch):
    check(model)
    monkeypatch.setattr(module, name, getattr(module, name)[::-1])
    check(model)
    assert len(list(folder.iterdir())) == 2


def test_the_model_used_longest_ago_goes(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(cache, "MODEL_BYTES", int(5.5 * weights(0).nbytes))
    a, b, c = (save(tmp_path / f"{seed}.onnx", seed) for seed in range(3))
    check(a), (running := check(b, 1)), check(a), check(c, 2)
    assert sum(file.stat().st_size for file in folder.glob("*/*")) <= cache.MODEL_BYTES
    assert [bool(stored.stored_graph(cached._key(x))) for x in (a, b, c)] == [True, False, True]
    np.testing.assert_allclose(running.run({"x": X[:2]})["y"], X[:2] @ weights(1), atol=1e-3)


def test_a_model_too_large_for_the_cache_runs_without_it(model, folder, monkeypatch):
    monkeypatch.setattr(cache, "MODEL_BYTES", weights(0).nbytes // 2)
    check(model)
    assert not list(folder.glob("*/*"))


def test_a_job_runs_with_a_cache_that_cannot_be_written(tmp_path, model, monkeypatch):
    monkeypatch.setenv("EDGEPOOL_CACHE", str(model / "cache"))  # This stops root too.
    np.savetxt(tmp_path / "rows.csv", X, delimiter=",")
    results = edgepool.Pipeline(model)(tmp_path / "rows.csv")
    np.testing.assert_allclose(results["y"], X @ weights(0), atol=1e-3)


def test_processes_that_start_together_agree_and_a_later_one_loads_little(model, folder):
    def start():
        return subprocess.Popen([sys.executable, "-c", PROGRAM, model], stdout=subprocess.PIPE)

    said = [process.communicate()[0].decode() for process in [start(), start(), start()]]
    later, modules = start().communicate()[0].decode().splitlines()
    assert {text.split()[0] for text in said} == {later}
    assert float(later) == pytest.approx(3 * weights(0).sum(), 1e-3)
    assert len(list(folder.glob("*/*"))) == 4
    assert not {"onnx", "llvmlite", "redis"} & set(modules.split())
