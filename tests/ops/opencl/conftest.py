import os
import subprocess
import sys
from pathlib import Path

import pytest

from edgepool.ops.opencl.backend import OpenCLBackend


@pytest.fixture(scope="session")
def opencl():
    return OpenCLBackend()


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Gives an empty cache, and a function that lists its entries of one kind with their ages."""
    monkeypatch.setenv("EDGEPOOL_CACHE", str(tmp_path))
    monkeypatch.setenv("EDGEPOOL_OPENCL_TUNING", "500")
    return lambda kind: {x: x.stat().st_mtime_ns for x in tmp_path.glob(f"opencl/*/{kind}/*")}


@pytest.fixture
def python():
    """Runs Python in a process of its own, since a driver reads its environment only once."""

    def run(*arguments, under=(), **environment):
        done = subprocess.run(
            [*under, sys.executable, *arguments],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            cwd=Path(__file__).parents[3],
            capture_output=True,
            text=True,
            timeout=550,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
