"""How near the layers that are bound by memory come to an OpenCL device's own copy.

    python -m benchmarks.gpu_bandwidth [IMAGES]

A layer's traffic is its inputs read once and its output written once.
"""

import sys
from collections.abc import Callable

import numpy as np

import edgepool
from benchmarks.timing import alternate
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.program import Program
from edgepool.ops.runtime.registry import Backends

REPEATS, ROUNDS = 10, 5
PLANAR, PACKED, ROWS = (256, 56, 56), (56, 56, 256), (800, 1000)
ACTIVATIONS = (
    *("Linear", "Sigmoid", "ReLu", "BoundedReLu", "SoftReLu", "LeakyReLu", "Abs"),
    *("Sqrt", "Square", "TanH", "Elu", "HardSwish", "Gelu"),
)

Build = Callable[[edgepool.Graph, str], str]


def layers() -> dict[str, tuple[tuple[int, ...], Build]]:
    """Each layer, with the shape of one image of its input."""
    found: dict[str, tuple[tuple[int, ...], Build]] = {}
    for layout, shape, axis in [("NCHW", PLANAR, 1), ("NHWC", PACKED, 3)]:
        found[f"L2Normalization {layout}"] = (
            shape,
            lambda g, x, layout=layout: g.l2_normalization(x, layout=layout),
        )
        found[f"ArgMinMax {layout}"] = shape, lambda g, x, axis=axis: g.arg_min_max(x, "Max", axis)
        for pool in ("Max", "Average", "L2"):
            for kernel, stride, pad in [(2, 2, 0), (3, 2, 1), (3, 1, 1)]:
                options = {"kernel": kernel, "stride": stride, "padding": pad, "layout": layout}
                found[f"Pooling2d {pool} {kernel}x{kernel}/{stride} {layout}"] = (
                    shape,
                    lambda g, x, pool=pool, options=options: g.pooling2d(x, pool, **options),
                )
    found["ArgMinMax of 1,000"] = ROWS, lambda g, x: g.arg_min_max(x, "Max", -1)
    for name in ACTIVATIONS:
        found[name] = PLANAR, lambda g, x, name=name: g.activation(x, name, 1.5, 0.5)
    for name in ("Power", "SqDiff"):
        found[f"{name} with ReLu"] = (
            PLANAR,
            lambda g, x, name=name: g.elementwise_binary(x, g.input("z", [None] * 4), name, "ReLu"),
        )
    return found


def loaded(backends: Backends, shape: tuple[int, ...], build: Build, values: np.ndarray) -> Program:
    """The layer's program, with its inputs on the device."""
    graph = edgepool.Graph()
    graph.output("y", build(graph, graph.input("x", shape)))
    inputs = dict.fromkeys(graph.inputs, values[: np.prod(shape)].reshape(shape))
    program = Executor(graph.build(), ["opencl"], backends).specialised(inputs).chunked.program(1)
    program.bind()
    for name, tensor in program.plan.inputs.items():
        program.backend.write(program.buffers[tensor.storage], inputs[name])
    return program


def main() -> None:
    images = int(sys.argv[1]) if len(sys.argv) > 1 else 128
    backends = Backends()
    device = backends["opencl"].device
    values = np.random.default_rng(0).standard_normal(images * np.prod(PLANAR), np.float32)
    source, target = device.holding(values), device.allocate(values.nbytes)

    def repeated(launch: Callable[[], None]) -> Callable[[], None]:
        def work() -> None:
            for _ in range(REPEATS):
                launch()
            device.finish()

        return work

    copy = repeated(lambda: device.copy(target, 0, source, 0, values.nbytes))
    print(f"{device.info.name}, tensors of {values.nbytes / 1e6:.0f} MB")
    for name, (shape, build) in layers().items():
        program = loaded(backends, (images, *shape), build, values)
        ends = *program.plan.inputs.values(), *program.plan.outputs.values()
        traffic = sum(tensor.storage.nbytes for tensor in ends)
        times = alternate(repeated(program.launch), copy, ROUNDS)
        print(
            f"{name:32} {REPEATS * traffic / times.ours / 1e9:6,.0f} GB/s "
            f"{times.ratio * traffic / (2 * values.nbytes):5.0%} of a copy at "
            f"{2 * REPEATS * values.nbytes / times.peer / 1e9:,.0f} GB/s"
        )


if __name__ == "__main__":
    main()
