"""edgepool beside its peers on Arm cores, in modelled milliseconds with every cache miss counted.

The models that are not in `benchmarks.models` come from the corpus under EDGEPOOL_TEST_DATA.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.arm_cycles.ncnn_param import write_param
from benchmarks.models import BUILT, PUBLISHED, model_path

_FLOAT_TFLITE = (
    "mp_blazeface",
    "mp_hand_landmark_lite",
    "mp_selfie_segmentation",
    "tiny_kws_f32",
    "tiny_resnet8_f32",
)
CASES = [
    *(("a76", name, "edgepool-fp16", "ncnn-fp16") for name in ("mobilenet_v2", "resnet18")),
    *(("a76", name, "edgepool-fp16", "litert-fp16") for name in _FLOAT_TFLITE),
    *(("a72", name, "edgepool", "ncnn") for name in ("mobilenet_v2", "resnet18")),
    *((core, "mobilenet_v2_int8", "edgepool", "litert") for core in ("a76", "a72", "a55", "a53")),
    ("a720", "minilm_int8", "edgepool", "onnxruntime"),
]


def located(name: str) -> Path | None:
    if name in BUILT or name in PUBLISHED:
        return model_path(name)
    data = os.environ.get("EDGEPOOL_TEST_DATA")
    return Path(data, "corpus/models", f"{name}.tflite") if data else None


def milliseconds(engine: str, model: Path, core: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        if engine.startswith("ncnn"):
            model = write_param(model, Path(folder, "model.param"))
        command = [sys.executable, "-m", __package__, engine, model, "--cpu", f"cortex-{core}"]
        return json.loads(subprocess.check_output([*command, "--json"]))["ms"][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases that have all of these")
    words = parser.parse_args().words
    print("MODELLED, NOT TIMED. Milliseconds for one row on one thread, every miss counted.\n")
    print("| Core | Model | Engine | ms | Peer | ms | Ratio |\n" + "|---" * 7 + "|")
    for core, name, *engines in CASES:
        if {core, name, *engines}.issuperset(words) and (model := located(name)):
            ours, theirs = (milliseconds(engine, model, core) for engine in engines)
            times = f"{engines[0]} | {ours:.3g} | {engines[1]} | {theirs:.3g} | {theirs / ours:.2f}"
            print(f"| {core.upper()} | {name} | {times} |", flush=True)


if __name__ == "__main__":
    main()
