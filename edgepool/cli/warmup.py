"""Compiles kernels before a job needs them, by running networks on zeros."""

from collections.abc import Sequence

import numpy as np

from edgepool.graph import Graph
from edgepool.hub import model_file
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.runtime.registry import present
from edgepool.ops.runtime.survey import survey_assuming
from edgepool.session import Session

_ROWS = 8


def warm_up(models: Sequence[str]) -> None:
    """The CPU's kernels serve any shape. A GPU's are built for each, so they need real models."""
    backends = [name for name in present() if name != "reference"]
    if "neon" in backends:
        _run(_convolutional(), ["neon"])
        _run(_transformer(), ["neon"])
    for model in models:
        for backend in backends:
            _run(Graph.load(model_file(model)), [backend, "reference"])


def _run(graph: Graph, backends: Sequence[str]) -> None:
    built, session = graph.build(), Session(graph, backends)
    tensors = survey_assuming(built, {}).tensors
    inputs = {p.name: np.zeros(tensors[p.name].shape, tensors[p.name].dtype) for p in built.inputs}
    session.run(inputs)
    if all(x.shape[:1] == (1,) for x in inputs.values()):
        session.map({name: x.repeat(_ROWS, axis=0) for name, x in inputs.items()})


def _weights(*shape: int) -> Array:
    return np.full(shape, 0.01, np.float32)


def _convolutional() -> Graph:
    """Residual and inverted residual blocks, at each of the usual resolutions."""
    graph = Graph()

    def convolve(x: str, sizes: tuple[int, int, int], stride: int = 1, groups: int = 1) -> str:
        out, depth, side = sizes
        weights = _weights(out, depth, side, side)
        return graph.convolution(x, weights, _weights(out), stride, side // 2, groups=groups)

    def relu(x: str) -> str:
        return graph.activation(x, "ReLu")

    photo = graph.input("photo", (1, 3, 224, 224))
    graph.output("small stem", relu(convolve(photo, (32, 3, 3), stride=2)))
    x = graph.pooling2d(relu(convolve(photo, (64, 3, 7), stride=2)), "Max", 3, 2, 1)
    for width in (64, 128, 256, 512):
        y = convolve(relu(convolve(x, (width, width, 3))), (width, width, 3))
        x = relu(graph.elementwise_binary(x, y, "Add"))
        y = relu(convolve(x, (3 * width, width, 1)))
        y = relu(convolve(y, (3 * width, 1, 3), groups=3 * width))
        x = graph.elementwise_binary(x, convolve(y, (width, 3 * width, 1)), "Add")
        y = relu(convolve(x, (width, 1, 3), stride=2, groups=width))
        x = convolve(y, (2 * width, width, 1))
    features = graph.reduce(x, "Mean", (2, 3))
    graph.output("scores", graph.softmax(graph.fully_connected(features, _weights(1024, 1000))))
    return graph


def _transformer(length: int = 64, width: int = 384, heads: int = 12) -> Graph:
    graph = Graph()

    def dense(x: str, depth: int, out: int) -> str:
        return graph.elementwise_binary(graph.matmul(x, _weights(depth, out)), _weights(out), "Add")

    def by_head(x: str, order: Sequence[int]) -> str:
        split = graph.reshape(dense(x, width, width), np.array([1, length, heads, -1]))
        return graph.transpose(split, order)

    def normalised_sum(a: str, b: str) -> str:
        total = graph.elementwise_binary(a, b, "Add")
        return graph.layer_normalization(total, _weights(width), _weights(width))

    x = graph.gather(_weights(100, width), graph.input("tokens", (1, length), "int64"))
    scores = graph.softmax(graph.matmul(by_head(x, (0, 2, 1, 3)), by_head(x, (0, 2, 3, 1))))
    mixed = graph.transpose(graph.matmul(scores, by_head(x, (0, 2, 1, 3))), (0, 2, 1, 3))
    x = normalised_sum(x, dense(graph.reshape(mixed, np.array([1, length, width])), width, width))
    hidden = graph.activation(dense(x, width, 4 * width), "Gelu")
    graph.output("states", normalised_sum(x, dense(hidden, 4 * width, width)))
    return graph
