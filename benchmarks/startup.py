"""Whole commands on one core: time and peak memory beside a plain loop, and a model's first run.

`texts` and `pairs` need EDGEPOOL_TEST_DATA, and a tokenizer.json beside a model that --model names.
"""

import argparse
import csv
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.commands import RUN, SCRIPTS, Cost, cost, keep_to_one_core

OURS = [*RUN, "-o", "ours.npz"]
DATA = Path(os.environ.get("EDGEPOOL_TEST_DATA", "")).absolute()
QUERY = "Why was my card declined?"
PATHS = """
import sys, huggingface_hub, benchmarks.models
print(benchmarks.models.model_path(sys.argv[1]) if sys.argv[1] != "tokenizer" else
    huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
"""


def path_of(name):
    """Found by a child, since the peak memory of each later one starts from this process's."""
    return Path(subprocess.check_output([sys.executable, "-c", PATHS, name], text=True).strip())


def compare(label, ours, peer, folder, rounds):
    """The peer writes peer.npz. The first run, which fills the cache, is not counted."""
    cost([*ours, "--limit", "100"], folder)
    runs = [(cost(ours, folder), cost(peer, folder)) for _ in range(rounds)]
    a, b = (Cost(*np.median(side, axis=0)) for side in zip(*runs, strict=True))
    speed, cpu_speed, memory = np.median([np.divide(y, x) for x, y in runs], axis=0)
    with np.load(folder / "ours.npz") as own, np.load(folder / "peer.npz") as other:
        error = max(np.abs(own[k] - other[k]).max() / np.abs(other[k]).max() for k in other)
    print(
        f"| {label} | {a.seconds:.2f} | {b.seconds:.2f} | {speed:.2f} | {cpu_speed:.2f} "
        f"| {a.megabytes:.0f} | {b.megabytes:.0f} | {1 / memory:.2f} | {error:.0e} |",
        flush=True,
    )


def texts(model, arguments, folder):
    own = model or folder / "minilm.onnx"
    if not model:
        own.symlink_to(path_of("minilm"))
        (folder / "tokenizer.json").symlink_to(path_of("tokenizer"))
    count = _write_texts(arguments, folder)
    ours = [*OURS, own, "texts.csv", "--column", "text", "--embed", "mean"]
    peer = [sys.executable, DATA / "tools/plain_jobs.py", "embed", own, "texts.csv", "peer.npz"]
    compare(f"{count:,} texts, {_name(own)}", ours, peer, folder, arguments.rounds)


def pairs(model, arguments, folder):
    """`model` is a reranker."""
    count = _write_texts(arguments, folder)
    ours = [*OURS, model, "texts.csv", "--column", "query", "--column", "text"]
    peer = [sys.executable, SCRIPTS, "rerank_loop", model, "texts.csv", "peer.npz"]
    compare(f"{count:,} pairs, {_name(model)}", ours, peer, folder, arguments.rounds)


def _write_texts(arguments, folder):
    with (DATA / "jobs/texts/banking77.csv").open(newline="") as table:
        rows = list(itertools.islice(csv.DictReader(table), arguments.rows or 100))
    with (folder / "texts.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("query", "text"), *((QUERY, row["text"]) for row in rows)])
    return len(rows)


def images(model, arguments, folder):
    model, count, side = model or path_of("resnet50"), arguments.rows or 16, arguments.side
    rows = np.lib.format.open_memmap(folder / "rows.npy", "w+", np.float32, (count, 3, side, side))
    for index in range(count):
        rows[index] = np.random.default_rng(index).random(rows.shape[1:], np.float32)
    del rows
    peer = [sys.executable, SCRIPTS, "row_loop", model, "rows.npy", "peer.npz"]
    label = f"{count} images, {_name(model)}"
    compare(label, [*OURS, model, "rows.npy"], peer, folder, arguments.rounds)


def first_runs(folder):
    """On all cores."""
    np.save(folder / "row.npy", np.zeros((1, 3, 224, 224), np.float32))
    (folder / "text.txt").write_text("One short text.")
    text = ["text.txt", "--embed", "mean", "--tokenizer", path_of("tokenizer")]
    jobs = {"mobilenet_v2": ["row.npy"], "resnet18": ["row.npy"], "minilm": text}
    print("| One row | Empty cache, s | Kernels | With kernels, s | Warm, s |\n" + "|---" * 5 + "|")
    for name, given in {**jobs, "minilm_int8": text}.items():
        command, cache = [*OURS, path_of(name), *given], folder / name

        def timed(command=command, cache=cache):
            return cost(command, folder, EDGEPOOL_CACHE=str(cache)).seconds

        empty, kernels = timed(), len(list(cache.glob("neon/*/*")))
        for area in set(cache.iterdir()) - {cache / "neon"}:
            area.rename(folder / f"{name} {area.name}")
        imported, warm = timed(), statistics.median(timed() for _ in range(3))
        print(f"| {name} | {empty:.1f} | {kernels} | {imported:.2f} | {warm:.2f} |", flush=True)
    helps = [cost([*RUN[:3], "--help"], folder).seconds for _ in range(5)]
    print(f"\n`edgepool --help` takes {statistics.median(helps):.2f} s.")


def _name(model):
    return model.parent.name if model.stem == "model" else model.stem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("texts", "pairs", "images", "first"))
    parser.add_argument("--model", type=Path, nargs="+", default=[None], help="ONNX files, or vit")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--side", type=int, default=224, help="of an image")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.job == "pairs" and not arguments.model[0]:
        parser.error("pairs needs a reranker as --model")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.job == "first":
            first_runs(Path(folder))
            return
        keep_to_one_core()
        print("| Job | s | Loop, s | Speed | By CPU time | MB | Loop, MB | Memory | Error |")
        print("|---" * 9 + "|")
        for model in arguments.model:
            job = {"texts": texts, "pairs": pairs, "images": images}[arguments.job]
            job(
                model and (model.absolute() if model.suffix else path_of(str(model))),
                arguments,
                Path(folder),
            )


if __name__ == "__main__":
    main()
