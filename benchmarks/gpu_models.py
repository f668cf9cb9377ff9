"""Times image classifiers on an OpenCL GPU beside PyTorch on the same card.

    python -m benchmarks.gpu_models [mobilenet_v2 resnet18 resnet50 vit_b_16]

It needs PyTorch with CUDA, and torchvision. Both sides run the same random weights in float32.
"""

import copy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch.fx.experimental.optimization import fuse as fold_batch_norm

import edgepool
from benchmarks.timing import alternate, seconds
from edgepool.graph import as_graph
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.program import Program
from edgepool.ops.runtime.registry import Backends

BATCH, REPEATS, ROUNDS, HOST_ROWS = 64, 10, 9, 1024


def classifier(name: str, path: Path) -> torch.nn.Module:
    """A model whose batch norms have seen data, so that values keep their size. Saves it too."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(name).cuda()
    if name.startswith("vit"):  # Its last layer starts as zeros.
        torch.nn.init.normal_(model.heads.head.weight, std=0.02)
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, 224, 224).cuda()], model)
    example = torch.zeros(1, 3, 224, 224).cuda()
    with torch.enable_grad():  # Attention otherwise takes a path that cannot be exported.
        torch.onnx.export(model.eval(), (example,), path, input_names=["input"], dynamo=False)
    return model


def resident(path: Path, images: np.ndarray) -> tuple[Program, np.ndarray]:
    """A program that has run the images once, and its result."""
    executor = Executor(as_graph(path), ["opencl"], Backends())
    program = executor.specialised({"input": images[:1]}).chunked.program(len(images))
    ((name, tensor),) = program.plan.outputs.items()
    logits = np.empty(tensor.shape, tensor.dtype)
    program.run({"input": images}, {name: logits}, None)
    return program, logits.reshape(len(images), -1)


def relaunching(program: Program, images: np.ndarray) -> Callable[[], None]:
    """The arena reuses the input's memory, so each run copies the images in on the device."""
    backend, device = program.backend, program.backend.device
    kept = device.holding(images)
    target = program.buffers[program.plan.inputs["input"].storage]

    def work() -> None:
        for _ in range(REPEATS):
            device.copy(target.memory, target.offset, kept, 0, images.nbytes)
            program.launch()
        backend.finish()

    return work


def eager(model: torch.nn.Module, images: torch.Tensor, tf32: bool) -> Callable[[], None]:
    def work() -> None:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        for _ in range(REPEATS):
            model(images)
        torch.cuda.synchronize()

    return work


@torch.no_grad()
def compare(name: str, path: Path) -> None:
    model = classifier(name, path)
    rows = np.random.default_rng(0).standard_normal((HOST_ROWS, 3, 224, 224), np.float32)
    images, on_card = rows[:BATCH], torch.from_numpy(rows[:BATCH]).cuda()
    program, logits = resident(path, images)
    exact = copy.deepcopy(model).double()(on_card.double()).cpu().numpy()
    ours = relaunching(program, images)
    plain = alternate(ours, eager(model, on_card, tf32=False), ROUNDS)
    last = {"memory_format": torch.channels_last}
    best_model = (copy.deepcopy(model) if name.startswith("vit") else fold_batch_norm(model)).to(
        **last
    )
    best = alternate(ours, eager(best_model, on_card.to(**last), tf32=True), ROUNDS)
    session = edgepool.Session(path, backends=["opencl"])
    from_host = min(seconds(lambda: session.map({"input": rows})) for _ in range(4))
    count = BATCH * REPEATS
    print(
        f"{name}: edgepool {count / plain.ours:,.0f} rows/s, "
        f"PyTorch {count / plain.peer:,.0f} (ratio {plain.ratio:.2f}), "
        f"PyTorch at its best {count / best.peer:,.0f} (ratio {best.ratio:.2f}), "
        f"edgepool from host memory {HOST_ROWS / from_host:,.0f}, "
        f"error against float64 {abs(logits - exact).max() / abs(exact).max():.1e}"
    )


def main() -> None:
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or ["mobilenet_v2", "resnet18", "resnet50", "vit_b_16"]:
            compare(name, Path(folder, f"{name}.onnx"))


if __name__ == "__main__":
    main()
