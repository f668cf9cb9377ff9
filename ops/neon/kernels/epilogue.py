"""The activations that follow a GEMM or a convolution, on each block of its output."""

from edgepool.ops.neon.jit.arguments import Block, Finish
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import call, jit


@jit
def activate(
    finish: Finish, out: Bytes, rows: int, width: int, stride: int, residual: int = 0
) -> None:
    """Applies the activations other than clamps, in place, while the output is in the cache.

    A sum of bytes finds its second input `residual` bytes after the output.
    """
    if stride == finish.itemsize * width:
        rows, width = 1, rows * width
    for index in range(finish.length):
        activation = finish.activations[index]
        constants = finish.constants + activation.z
        for row in range(rows):
            x = out + row * stride
            call(
                activation.code,
                Block(x, x, x + residual, constants, width, activation.a, activation.b, 0),
            )
