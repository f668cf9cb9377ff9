"""GEMM and the packing of its weights. In an implicit GEMM, the rows are an image's windows."""

import math
from dataclasses import replace

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import FLOAT16, FLOAT32, Array, Tensor
from edgepool.ops.immutable import immutable
from edgepool.ops.multiples import ceil_div, round_up
from edgepool.ops.opencl.codegen.launch import (
    Arguments,
    DevicePointer,
    Divisor,
    Hardware,
    Launch,
    Variant,
    dense_constant,
)
from edgepool.ops.opencl.workloads.epilogue import Epilogue
from edgepool.ops.opencl.workloads.strides import Walk
from edgepool.ops.opencl.workloads.tilings import DEPTH_MULTIPLE, PANEL, GemmTiling, tilings
from edgepool.ops.opencl.workloads.windows import WindowGeometry


@immutable
class Gemm:
    """What `gemm.cl` computes. `batch` has the strides of x, weights, bias and y.

    Without an `image`, a row is one pixel. `zero` is the input that stands for padding.
    `in_fours` has the weights as bytes for dot products, and each column's total of them.
    """

    batch: Walk
    rows: int
    columns: int
    channels: int
    x: DevicePointer
    pixel_stride: int
    weights: DevicePointer
    y_stride: int
    epilogue: Epilogue
    image: WindowGeometry | None = None
    zero: int = 0
    in_fours: tuple[DevicePointer, DevicePointer] | None = None

    @property
    def depth(self) -> int:
        return self.channels * (math.prod(self.image.window.kernel) if self.image else 1)

    def variants(self, hardware: Hardware) -> list[Variant]:
        sizes = math.prod(self.batch.shape), self.rows, self.columns
        shared = self._arguments()
        plain, narrow = [], []
        for tiling in tilings(*sizes, hardware):
            launch = self._launch(tiling, shared, hardware)
            plain.append(Variant(tiling.name, (launch,)))
            if not tiling.depth and (variant := self._narrow(tiling.name, launch, hardware)):
                narrow.append(variant)
        if hardware.local_is_dedicated:  # One narrow variant comes early enough to be timed.
            return [*plain[:1], *narrow[:1], *plain[1:], *narrow[1:]]
        return [*narrow, *plain]

    def _narrow(self, name: str, launch: Launch, hardware: Hardware) -> Variant | None:
        """A microkernel in registers, with float16 arithmetic or 8-bit dot products."""
        if self.x.dtype == FLOAT16:
            launch = replace(launch, defines={**launch.defines, "IN_HALF": 1})
            return Variant(f"{name} in halves", (launch,))
        if not (hardware.has_dot and self.in_fours and launch.defines["WHOLE_INPUTS"]):
            return None
        weights, totals = self.in_fours
        launch = replace(
            launch,
            arguments={**launch.arguments, "weights": weights, "totals": totals},
            defines={**launch.defines, "DOT": 1, "WEIGHT": "char"},
        )
        return Variant(f"{name} in fours", (launch,))

    def _arguments(self) -> Arguments:
        image = self.image or WindowGeometry(p.Window((1, 1)), (1, self.rows), (1, self.rows))
        padding = np.full(self.channels, self.zero, self.x.dtype)
        return {
            **self.batch.padded(2).arguments,
            **image.arguments,
            "x": self.x,
            "weights": self.weights,
            "padding": dense_constant(Tensor.of(padding)),
            "rows": self.rows,
            "columns": self.columns,
            "padded_columns": round_up(self.columns, PANEL),
            "depth": self.depth,
            "padded_depth": round_up(self.depth, DEPTH_MULTIPLE),
            "channels": Divisor(self.channels),
            "taps": self.depth // self.channels,
            "kernel_width": Divisor(image.window.kernel[1]),
            "pixel_stride": self.pixel_stride,
            "y_stride": self.y_stride,
        }

    def _launch(self, tiling: GemmTiling, shared: Arguments, hardware: Hardware) -> Launch:
        down, across = ceil_div(self.rows, tiling.tile[0]), ceil_div(self.columns, tiling.tile[1])
        items = math.prod(self.batch.shape) * down * across * tiling.items
        width = 4 if tiling.depth else hardware.lanes
        x_strides = self.channels, self.pixel_stride, self.x.offset, *self.batch.strides["x"]
        if self.batch.shape == (1,):
            x_strides = x_strides[:3]
        defines = {
            "WIDTH": width,
            "PANEL": PANEL,
            "TILE_ROWS": tiling.tile[0],
            "TILE_COLUMNS": tiling.tile[1],
            "ROWS": tiling.block[0],
            "COLUMNS": tiling.block[1],
            "WINDOWED": int(self.image is not None or not tiling.depth),
            "WHOLE_INPUTS": int(width == 4 and not any(stride % 4 for stride in x_strides)),
            "WHOLE_VECTORS": int(width == 4 and self.columns % 4 == 0),
        }
        if tiling.depth:
            defines |= {
                "STEP": tiling.depth,
                "PIPELINED": int(tiling.form == "pipelined"),
                "ZIGZAG": int(tiling.form == "zigzag"),
                "WHOLE_STEPS": int(bool(tiling.form) and self.depth % tiling.depth == 0),
            }
        launch = Launch(
            ("gemm.cl", "gemm_tiled.cl" if tiling.depth else "gemm_direct.cl"),
            {**shared, "items": items, "row_tiles": Divisor(down), "column_tiles": Divisor(across)},
            items,
            tiling.items,
            defines,
            self.batch.padded(2).source,
            tiling.local_bytes,
        )
        return self.epilogue.around(launch)


def panels(matrices: Array) -> Array:
    """[..., depth, columns] in the form that `gemm.cl` reads."""
    *batch, depth, columns = matrices.shape
    shape = *batch, ceil_div(columns, PANEL), round_up(depth, DEPTH_MULTIPLE), PANEL
    packed = np.zeros(shape, matrices.dtype)
    for panel, start in enumerate(range(0, columns, PANEL)):
        part = matrices[..., start : start + PANEL]
        packed[..., panel, :depth, : part.shape[-1]] = part
    return packed


def panels_in_fours(matrices: Array) -> Array:
    """As `panels`, but each column has four successive values side by side."""
    packed = panels(matrices)
    return np.ascontiguousarray(packed.reshape(-1, 4, PANEL).swapaxes(1, 2))


def panels_size(depth: int, columns: int) -> int:
    return round_up(depth, DEPTH_MULTIPLE) * round_up(columns, PANEL)


def packing(b: Tensor, source: DevicePointer, hardware: Hardware) -> Launch:
    """A kernel that packs `b` as `panels` does, into the start of the scratch memory."""
    *batch, depth, columns = b.shape
    walk = Walk.over(batch, {"x": b.strides[:-2]}).padded(2)
    items = math.prod(batch) * panels_size(depth, columns)
    arguments: Arguments = {
        **walk.arguments,
        "x": source,
        "y": DevicePointer("scratch", FLOAT32, is_written=True),
        "items": items,
        "depth": depth,
        "columns": columns,
        "padded_depth": Divisor(round_up(depth, DEPTH_MULTIPLE)),
        "panels": Divisor(ceil_div(columns, PANEL)),
        "depth_stride": b.strides[-2],
        "column_stride": b.strides[-1],
    }
    return Launch(
        ("gemm_pack.cl",), arguments, items, hardware.group, {"PANEL": PANEL}, walk.source
    )
