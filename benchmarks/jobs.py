"""Whole jobs, each a command from start to end, beside the tools that people use today.

    python -m benchmarks.jobs JOB --peers PYTHON [--only RUNNER...] [--rows N] [--memory]

PYTHON is an environment with onnxruntime, pillow, pandas, skl2onnx, ray[data], dask[distributed]
and sentence-transformers.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks import job_inputs
from benchmarks.commands import RUN, SCRIPTS, Command, cost, peak_of_all_processes
from benchmarks.models import model_path
from edgepool.scheduler.options import flag

ROWS = {"mobilenet_v2": 2000, "resnet18": 2000, "camera": 200, "sentences": 20_000, "table": 10**6}
ROWS["forest"] = ROWS["table"]


@dataclass(frozen=True)
class Job:
    """`peers` are commands, less their Python before and their output after."""

    model: Path
    inputs: Path
    options: Mapping[str, str | int]
    suffix: str
    peers: Mapping[str, Command]


def job_named(name: str, rows: int, peer_python: str) -> Job:
    if name == "sentences":
        tokenizer = hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
        patterns = ["*.json", "*.txt", "model.safetensors"]
        original = snapshot_download(
            "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=patterns
        )
        texts = job_inputs.sentences(rows)
        options = {"embed": "mean", "tokenizer": tokenizer, "max_tokens": 256}
        peer = {"sentence-transformers": [SCRIPTS, "sentence_transformers", original, texts]}
        return Job(model_path("minilm"), texts, options, ".npz", peer)
    if name == "forest":
        model, table = job_inputs.forest(peer_python), job_inputs.table(rows)
        return Job(model, table, {}, ".npz", {"pandas": [SCRIPTS, "pandas_forest", model, table]})
    if name == "table":
        model, table = job_inputs.perceptron(), job_inputs.table(rows)
        return Job(model, table, {}, ".npz", {"pandas": [SCRIPTS, "pandas", model, table]})
    model = model_path("mobilenet_v2" if name == "camera" else name)
    folder = job_inputs.photos(rows, "4000x3000" if name == "camera" else "500x375")
    script = job_inputs.tool("peer_job.py")
    peers = {engine: [script, engine, model, folder] for engine in ("pool", "dask", "ray")}
    return Job(model, folder, {"preprocess": "imagenet", "top_k": 5}, ".jsonl", peers)


def commands(job: Job, peer_python: str, folder: Path) -> dict[str, tuple[Command, Path]]:
    """Each runner's command, and the file that it writes."""
    flags = [f"{flag(name)}={value}" for name, value in job.options.items()]
    run = [*RUN, job.model, job.inputs, *flags]
    starts = {"workers": [*run, "--workers=2", "-o"], "in-process": [*run, "-o"]}
    starts |= {name: [peer_python, *command] for name, command in job.peers.items()}
    outputs = {name: folder / f"{name}{job.suffix}" for name in starts}
    found = {name: ([*start, outputs[name]], outputs[name]) for name, start in starts.items()}
    arguments = job.model, job.inputs, (out := folder / "submit.npz"), json.dumps(job.options)
    return found | {"submit": ([sys.executable, SCRIPTS, "submit", *arguments], out)}


def results(path: Path) -> np.ndarray:
    """Each photo's top class, or each row's values."""
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return arrays["top_index"][:, 0] if "top_index" in arrays else arrays[arrays.files[0]]
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    rows.sort(key=lambda row: row.get("id") or row["file"])
    return np.array([row["top"][0]["index"] if "top" in row else row["top5"][0] for row in rows])


def agreement(ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.ndim == 1:
        return f"{np.mean(ours == theirs):.2%} of top classes agree"
    return f"differs by {np.abs(ours - theirs).max() / np.abs(theirs).max():.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=ROWS)
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--only", nargs="+", metavar="RUNNER", help="the first is the baseline")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    job = job_named(arguments.job, arguments.rows or ROWS[arguments.job], arguments.peers)
    measure = peak_of_all_processes if arguments.memory else lambda command: cost(command).seconds
    with tempfile.TemporaryDirectory() as folder:
        known = commands(job, arguments.peers, Path(folder))
        runners = {name: known[name] for name in arguments.only or known}
        rounds = [
            {name: measure(command) for name, (command, _) in runners.items()}
            for _ in range(arguments.rounds)
        ]
        first, unit = next(iter(runners)), "MB" if arguments.memory else "s"
        for name, (_, out) in runners.items():
            figure = statistics.median(round[name] for round in rounds)
            ratio = statistics.median(round[name] / round[first] for round in rounds)
            same = agreement(results(runners[first][1]), results(out))
            print(
                f"{arguments.job:13}{name:22}{figure:8.2f} {unit}  {ratio:5.2f} x {first}  {same}"
            )


if __name__ == "__main__":
    main()
