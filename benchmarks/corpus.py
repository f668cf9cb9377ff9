"""Rows a second through `Session.map` on one thread, beside each model's own runtime.

    python -m benchmarks.corpus [--data FOLDER] [--profile] [NAME...]

The peer takes its rows one at a time or, for an ONNX model with an open batch, in whichever of a
few batch sizes is fastest.
"""

import argparse
import collections
import os
import statistics
from pathlib import Path

import numpy as np

import edgepool
from benchmarks.models import model_path
from benchmarks.runtimes import at_its_best, corpus_inputs, in_batches, own_runtime, sample_rows
from benchmarks.timing import alternate, seconds

ROUND_SECONDS = 0.06
SLOW_ROW_SECONDS = 0.2
MOST_ROWS = 1024
PEER_BATCHES = (1, 8, 64)


def speech(rows):
    """Its state is not a row, so each row is one whole call."""
    chunk = np.random.default_rng(0).standard_normal((1, 576), np.float32)
    return [
        {"input": chunk, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    ] * rows


def sentences(rows):
    tokens = np.random.default_rng(0).integers(1000, 9000, (rows, 64))
    return {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}


def models(data):
    """Each model's name and path, with a function that gives so many rows for it."""
    for path, ports in corpus_inputs(data).items():
        if len(ports) > 1:
            yield path.name, path, speech
        else:
            yield (
                path.name,
                path,
                lambda n, port=ports[0]: {port["name"]: sample_rows(data, port, n)},
            )
    yield "minilm_int8", model_path("minilm_int8"), sentences


def compare(name, path, make_rows, rounds, profile):
    session, peer = edgepool.Session(path, "neon", threads=1), own_runtime(path)
    (first,) = in_batches(make_rows(1), 1)
    once = min(seconds(lambda: peer(first)) for _ in range(3))
    count = int(np.clip(ROUND_SECONDS / once, 2 if once > SLOW_ROW_SECONDS else 8, MOST_ROWS))
    rows = make_rows(count)

    def ours(profiler=None):
        if isinstance(rows, list):
            return [session.run(call, profiler) for call in rows]
        return session.map(rows, profiler)

    is_open = path.suffix == ".onnx" and not isinstance(session.inputs[0].dims[0], int)
    _, theirs = at_its_best(peer, rows, PEER_BATCHES if is_open else [1])
    result = alternate(ours, theirs, rounds)
    rates = f"{count / result.ours:,.1f} | {count / result.peer:,.1f}"
    print(f"| {name} | {rates} | {result.ratio:.2f} |", flush=True)
    if profile:
        show_profile(ours, count)
    return result.ratio


def show_profile(run, count):
    events = []
    run(events.append)
    for key, shown in ((lambda e: e.kind, 8), (lambda e: f"{e.kind} {e.id[-50:]}", 8)):
        totals = collections.Counter()
        for event in events:
            totals[key(event)] += event.seconds
        for name, total in totals.most_common(shown):
            print(f"    {total / count * 1e6:10.1f} µs a row  {name}")


def compare_all(description, models):
    """Prints a line for each model that the command line asks for, and gives the ratios by name."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help="only models with one of these in their name")
    parser.add_argument("--data", type=Path, default=os.environ.get("EDGEPOOL_TEST_DATA"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true", help="show where the time goes")
    options = parser.parse_args()
    if options.data is None:
        parser.error("give --data, or set EDGEPOOL_TEST_DATA, to the folder that holds corpus/")
    print("| Model | edgepool, rows/s | Own runtime, rows/s | Ratio |\n|---|--:|--:|--:|")
    return {
        name: compare(name, path, make_rows, options.rounds, options.profile)
        for name, path, make_rows in models(options.data)
        if not options.names or any(part in name for part in options.names)
    }


def main():
    ratios = compare_all(__doc__, models)
    if corpus := [ratio for name, ratio in ratios.items() if name != "minilm_int8"]:
        mean = statistics.geometric_mean(corpus)
        print(f"\nGeometric mean of {len(corpus)} corpus models: {mean:.2f}")


if __name__ == "__main__":
    main()
