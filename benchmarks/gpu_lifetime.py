"""How soon a classifier gives its first result on `opencl`, and whether memory stays flat.

    python -m benchmarks.gpu_lifetime [MODEL [RUNS]]

The model is MobileNetV2 by default. A card's own memory is read with nvidia-smi.
On a board it is part of the process's memory.
"""

import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import psutil

import edgepool
from benchmarks.models import model_path
from benchmarks.timing import seconds

FIRST_RESULT = """
import sys, numpy, edgepool
edgepool.Session(sys.argv[1], "opencl").run({"input": numpy.ones((1, 3, 224, 224), "float32")})
"""


def memory() -> str:
    used = f"process {psutil.Process().memory_info().rss / 2**20:.1f} MiB"
    if not shutil.which("nvidia-smi"):
        return used
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"]
    return f"{used}, card {subprocess.check_output(query, text=True).strip()}"


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else model_path("mobilenet_v2")
    runs = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000
    with tempfile.TemporaryDirectory() as cache:
        # The drivers' own caches are emptied too, or the first start would not be cold.
        folders = dict.fromkeys(["EDGEPOOL_CACHE", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"], cache)
        command, environment = [sys.executable, "-c", FIRST_RESULT, model], os.environ | folders
        for state in ("empty", "warm", "warm", "warm"):
            took = seconds(lambda: subprocess.run(command, env=environment, check=True))
            print(f"From starting Python to the first result, cache {state}: {took:.2f} s")
    session = edgepool.Session(model, "opencl")
    inputs = {"input": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    session.run(inputs)
    print(f"After one run: {memory()}")
    took = sum(seconds(lambda: session.run(inputs)) for _ in range(runs))
    print(f"After {runs:,} more, of {took / runs * 1e3:.2f} ms each: {memory()}")


if __name__ == "__main__":
    main()
