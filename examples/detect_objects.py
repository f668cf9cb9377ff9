"""Finds objects with a YOLOX model, and prints their boxes in each photo's own pixels.

    python examples/detect_objects.py yolox_nano.onnx photos/ > boxes.jsonl

Choosing the boxes is added to the model, so the workers do it and send back only a few numbers.
"""

import json
import sys

import numpy as np

import edgepool
from edgepool.ops import layers

SIDE, STRIDES = 416, (8, 16, 32)
MOST_BOXES, MOST_OVERLAP, LEAST_SCORE = 50, 0.45, 0.3


def grid():
    """YOLOX gives one guess for each cell of three grids. This is each one's place and size."""
    cells = [(x, y, s) for s in STRIDES for y in range(SIDE // s) for x in range(SIDE // s)]
    return np.hsplit(np.float32(cells), [2])


def detector(path):
    """A guess is a centre, a size, the chance of any object, and the chance of each class."""
    graph = edgepool.Graph.load(path)
    guesses, binary = graph.outputs[0], graph.elementwise_binary

    def fields(start, stop):
        return graph.add(layers.Slice(), guesses, [start], [stop], [2])

    places, strides = grid()
    centres = binary(binary(fields(0, 2), places, "Add"), strides, "Mul")
    reaches = binary(graph.elementwise_unary(fields(2, 4), "Exp"), strides / 2, "Mul")
    boxes = graph.concat([binary(centres, reaches, "Sub"), binary(centres, reaches, "Add")], 2)
    chances = binary(fields(4, 5), fields(5, sys.maxsize), "Mul")
    scores, classes = graph.reduce(chances, "Max", 2), graph.arg_min_max(chances, "Max", 2)
    limits = [MOST_BOXES], [MOST_OVERLAP], [LEAST_SCORE]
    kept = graph.add(layers.NonMaxSuppression(), boxes, graph.reshape(scores, [0, 1, -1]), *limits)
    kept = graph.output("kept", graph.reshape(kept, [-1]))  # It is -1 after the last box.
    for name, tensor in {"boxes": boxes, "scores": scores, "classes": classes}.items():
        graph.output(name, graph.gather(tensor, kept, axis=1))
    return graph


def objects(row):
    size, scale, offset = row["_geometry"].reshape(3, 2)
    for place in np.flatnonzero(row["kept"] >= 0):
        corners = (row["boxes"][place].reshape(2, 2) * scale + offset).clip(0, size)
        yield {
            "class": int(row["classes"][place]),
            "score": round(float(row["scores"][place]), 3),
            "box": [
                round(bound) for bound in corners.ravel().tolist()
            ],  # Left, top, right, bottom.
        }


def main(model, *photos):
    options = {"preprocess": "raw", "bgr": True, "resize": "letterbox", "geometry": True}
    with edgepool.Pool.local(workers=2) as pool:
        job = pool.submit(detector(model), photos, **options)
        ids = job.ids
        for batch in job.stream():
            for position, number in enumerate(batch.rows):
                row = {name: column[position] for name, column in batch.columns.items()}
                print(json.dumps({"id": ids[number], "objects": list(objects(row))}))
            for number, reason in batch.failures.items():
                print(f"{ids[number]}: {reason}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
