"""A kernel's key in the cache, against the files that the compiler's process really loads."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edgepool.ops.neon.jit import sources

OPS = sources._OPS
MODULES = sorted(path.stem for path in OPS.glob("neon/kernels/[!_]*.py"))
NO_KERNEL_CODE = {
    "errors.py",
    "immutable.py",
    "__init__.py",
    "neon/__init__.py",
    "compiler/__init__.py",
}

LIST_LOADED = """
import importlib, json, sys
import edgepool.ops.neon.jit.compiler
before, loaded = set(sys.modules), {}
for module in sys.argv[1:]:
    importlib.import_module(f"edgepool.ops.neon.kernels.{module}")
    ours = {name: m.__file__ for name, m in sys.modules.items() if name.startswith("edgepool.")}
    loaded[module] = list(ours.values())
    for name in ours.keys() - before:
        del sys.modules[name]
        vars(sys.modules.get(name.rpartition(".")[0], json)).pop(name.rpartition(".")[2], None)
print(json.dumps(loaded))
"""


def forget():
    sources.source_digest.cache_clear()
    sources._read.cache_clear()


@pytest.fixture(scope="module")
def loaded():
    command = [sys.executable, "-c", LIST_LOADED, *MODULES]
    listed = subprocess.check_output(command, env={**os.environ, "EDGEPOOL_COMPILE_FOR": "neon"})
    return {
        module: {str(Path(file).resolve().relative_to(OPS.resolve())) for file in files}
        for module, files in json.loads(listed).items()
    }


@pytest.fixture
def key_after_editing(tmp_path, monkeypatch):
    """Adds a line to a file in a copy of the source, and gives a module's key."""
    for folder in ("neon", "compiler"):
        shutil.copytree(OPS / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(sources, "_OPS", tmp_path)

    def key(module, file, line="edited = 1"):
        with open(tmp_path / file, "a") as source:
            print(line, file=source)
        forget()
        return sources.source_digest(module)

    yield key
    forget()


@pytest.mark.parametrize("module", MODULES)
def test_an_edit_to_any_file_that_the_compiler_loads_changes_the_key(
    module, loaded, key_after_editing
):
    assert {f"neon/kernels/{module}.py", "neon/machine.py"} <= loaded[module]
    for file in loaded[module] - NO_KERNEL_CODE:
        assert key_after_editing(module, file) != key_after_editing(module, file), file


@pytest.mark.parametrize(
    "line",
    [
        "from edgepool.ops.neon.kernels import fresh",
        "from edgepool.ops.neon.kernels import (\n    fresh as other,\n)",
        "import edgepool.ops.neon.kernels.fresh",
        "def late():\n    from .fresh import thing",
    ],
)
def test_every_form_of_import_is_followed(line, key_after_editing):
    fresh = "neon/kernels/fresh.py"
    assert key_after_editing("team", fresh) == key_after_editing("team", fresh)
    key_after_editing("team", "neon/kernels/tiling.py", line)
    assert key_after_editing("team", fresh) != key_after_editing("team", fresh)


@pytest.mark.parametrize("file", ["neon/kernels/pooling.py", "neon/workloads/gemm.py"])
def test_an_edit_elsewhere_keeps_the_key(file, key_after_editing):
    assert key_after_editing("microkernel", file) == key_after_editing("microkernel", file)
