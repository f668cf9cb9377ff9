"""Faults that users have met in other runtimes, through the command that they would type."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

CASES = Path(__file__).parent / "cases"


def command(*arguments):
    program = Path(sys.executable).with_name("edgepool")
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("case", sorted(path.name for path in CASES.iterdir() if path.is_dir()))
def test_case(case, backend, tmp_path):
    folder, out = CASES / case, tmp_path / "out.npz"
    done = command(
        "run", folder / "model.onnx", folder / "input.npy", "--backends", backend, "-o", out
    )
    assert done.returncode == 0, done.stderr
    (actual,) = (x for name, x in np.load(out).items() if name != "_ids")
    expected = np.load(folder / "expected.npy")
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)


def test_a_git_lfs_pointer_is_named(tmp_path):
    rows = CASES / "softmax_opset_11" / "input.npy"
    done = command("run", CASES / "lfs_pointer.onnx", rows, "-o", tmp_path / "out.npz")
    assert done.returncode == 2
    assert "Git LFS pointer" in " ".join(done.stderr.split())
    assert "Traceback" not in done.stderr
