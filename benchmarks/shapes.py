"""`Session.run` beside ONNX Runtime on one thread, on shapes that neither has seen, and when small.

The photos and the detectors come from EDGEPOOL_TEST_DATA. PP-OCR's recogniser is in the `rapidocr`
wheel on PyPI.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import edgepool
from benchmarks.models import model_path
from benchmarks.runtimes import onnx_session
from benchmarks.timing import alternate

ROWS, SMALL_RUNS = 48, 2000
SMALL = """<ir_version: 8, opset_import: ["": 17]>
small (float[1, 4] x) => (float[1, 2] y) <float[4, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}> {
    product = MatMul(x, w)
    y = Relu(product)
}"""


def changing(label, model, rows):
    """The first row is not timed. Each other runs here, on the peer, and here again."""
    session, peer = edgepool.Session(model, "neon", 1), onnx_session(model)
    runs = session.run, lambda row: peer.run(None, row), session.run
    times, error = [], 0
    for row in rows:
        clock, results = [time.process_time()], []
        for run in runs:
            results.append(run(row))
            clock.append(time.process_time())
        times.append(np.diff(clock))
        for ours, theirs in zip(results[0].values(), results[1], strict=True):
            error = max(error, np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1))
    new, theirs, again = 1e3 * np.mean(times[1:], axis=0)
    print(
        f"| {label} | {new:.1f} | {theirs:.1f} | {theirs / new:.2f} | {theirs / again:.2f} "
        f"| {error:.0e} |",
        flush=True,
    )


def tokens():
    for length in np.random.default_rng(0).permutation(np.arange(8, 8 + ROWS + 1)):
        ids = np.arange(2000, 2000 + length)[np.newaxis]
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def lines():
    random = np.random.default_rng(0)
    for width in random.permutation(np.arange(100, 900))[: ROWS + 1]:
        yield {"x": random.random((1, 3, 48, width), np.float32)}


def photos(folder):
    for file in sorted(folder.iterdir())[: ROWS + 1]:
        pixels = np.asarray(Image.open(file).convert("RGB").resize((320, 320)), np.float32) / 255
        yield {"images": np.ascontiguousarray(pixels.transpose(2, 0, 1)[np.newaxis])}


def small():
    model, row = onnx.parser.parse_model(SMALL), {"x": np.ones((1, 4), np.float32)}
    graph = edgepool.Graph()
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0])
    graph.output("y", graph.fully_connected(graph.input("x", (1, 4)), weights, activation="ReLu"))
    session, peer = edgepool.Session(graph), onnx_session(model.SerializeToString())
    times = alternate(
        lambda: [session.run(row) for _ in range(SMALL_RUNS)],
        lambda: [peer.run(None, row) for _ in range(SMALL_RUNS)],
        rounds=15,
    )
    ours, theirs = (1e6 * seconds / SMALL_RUNS for seconds in times[:2])
    print(f"\nA small run takes {ours:.1f} µs, and {theirs:.1f} µs on ONNX Runtime.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recogniser", type=Path, metavar="MODEL", help="PP-OCR's")
    recogniser = parser.parse_args().recogniser
    print("| Each row a new shape | CPU ms | ONNX Runtime | Ratio | Shape seen, ratio | Error |")
    print("|---" * 6 + "|")
    changing("MiniLM, 8 to 56 tokens", model_path("minilm"), tokens())
    if recogniser:
        changing("PP-OCR, 100 to 900 pixels wide", recogniser, lines())
    if data := os.environ.get("EDGEPOOL_TEST_DATA"):
        detector, folder = (
            Path(data, "jobs/models/yolo11n_nms.onnx"),
            Path(data, "jobs/coco/photos"),
        )
        changing("YOLO11n with NMS, photos", detector, photos(folder))
    small()


if __name__ == "__main__":
    main()
