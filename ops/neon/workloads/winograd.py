"""Chooses a Winograd tile for a convolution by estimated cost, and runs it."""

from dataclasses import dataclass

import numpy as np

from edgepool.ops.host import aligned_bytes
from edgepool.ops.neon import arguments
from edgepool.ops.neon.arguments import INTO, MULTIPLY, OUT_OF, Mixing, Transform
from edgepool.ops.neon.calls import Call
from edgepool.ops.neon.library import kernel
from edgepool.ops.neon.machine import cache_bytes, instruction_set
from edgepool.ops.neon.memory import Bytes, Floats
from edgepool.ops.neon.transforms import matrices
from edgepool.ops.neon.workloads.elementwise import finish
from edgepool.ops.neon.workloads.packing import ROW_MULTIPLE, TABLE_PADDING, Form
from edgepool.ops.neon.workloads.site import (
    Site,
    aligned,
    ceil_div,
    evened,
    filled,
    geometry,
    round_up,
)
from edgepool.ops.primitives import Convolution, Step
from edgepool.ops.tensor import Array

_SIDES = (4, 5, 6, 7)
"""Beyond 7 points, rounding errors would near 1e-4 in a deep network."""

_TABLE_BYTES = 1024
TUNE = {"tiles": 0, "m": 0, "stream": 6.0, "transform": 5.0}


@dataclass(frozen=True)
class Tiles:
    """F(outputs, taps) on both axes, for one convolution."""

    outputs: int
    taps: int
    total: int
    form: Form

    @property
    def planes(self) -> int:
        return (self.outputs + self.taps - 1) ** 2

    @property
    def per_part(self) -> int:
        """Few enough to stay in the cache if the weights do too, else enough to pay for those."""
        tile_bytes = 4 * self.planes * (self.form.depth + self.form.columns)
        room = cache_bytes(2) - self.planes * self.form.nbytes
        most = room // tile_bytes if room > tile_bytes * ROW_MULTIPLE // 2 else 4 * ROW_MULTIPLE
        most = TUNE["tiles"] or most
        return (
            evened(self.total, most, 6) if most > ROW_MULTIPLE else min(most - most % 6, self.total)
        )

    @property
    def cost(self) -> float:
        lanes, form = instruction_set().lanes, self.form
        vectors = ceil_div(form.depth, lanes) + ceil_div(form.columns, lanes)
        transforms = TUNE["transform"] * 2 * self.planes * self.total * vectors
        return self.planes * product_cost(form, self.total, self.per_part) + transforms


def product_cost(form: Form, rows: int, rows_per_pass: int) -> float:
    """In vector multiply-adds. Weights too large for the cache are fetched on every pass."""
    vectors = form.nbytes // (4 * instruction_set().lanes)
    fetching = 2 * form.nbytes / TUNE["stream"] * ceil_div(rows, rows_per_pass)
    return float(np.hypot(round_up(rows, 3) * vectors, fetching * (rows <= rows_per_pass * 4)))


def best_tiles(step: Step) -> Tiles | None:
    """None if the direct product is expected to be about as quick."""
    primitive, weights, (images, height, width, outputs) = (
        step.primitive,
        step.inputs[1],
        step.output.shape,
    )
    assert isinstance(primitive, Convolution)
    window, taps = primitive.window, primitive.window.kernel[0]
    plain = window.strides == window.dilations == (1, 1) and primitive.groups == 1
    if not (plain and weights.is_constant and window.kernel == (taps, taps) and taps > 1):
        return None
    form, pixels = Form(1, weights.shape[3], outputs), images * height * width
    candidates = [
        Tiles(m, taps, images * ceil_div(height, m) * ceil_div(width, m), form)
        for m in (side - taps + 1 for side in _SIDES)
        if m > 1 and TUNE["m"] in (0, m)
    ]
    best = min(candidates, key=lambda tiles: tiles.cost, default=None)
    direct = taps**2 * product_cost(form, pixels, 4 * ROW_MULTIPLE)
    return best if best is not None and best.cost < 0.9 * direct else None


def _transformed(site: Site, tiles: Tiles, weights: Array) -> Array:
    by_tap = tiles.form.pack(
        weights.transpose(1, 2, 3, 0).reshape(tiles.taps**2, *weights.shape[::-3])
    )
    one_axis = matrices(tiles.outputs, tiles.taps).weights
    matrix = np.kron(one_axis.reshape(-1), one_axis.reshape(-1)).reshape(*one_axis.shape * 2)
    # Planes are numbered by column first, as the transforms store them.
    matrix = np.ascontiguousarray(matrix.transpose(2, 0, 1, 3), np.float32)
    planes = aligned_bytes(tiles.planes * tiles.form.nbytes)
    mixing = Mixing(Floats(matrix), len(by_tap), Floats(by_tap), Floats(planes), by_tap.shape[1])
    site.run_now(Call(kernel("winograd.mix"), mixing, tiles.planes))
    return planes


def winograd(site: Site, primitive: Convolution, tiles: Tiles) -> list[Call]:
    (x, weights, bias), y, form = site.step.inputs[:3], site.step.output, tiles.form
    # With too few blocks of tiles to go round, the threads share each stage of all tiles.
    apart = site.threads > 1 and tiles.total < 3 * site.threads * tiles.per_part
    held = tiles.total if apart else tiles.per_part
    lanes, variant = instruction_set().lanes, (tiles.outputs, tiles.taps)
    padding = Floats(filled(max(form.depth, form.columns)))

    def transform(shape: arguments.Geometry, image: Floats) -> Transform:
        pitch = round_up(shape.channels, lanes)
        plane = (
            round_up(held * pitch, 32) + 16
        )  # An odd number of lines keeps planes in other sets.
        ending = (
            Floats(np.ascontiguousarray(bias.array)),
            *site.residual(3, Floats),
            finish(primitive.activations),
        )
        return Transform(shape, image, padding, 0, tiles.total, Floats(), plane, pitch, *ending)

    seen = geometry(x.shape, y.shape, primitive.window)
    source = transform(seen, site.input(0, Floats))
    target = transform(
        seen._replace(height=y.shape[1], width=y.shape[2], channels=y.shape[3], top=0, left=0),
        site.output(Floats),
    )
    plane_bytes = 4 * tiles.planes * (source.plane_stride + target.plane_stride)
    small = aligned(max(_TABLE_BYTES + 4 * form.padded_columns, 8 * (held + TABLE_PADDING)))
    record = arguments.Winograd(
        kernel("winograd.into", *variant),
        source,
        form.panels(finish(())),
        Bytes(site.packed(weights, (form, variant), lambda w: _transformed(site, tiles, w))),
        form.nbytes,
        tiles.planes,
        kernel("winograd.out_of", *variant),
        target,
        site.per_part(tiles.total, tiles.planes * form.depth) if apart else held,
        INTO | MULTIPLY | OUT_OF,
        site.shared(plane_bytes if apart else 0, Floats),
        small,
    )
    code, parts = kernel("winograd.convolve"), ceil_div(tiles.total, record.tiles_per_part)
    if not apart:
        return [Call(code, record, parts, small + plane_bytes)]
    stages = (INTO, parts), (MULTIPLY, tiles.planes), (OUT_OF, parts)
    return [Call(code, record._replace(stages=stage), count, small) for stage, count in stages]
