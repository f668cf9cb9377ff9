"""Each kind of workload on `neon`, on one thread, beside ONNX Runtime or NumPy.

The ratios are of whole calls to `Session.run`. The last column is of the bound workloads alone:
for those that memory bounds, their bytes a second as a share of a plain copy's; for products, their
multiply-adds a second as a share of the peak.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

import edgepool
from benchmarks.runtimes import onnx_session
from benchmarks.timing import alternate
from edgepool.ops import layers
from edgepool.ops.compiler.formulas import ACTIVATIONS
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.registry import Backends

RNG = np.random.default_rng(0)
SIZES = {"small": (1, 24, 14, 14), "large": (16, 96, 112, 112)}
ONNX_ACTIVATIONS = {
    "ReLu": "Relu", "Sigmoid": "Sigmoid", "SoftReLu": "Softplus", "LeakyReLu": "LeakyRelu",
    "Abs": "Abs", "Sqrt": "Sqrt", "TanH": "Tanh", "Elu": "Elu", "HardSwish": "HardSwish",
    "Gelu": "Gelu",
}  # fmt: skip
NUMPY_ACTIVATIONS = {
    "Linear": lambda x: x * np.float32(2) + np.float32(1),
    "BoundedReLu": lambda x: np.clip(x, 1, 2),
    "Square": np.square,
}


class Case(NamedTuple):
    """`build(graph, *inputs)` adds the layer, and `peer(*arrays)` gives a function to time."""

    name: str
    shapes: list[tuple[int, ...]]
    build: Callable
    peer: Callable
    is_product: bool = False


def onnx_peer(*nodes, **constants):
    """Nodes are (operator, inputs, attributes), and `y` is the output of the one before."""

    def start(*arrays):
        feeds = {f"x{i}": x for i, x in enumerate(arrays)}
        made = [
            helper.make_node(
                kind, [f"y{i}" if n == "y" else n for n in inputs.split()], [f"y{i + 1}"], **given
            )
            for i, (kind, inputs, given) in enumerate(nodes)
        ]
        graph = helper.make_graph(
            made,
            "case",
            [helper.make_tensor_value_info(n, 1, x.shape) for n, x in feeds.items()],
            [helper.make_empty_tensor_value_info(f"y{len(nodes)}")],
            [numpy_helper.from_array(np.asarray(x), n) for n, x in constants.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        session = onnx_session(model.SerializeToString())
        return lambda: session.run(None, feeds)

    return start


def layer(descriptor, *constants):
    return lambda graph, *inputs: graph.add(descriptor, *inputs, *constants)


def spatial_cases(shape, layout):
    """ONNX has these in NCHW only, so for NHWC the peer transposes."""
    last = layout == "NHWC"
    shape, axis = ((shape[0], *shape[2:], shape[1]), 3) if last else (shape, 1)

    def planar(kind, **given):
        into, back = (
            ("Transpose", name, {"perm": order})
            for name, order in (("x0", [0, 3, 1, 2]), ("y", [0, 2, 3, 1]))
        )
        return onnx_peer(into, (kind, "y", given), back) if last else onnx_peer((kind, "x0", given))

    def case(name, descriptor, peer):
        return Case(f"{name}, {layout}", [shape], layer(descriptor), peer)

    along = {"axis": axis}
    yield case(
        "L2Normalization",
        layers.L2Normalization(layout=layout),
        onnx_peer(("LpNormalization", "x0", along)),
    )
    yield case("LRN", layers.Normalization(5, 2e-5, 0.75, layout=layout), planar("LRN", size=5))
    yield case("ArgMax", layers.ArgMinMax("Max", axis), onnx_peer(("ArgMax", "x0", along)))
    yield case("Softmax", layers.Softmax(axis), onnx_peer(("Softmax", "x0", along)))
    yield case("Global pooling", layers.GlobalPooling(layout=layout), planar("GlobalAveragePool"))
    for pool, kind, side, stride in (
        ("Max", "MaxPool", 3, 2),
        ("Average", "AveragePool", 3, 1),
        ("L2", "LpPool", 2, 2),
    ):
        descriptor = layers.Pooling2d(pool, (side,) * 2, (stride,) * 2, layout=layout)
        peer = planar(kind, kernel_shape=[side] * 2, strides=[stride] * 2)
        yield case(f"{pool} pooling {side}x{side}/{stride}", descriptor, peer)


def elementwise_cases(shape):
    relu, after = layers.Activation("ReLu"), ("Relu", "y", {})
    for name, nodes in (
        ("Add", [("Add", "x0 x1", {})]),
        ("Power", [("Pow", "x0 x1", {})]),
        ("SqDiff", [("Sub", "x0 x1", {}), ("Mul", "y y", {})]),
    ):
        yield Case(
            f"{name} + ReLu",
            [shape] * 2,
            layer(layers.ElementwiseBinary(name, relu)),
            onnx_peer(*nodes, after),
        )
    for name in ACTIVATIONS:
        if name in ONNX_ACTIVATIONS:
            peer = onnx_peer((ONNX_ACTIVATIONS[name], "x0", {}))
        elif name in NUMPY_ACTIVATIONS:
            peer = lambda x, name=name: lambda: NUMPY_ACTIVATIONS[name](x)  # noqa: E731
        else:
            continue
        yield Case(name, [shape], layer(layers.Activation(name, 2, 1)), peer)


def movement_cases(shape):
    order, ones = (0, 2, 3, 1), np.ones(shape[3], np.float32)
    yield Case(
        "Transpose",
        [shape],
        layer(layers.Transpose(order)),
        onnx_peer(("Transpose", "x0", {"perm": order})),
    )
    yield Case(
        "Concat", [shape] * 2, layer(layers.Concat(1)), onnx_peer(("Concat", "x0 x1", {"axis": 1}))
    )
    picks = RNG.permutation(shape[1])
    yield Case(
        "Gather",
        [shape],
        layer(layers.Gather(1), picks),
        onnx_peer(("Gather", "x0 i", {"axis": 1}), i=picks),
    )
    peer = onnx_peer(("LayerNormalization", "x0 s", {}), s=ones)
    yield Case("LayerNormalization", [shape], layer(layers.LayerNormalization(), ones), peer)


def product_cases(shape):
    images, channels, side, _ = shape
    rows, depth = images * side, 8 * channels
    w = RNG.standard_normal((depth, depth), np.float32)
    yield Case(
        "FullyConnected",
        [(rows, depth)],
        layer(layers.FullyConnected(), w),
        onnx_peer(("MatMul", "x0 w", {}), w=w),
        True,
    )
    shapes = [(images, side * 2, side * 2)] * 2
    yield Case(
        "MatMul, batched", shapes, layer(layers.MatMul()), onnx_peer(("MatMul", "x0 x1", {})), True
    )
    for name, kernel, groups in (("1x1", 1, 1), ("3x3", 3, 1), ("3x3 depthwise", 3, channels)):
        w = RNG.standard_normal((channels, channels // groups, kernel, kernel), np.float32)
        descriptor = layers.Convolution(padding="SameUpper", groups=groups)
        peer = onnx_peer(("Conv", "x0 w", {"group": groups, "pads": [kernel // 2] * 4}), w=w)
        yield Case(
            f"Convolution {name}, NCHW",
            [(-(-images // 4), *shape[1:])],
            layer(descriptor, w),
            peer,
            groups == 1,
        )


def cases(shape):
    yield from spatial_cases(shape, "NCHW")
    yield from spatial_cases(shape, "NHWC")
    yield from elementwise_cases(shape)
    yield from movement_cases(shape)
    yield from product_cases(shape)


def prepare(case):
    """The graph, its inputs, and its workloads bound to those."""
    graph = edgepool.Graph()
    inputs = {f"x{i}": RNG.random(shape, np.float32) + 0.5 for i, shape in enumerate(case.shapes)}
    graph.output("y", case.build(graph, *(graph.input(n, x.shape) for n, x in inputs.items())))
    program = Executor(graph.build(), ["neon"], Backends(1)).specialised(inputs).chunked.program(1)
    program.bind()
    for name, tensor in program.plan.inputs.items():
        program.backend.write(program.buffers[tensor.storage], inputs[name])
    return graph, inputs, program


def peak():
    """The tile alone on operands that stay in the cache, many times over: (function, its work)."""
    w = RNG.standard_normal((512, 48), np.float32)
    _, _, program = prepare(Case("peak", [(96, 512)], layer(layers.FullyConnected(), w), None))
    return program.backend.sequence(program.workloads * 200), 200 * program.plan.multiplications


def share(case, program, rounds):
    plan = program.plan
    if case.is_product:
        yardstick, work = peak()
        ratio = alternate(program.launch, yardstick, rounds).ratio
        return f"{ratio * plan.multiplications / work:.0%} of peak"
    moved = sum(x.storage.nbytes for x in (*plan.inputs.values(), *plan.outputs.values()))
    source, target = np.ones(moved // 2, np.uint8), np.ones(moved // 2, np.uint8)
    return f"{alternate(program.launch, lambda: np.copyto(target, source), rounds).ratio:.0%}"


def measure(small, large, rounds):
    ratios = []
    for case, count in ((small, 40 * rounds), (large, rounds)):
        graph, inputs, program = prepare(case)
        session = edgepool.Session(graph, ["neon"], threads=1)
        ours = lambda session=session, inputs=inputs: session.run(inputs)  # noqa: E731
        ratios.append(f"{alternate(ours, case.peer(*inputs.values()), count).ratio:.2f}")
    return f"| {large.name} | {' | '.join(ratios)} | {share(large, program, rounds)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="time only the cases with one of these in the name"
    )
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| Workload | Small, ratio | Large, ratio | Large, share |\n|---|---|---|---|")
    for small, large in zip(*map(cases, SIZES.values()), strict=True):
        if not arguments.words or any(word in large.name for word in arguments.words):
            print(measure(small, large, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
