"""Which tiles a convolution gets."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Convolution, Op, Window
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.neon.workloads import winograd_tiles

WEIGHTS = Tensor.of(np.float32(0)).broadcast((512, 3, 3, 512))


def deep_layer(images):
    x, y = (Tensor.new("float32", (images, 7, 7, 512)) for _ in range(2))
    return Op("", Convolution((), Window((3, 3), before=(1, 1)), 1), (x, WEIGHTS), y)


@pytest.mark.parametrize(("name", "sides"), [("neon", "2 2"), ("avx2", "3 4")])
def test_a_board_keeps_one_small_method_where_a_desktop_takes_a_large_one(name, sides):
    """In a process of its own, since choices are remembered."""
    script = (
        f"from edgepool.ops.neon import machine; machine.supported = lambda: [{name!r}]\n"
        f"from {__name__} import deep_layer, winograd_tiles\n"
        "print(*[winograd_tiles.best_tiles(deep_layer(n)).method.outputs for n in (1, 64)])"
    )
    command, root = [sys.executable, "-c", script], Path(__file__).parents[3]
    environment = {**os.environ, "EDGEPOOL_ISA": name}
    assert subprocess.check_output(command, cwd=root, env=environment, text=True).strip() == sides


def test_weights_do_not_grow_where_the_layer_is_a_small_share_of_the_model():
    def tiles(layers):
        first, *_ = winograd_tiles.price_memory(Plan({}, {}, (deep_layer(1),) * layers)).ops
        return winograd_tiles.best_tiles(replace(deep_layer(64), primitive=first.primitive))

    assert tiles(10)
    assert tiles(1000) is None
