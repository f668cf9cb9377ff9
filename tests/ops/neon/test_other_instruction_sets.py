"""The kernel suite on what this CPU runs besides its best, such as AVX2 on an AVX-512 machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from edgepool.ops.neon.machine import supported

KERNELS = Path(__file__).parents[1] / "kernels"


@pytest.mark.parametrize("name", [*supported()[:-1], *["avx2-fp16"] * ("avx2" in supported())])
def test_kernel_suite(name):
    # Plain AVX-512 differs from the best only in how it multiplies bytes.
    chosen = {"avx512": "neon and integer", "avx2-fp16": "neon and float16"}.get(name, "neon")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        KERNELS,
        "-k",
        chosen,
    ]
    done = subprocess.run(
        command, env={**os.environ, "EDGEPOOL_ISA": name}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]
