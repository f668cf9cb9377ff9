"""The tile and microkernel shapes of a GEMM, and an estimate of which is fastest."""

from typing import Literal

from edgepool.ops.immutable import immutable
from edgepool.ops.multiples import ceil_div
from edgepool.ops.opencl.codegen.launch import Hardware

PANEL = 32
DEPTH_MULTIPLE = 16


@immutable
class GemmTiling:
    """A work-group computes a `tile` of the result, and an item's microkernel a `block` of that.

    `depth` is how much of the depth is in local memory at once, or 0 for a kernel that uses none.
    `speed` is the share of peak arithmetic that it reaches on a large GEMM, measured on an H100.
    `gemm_tiled.cl` describes each `form`.
    """

    tile: tuple[int, int]
    block: tuple[int, int]
    depth: int = 0
    speed: float = 0.3
    form: Literal["", "pipelined", "zigzag"] = ""

    @property
    def name(self) -> str:
        (rows, columns), (height, width) = self.tile, self.block
        if not self.depth:
            return f"direct {height}x{width}"
        return f"tiled {rows}x{columns}x{self.depth} by {height}x{width} {self.form}".strip()

    @property
    def items(self) -> int:
        return self.tile[0] // self.block[0] * self.tile[1] // self.block[1]

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.depth * (sum(self.tile) + 4)

    def cost(self, batch: int, rows: int, columns: int, hardware: Hardware) -> float:
        """In proportion to the time of the unit that gets the most tiles."""
        tiles = batch * ceil_div(rows, self.tile[0]) * ceil_div(columns, self.tile[1])
        turns = ceil_div(tiles, hardware.units)
        # A unit with few items has nothing to do while they wait for memory.
        busy = min(1.0, (turns * self.items / 256) ** 0.5)
        return turns * self.tile[0] * self.tile[1] / (self.speed * busy)


def _direct(rows: int, columns: int, speed: float = 0.3) -> GemmTiling:
    return GemmTiling((64 * columns // PANEL * rows, PANEL), (rows, columns), speed=speed)


TILED = (
    GemmTiling((128, 96), (8, 12), 16, 0.72, "zigzag"),
    GemmTiling((96, 128), (12, 8), 16, 0.715, "pipelined"),
    GemmTiling((64, 128), (8, 8), 16, 0.69, "pipelined"),
    GemmTiling((96, 64), (12, 8), 16, 0.68),
    GemmTiling((128, 64), (8, 8), 16, 0.67, "pipelined"),
    GemmTiling((128, 128), (16, 8), 8, 0.67),
    GemmTiling((64, 128), (8, 8), 16, 0.66),
    GemmTiling((128, 64), (8, 8), 16, 0.65),
    GemmTiling((64, 64), (8, 8), 16, 0.6),
    GemmTiling((64, 64), (8, 4), 16, 0.55),
    GemmTiling((64, 96), (4, 12), 16, 0.55),
    GemmTiling((64, 32), (8, 4), 16, 0.54),
    GemmTiling((128, 32), (8, 4), 16, 0.52),
    GemmTiling((32, 64), (4, 8), 16, 0.48),
    GemmTiling((32, 32), (4, 4), 16, 0.44),
    GemmTiling((128, 16), (4, 4), 16, 0.35),
)
DIRECT = (_direct(4, 8, 0.3), _direct(8, 4, 0.28), _direct(4, 4, 0.25), _direct(1, 4, 0.1))


def tilings(batch: int, rows: int, columns: int, hardware: Hardware) -> list[GemmTiling]:
    """The most promising first. Where local memory is slow, those that use it come last."""

    def cost(tiling: GemmTiling) -> tuple[bool, float]:
        is_slow = bool(tiling.depth) and not hardware.local_is_dedicated
        return is_slow, tiling.cost(batch, rows, columns, hardware)

    if hardware.is_cpu:
        return [_direct(6, min(2 * hardware.lanes, PANEL))]
    return sorted((*TILED, *DIRECT), key=cost)
