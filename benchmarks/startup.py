"""Whole commands on one row: from an empty cache, from a warm one, and on a model not seen yet."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.models import model_path
from benchmarks.timing import seconds

EDGEPOOL = Path(sys.executable).with_name("edgepool")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = {**os.environ, "EDGEPOOL_CACHE": str(folder / "cache")}
        np.save(folder / "row.npy", np.zeros((1, 3, 224, 224), np.float32))

        def timed(*arguments):
            command = [EDGEPOOL, *arguments]
            options = {"env": environment, "cwd": folder, "capture_output": True, "check": True}
            return seconds(lambda: subprocess.run(command, **options))

        def run(model):
            return timed("run", model_path(model), "row.npy", "-o", "out.npz", "--overwrite")

        def report(label, measure, rounds=1):
            before = len(list(folder.glob("cache/neon/*/*")))
            taken = statistics.median(measure() for _ in range(rounds))
            compiled = len(list(folder.glob("cache/neon/*/*"))) - before
            print(f"| {label} | {taken:.2f} | {compiled} |", flush=True)

        print("| Command | Seconds | Kernels compiled |\n|---|---|---|")
        report(
            "MobileNetV2 and ResNet-18, empty cache", lambda: run("mobilenet_v2") + run("resnet18")
        )
        report("MobileNetV2, warm", lambda: run("mobilenet_v2"), 5)
        report("ResNet-18, warm", lambda: run("resnet18"), 5)
        report("ResNet-50, not seen before", lambda: run("resnet50"))
        report("`edgepool --help`", lambda: timed("--help"), 9)


if __name__ == "__main__":
    main()
