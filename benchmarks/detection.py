"""128 photos to boxes on one core: the whole command beside a plain loop, and their results.

    python -m benchmarks.detection [--rounds N] [--only float32|int8] [-- OPTIONS OF edgepool run]

The loop runs on ONNX Runtime or LiteRT. The photos are 64 of COCO's, each twice. The loop ignores
colour profiles, so the two see the same pixels only of the photos that are in sRGB.
"""

import argparse
import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import job_inputs
from benchmarks.commands import RUN, keep_to_one_core, race
from edgepool.ops.rows.colours import rgb_profile

MODELS = {"float32": "yolo11n.onnx", "int8": "yolo11n_int8.tflite"}
CONFIDENT, SAME_BOX = 0.5, 0.9

Boxes = Sequence[np.ndarray]
"""For each photo, a line for each object, best first: class, score, left, top, right, bottom."""


def found(path: Path) -> Boxes:
    records = map(json.loads, path.read_text().splitlines())
    lines = ([[x["index"], x["score"], *x["box"]] for x in record["objects"]] for record in records)
    return [np.reshape(own, (-1, 6)) for own in lines]


def labelled(photo: Path) -> np.ndarray:
    text = (photo.parents[1] / "boxes" / f"{photo.stem}.txt").read_text()
    lines = np.array(text.split(), float).reshape(-1, 5)
    centres, reaches = lines[:, 1:3], lines[:, 3:] / 2
    corners = np.hstack([centres - reaches, centres + reaches]) * (Image.open(photo).size * 2)
    return np.column_stack([lines[:, 0], np.ones(len(lines)), corners])


def overlaps(line: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The intersection over union with each of the others that has the same class."""
    sides = np.minimum(line[4:], others[:, 4:]) - np.maximum(line[2:4], others[:, 2:4])
    shared = sides.clip(0).prod(axis=1)
    areas = (line[4:] - line[2:4]).prod() + (others[:, 4:] - others[:, 2:4]).prod(axis=1)
    return shared / (areas - shared) * (others[:, 0] == line[0])


def mean_average_precision(boxes: Boxes, truth: Boxes) -> float:
    """As COCO defines it: over the classes, 101 recalls, and overlaps from 0.5 to 0.95."""
    lines, true_classes, precisions = np.concatenate(boxes), np.concatenate(truth)[:, 0], []
    order = np.argsort(-lines[:, 1], kind="stable")
    for least in np.linspace(0.5, 0.95, 10):
        pairs = zip(boxes, truth, strict=True)
        are_hits = np.concatenate([hits(own, true, least) for own, true in pairs])[order]
        for index, count in zip(*np.unique(true_classes, return_counts=True), strict=True):
            right = np.cumsum(are_hits[lines[order, 0] == index])
            precision = np.append(right / np.arange(1, len(right) + 1), 0)
            best_later = np.maximum.accumulate(precision[::-1])[::-1]
            precisions.append(best_later[np.searchsorted(right / count, np.linspace(0, 1, 101))])
    return float(np.mean(precisions))


def hits(own: np.ndarray, true: np.ndarray, least: float) -> np.ndarray:
    """Whether each box takes a true one that no better box has taken."""
    are_hits = np.zeros(len(own), bool)
    for place, line in enumerate(own):
        if (shared := overlaps(line, true)).max(initial=0) >= least:
            are_hits[place], true = True, np.delete(true, shared.argmax(), axis=0)
    return are_hits


def share_matched(ours: Boxes, theirs: Boxes) -> float:
    pairs = zip(ours, theirs, strict=True)
    matches = [hits(other[other[:, 1] >= CONFIDENT], own, SAME_BOX) for own, other in pairs]
    return float(np.concatenate(matches).mean())


def agreement(ours: Boxes, theirs: Boxes, truth: Boxes) -> str:
    own, other = (mean_average_precision(boxes, truth) for boxes in (ours, theirs))
    share = share_matched(ours, theirs)
    return f"mAP {own:.4f}, loop {other:.4f}; {share:.1%} of its confident boxes are found"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()
    keep_to_one_core()
    data = Path(os.environ["EDGEPOOL_TEST_DATA"], "jobs")
    originals = sorted((data / "coco/photos").iterdir()) * 2
    truth = list(map(labelled, originals))
    are_srgb = [not rgb_profile(Image.open(photo)) for photo in originals]
    with tempfile.TemporaryDirectory() as folder:
        (photos := Path(folder, "photos")).mkdir()
        for number, photo in enumerate(originals):
            shutil.copy(photo, photos / f"{number:03}.jpg")
        outputs = Path(folder, "ours.jsonl"), Path(folder, "loop.jsonl")
        for name in arguments.only:
            job = data / "models" / MODELS[name], photos
            ours = [*RUN, *job, "--detect", "-o", outputs[0], *arguments.options]
            loop = [sys.executable, job_inputs.tool("plain_jobs.py"), "detect", *job, outputs[1]]
            times = race(ours, loop, arguments.rounds)
            print(f"{name}: {times.ours:.2f} s, loop {times.peer:.2f} s, {times.ratio:.2f} x")
            results = *map(found, outputs), truth
            print(f"  All photos: {agreement(*results)}")
            in_srgb = (list(itertools.compress(boxes, are_srgb)) for boxes in results)
            print(f"  The {sum(are_srgb)} in sRGB: {agreement(*in_srgb)}")


if __name__ == "__main__":
    main()
