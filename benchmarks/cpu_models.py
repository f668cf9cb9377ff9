"""Whole models on `neon` beside ONNX Runtime: throughput, a single row, and two threads."""

import argparse
import functools

import numpy as np

import edgepool
from benchmarks.models import model_path
from benchmarks.runtimes import at_its_best, onnx_session
from benchmarks.timing import alternate
from edgepool.ops.neon.machine import instruction_set

CASES = {
    "resnet18": ("resnet18", 64, None),
    "resnet50": ("resnet50", 16, None),
    "mobilenet_v2": ("mobilenet_v2", 96, None),
    "minilm-32": ("minilm", 128, 32),
    "minilm-128": ("minilm", 32, 128),
    "minilm-256": ("minilm", 16, 256),
}
PEER_BATCHES = (1, 4, 16)


def rows_for(count, tokens):
    rng = np.random.default_rng(0)
    if tokens is None:
        return {"input": rng.standard_normal((count, 3, 224, 224), np.float32)}
    ids = rng.integers(1000, 30000, (count, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def throughput(session, peer, rows, rounds):
    size, run = at_its_best(functools.partial(peer.run, None), rows, PEER_BATCHES)
    (ours,), theirs = session.map(rows).values(), np.concatenate([x for (x,) in run()])
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    times = alternate(lambda: session.map(rows), run, rounds)
    rates = f"{len(ours) / times.ours:.0f} | {len(ours) / times.peer:.0f} (batch {size})"
    return f"{rates} | {times.ratio:.2f} | {error:.0e}"


def measure(case, rounds):
    name, count, tokens = CASES[case]
    path, rows, row = model_path(name), rows_for(count, tokens), rows_for(1, tokens)
    one, two = (edgepool.Session(path, ["neon"], threads) for threads in (1, 2))
    peer = onnx_session(path)
    figures = [
        alternate(lambda: one.run(row), lambda: peer.run(None, row), 5 * rounds),
        alternate(lambda: two.map(rows), lambda: one.map(rows), rounds),
        alternate(lambda: two.run(row), lambda: one.run(row), 5 * rounds),
    ]
    ratios = " | ".join(f"{figure.ratio:.2f}" for figure in figures)
    return f"| {case} | {throughput(one, peer, rows, rounds)} | {ratios} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"Instruction set: {instruction_set().name}\n")
    print(
        "| Model | Rows/s | ONNX Runtime | Ratio | Error | One row, ratio "
        "| Two threads over one | The same on one row |\n" + "|---" * 8 + "|"
    )
    for case in arguments.cases:
        print(measure(case, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
