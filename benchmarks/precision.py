"""What `--precision` costs in accuracy, and its speed on one core beside ONNX Runtime's.

    python -m benchmarks.precision accuracy|speed [MODEL ...] [--precision auto] [--rows N]

`accuracy` runs whole jobs on labelled photos or on texts. `speed` times the graph that such a job
chose, beside ONNX Runtime in float32 and on the model that its own quantiser makes.
"""

import argparse
import csv
import functools
import os
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import edgepool
from benchmarks import detection
from benchmarks.models import model_path
from benchmarks.runtimes import onnx_runtime
from benchmarks.timing import alternate
from edgepool.jobs.local import LocalEngine
from edgepool.jobs.narrowing import in_precision
from edgepool.jobs.opening import open_inputs
from edgepool.jobs.precision.sample import sample_of
from edgepool.jobs.precision.trials import Machine

TIMED = "mobilenet_v2", "resnet18", "resnet50", "minilm"
MODELS = *TIMED, "mobilenet_v4", "yolo11n"
TIMED_ROWS, TIMED_TOKENS = 8, 128


def job(name: str, rows: int | None) -> tuple[Path, list, dict]:
    """The model, its inputs and its options."""
    data = Path(os.environ["EDGEPOOL_TEST_DATA"], "jobs")
    if name == "minilm":
        with open(data / "texts/banking77.csv", newline="") as file:
            texts = [line[0] for line in csv.reader(file)][1:]
        tokenizer = hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
        return model_path(name), texts[:rows], {"embed": "mean", "tokenizer": tokenizer}
    if name == "yolo11n":  # Each photo twice, since `auto` measures no job of only 64.
        photos = sorted((data / "coco/photos").iterdir()) * 2
        return data / "models/yolo11n.onnx", photos[:rows], {"detect": True}
    photos = sorted((data / "imagenet").iterdir())[:rows]
    if name == "mobilenet_v4":
        return data / "models/mobilenet_v4/model.onnx", photos, {"top_k": 1}
    return model_path(name), photos, {"top_k": 1, "preprocess": "imagenet"}


def results(name: str, rows: int | None, precision: str):
    model, inputs, options = job(name, rows)
    return edgepool.Pipeline(model, precision=precision, threads=1, **options)(inputs)


def accuracy(name: str, rows: int | None, precision: str) -> str:
    inputs, both = job(name, rows)[1], [results(name, rows, x) for x in ("float32", precision)]
    if name == "minilm":
        cosines = np.sum(both[0]["embedding"] * both[1]["embedding"], axis=1)
        found = f"cosine {cosines.mean():.4f} on average, and at least {cosines.min():.4f}"
    elif name == "yolo11n":
        truth = list(map(detection.labelled, inputs))
        exact, narrow = (detection.mean_average_precision(boxes(x), truth) for x in both)
        found = f"mAP {exact:.4f} to {narrow:.4f}"
    else:
        exact, narrow = (x["top_index"][:, 0] for x in both)
        truth = [int(photo.stem) for photo in inputs]
        found = f"top-1 {np.mean(exact == truth):.1%} to {np.mean(narrow == truth):.1%}"
        found += f", {np.mean(exact == narrow):.1%} the same"
    return f"{found}\n  {both[1].precision}"


def boxes(found) -> list[np.ndarray]:
    lines = ([[x["index"], x["score"], *x["box"]] for x in own] for own in found["objects"])
    return [np.reshape(own, (-1, 6)) for own in lines]


def speed(name: str, rows: int | None, precision: str) -> str:
    model, inputs, options = job(name, rows)
    loaded = edgepool.Pipeline(model, precision=precision, threads=1, **options).job_model
    opened = open_inputs(loaded, inputs)
    pipeline, _ = in_precision(LocalEngine(loaded.options), loaded, opened)
    batch = sample_of(pipeline, opened.source).rows(TIMED_ROWS)
    if name == "minilm":
        longer = {
            k: np.stack([np.resize(x, (1, TIMED_TOKENS)) for x in v])
            for k, v in batch.columns.items()
        }
        batch = batch.with_columns(longer | {"attention_mask": np.ones_like(longer["input_ids"])})
        given = {name: column[:, 0] for name, column in batch.columns.items()}
    else:
        pixels = next(iter(batch.columns.values()))[:, 0].transpose(0, 3, 1, 2)
        given = {"input": np.ascontiguousarray(pixels / 58 - 2, np.float32)}
    ours = functools.partial(Machine(["neon"], 1).open(pipeline.graph, batch).run, batch)
    ratios = [
        alternate(ours, functools.partial(onnx_runtime(peer), given), 5).ratio
        for peer in (model, quantised_by_peer(name, given))
    ]
    return f"{ratios[0]:.2f} x float32, {ratios[1]:.2f} x int8\n  {pipeline.form.precision}"


def quantised_by_peer(name: str, given: dict[str, np.ndarray]) -> Path:
    if name == "minilm":
        return model_path("minilm_int8")
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter([given]), None)

    if not (path := model_path(name).with_suffix(".peer-int8.onnx")).exists():
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            model_path(name), path, Reader(), per_channel=True, activation_type=unsigned
        )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "speed"])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--precision", default="auto", choices=["float16", "int8", "auto"])
    parser.add_argument("--rows", type=int)
    arguments = parser.parse_args()
    work, usual = (accuracy, MODELS) if arguments.part == "accuracy" else (speed, TIMED)
    for name in arguments.models or usual:
        print(f"{name}: {work(name, arguments.rows, arguments.precision)}", flush=True)


if __name__ == "__main__":
    main()
