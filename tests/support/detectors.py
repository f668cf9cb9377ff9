"""Made-up detectors, whose outputs are fixed, on a frame of 64 x 64."""

import numpy as np
import onnx
from PIL import Image

NAMES = {0: "ant", 1: "bee", 2: "cat"}
ULTRALYTICS = {"names": repr(NAMES), "stride": "32", "task": "detect"}
CELLS = 8 * 8 + 4 * 4 + 2 * 2

CANDIDATES = np.float32(
    [  # Left, top, right and bottom in the frame, the score, and the class.
        [8, 24, 24, 40, 0.9, 1],
        [9, 24, 25, 40, 0.8, 1],  # Suppressed by the first.
        [9, 24, 25, 40, 0.7, 2],  # The same place, but another class.
        [40, 8, 60, 40, 0.5, 0],  # It reaches into a letterbox's padding.
        [40, 40, 48, 44, 0.1, 0],
    ]
)
IN_PHOTO = [
    {"index": 1, "label": "bee", "score": 0.9, "box": [16, 16, 48, 48]},
    {"index": 2, "label": "cat", "score": 0.7, "box": [18, 16, 50, 48]},
    {"index": 0, "label": "ant", "score": 0.5, "box": [80, 0, 120, 48]},
]
"""What is found in a letterboxed photo of 128 x 64."""


def photo():
    """Red on the left half, and blue on the right."""
    image = Image.new("RGB", (128, 64), "red")
    image.paste("blue", (64, 0, 128, 64))
    return image


def dense_rows(count, objectness=False, unit=1):
    """A centre, a size, perhaps the chance of any object, and the chance of each class."""
    rows = np.zeros((count, 7 + objectness), np.float32)
    for row, (left, top, right, bottom, score, index) in zip(rows, CANDIDATES, strict=False):
        row[:4] = np.divide(
            [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top], unit
        )
        row[4 + objectness + int(index)] = score / 0.95 if objectness else score
        row[4 : 4 + objectness] = 0.95
    return rows


def write_detector(
    model, outputs, metadata=ULTRALYTICS, dims=(1, 3, 64, 64), inputs=None, top_ks=0
):
    """Its outputs are zero for a photo without red, so that nothing is found there."""
    nodes = [
        ("Slice", ["x", "zero", "one", "one"], "red0"),
        *(
            ("TopK", [f"red{n}", "one"], [f"red{n + 1}", f"at{n}"], {"axis": 2 + n})
            for n in range(top_ks)
        ),
        ("ReduceMax", [f"red{top_ks}"], "most", {"keepdims": 0}),
        ("Greater", ["most", "half"], "is_red"),
        ("Cast", ["is_red"], "gate", {"to": onnx.TensorProto.FLOAT}),
        *(("Mul", ["gate", f"{name}.value"], name) for name in outputs),
    ]
    constants = {f"{name}.value": value[np.newaxis] for name, value in outputs.items()}
    constants |= {"zero": [0], "one": [1], "half": np.float32(0.5)}
    given = {"x": ("float32", list(dims)), **(inputs or {})}
    written = onnx.load(path := model(given, nodes, list(outputs), constants, "detector.onnx"))
    onnx.helper.set_model_props(written, metadata)
    onnx.save(written, path)
    return path


def write_colour_classifier(model):
    """Its three scores are the mean red, green and blue."""
    nodes = [("ReduceMean", ["x"], "y", {"axes": [2, 3], "keepdims": 0})]
    return model({"x": ("float32", ["n", 3, 8, 8])}, nodes, name="colours.onnx")
