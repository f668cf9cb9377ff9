"""Each model's own runtime on one thread, and rows to feed the models of the corpus."""

import json
import os
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import seconds

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def onnx_session(model: Path | bytes, optimise: bool = True, exact: bool = False):
    """`exact` avoids the faster 8-bit kernels, whose sums saturate on x86 without VNNI."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_runtime(model: Path | bytes, optimise: bool = True, exact: bool = False):
    """A function from inputs to outputs, both by name."""
    session = onnx_session(model, optimise, exact)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def litert(model: Path, kernels: str = "AUTO"):
    """`kernels` is AUTO (XNNPACK), BUILTIN_WITHOUT_DEFAULT_DELEGATES or BUILTIN_REF."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        str(model), num_threads=1, experimental_op_resolver_type=OpResolverType[kernels]
    )
    interpreter.allocate_tensors()
    inputs = {port["name"]: port for port in interpreter.get_input_details()}
    outputs = {port["name"]: port["index"] for port in interpreter.get_output_details()}

    is_stateful = "lstm" in model.name  # Resetting the others would only slow the peer down.

    def run(given):
        if is_stateful:
            interpreter.reset_all_variables()
        for name, port in inputs.items():
            has_row_axis = given[name].ndim <= len(port["shape"])
            interpreter.set_tensor(port["index"], given[name] if has_row_axis else given[name][0])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    return run


def own_runtime(model: Path):
    return litert(model) if model.suffix == ".tflite" else onnx_runtime(model)


def in_batches(rows: dict | list[dict], size: int) -> list[dict]:
    """A list is of whole calls already."""
    if isinstance(rows, list):
        return rows
    starts = range(0, len(next(iter(rows.values()))), size)
    return [{name: x[start : start + size] for name, x in rows.items()} for start in starts]


def at_its_best(peer, rows, sizes):
    """The batch size that suits a peer best, and a function that runs all the rows in it."""

    def work(calls):
        return lambda: [peer(call) for call in calls]

    runs = {size: work(in_batches(rows, size)) for size in sizes}
    return min(runs.items(), key=lambda run: min(seconds(run[1]), seconds(run[1])))


def corpus_inputs(data: Path) -> dict[Path, list[dict]]:
    """Each model of the corpus, with the name, shape and type of its inputs."""
    entries = json.loads((data / "corpus" / "manifest.json").read_text())
    return {data / "corpus" / e["file"]: e["inputs"] for e in entries if "inputs" in e}


def sample_rows(data: Path, port: dict, count: int) -> np.ndarray:
    """Photos where the input is an image in colour, and seeded noise otherwise."""
    shape, dtype = port["shape"][1:], np.dtype(port["dtype"])
    if len(shape) == 3 and 3 in (shape[0], shape[2]):
        files = sorted((data / "corpus" / "photos").glob("*.jpg"))
        size = (shape[2], shape[1]) if shape[0] == 3 else (shape[1], shape[0])
        photos = np.stack([Image.open(f).convert("RGB").resize(size) for f in files[:count]])
        pixels = np.resize(photos, (count, *photos.shape[1:]))
        pixels = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) if shape[0] == 3 else pixels)
    else:
        pixels = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    if dtype.kind == "f":
        return (pixels / 255).astype(dtype)
    return pixels if dtype == np.uint8 else (pixels ^ 128).view(dtype)
