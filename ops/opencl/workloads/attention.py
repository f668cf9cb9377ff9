"""Attention in one kernel, in registers alone or through local memory."""

import math
from typing import NamedTuple

from edgepool.ops.compiler import primitives as p
from edgepool.ops.multiples import ceil_div
from edgepool.ops.opencl.codegen.launch import (
    Arguments,
    Defines,
    Divisor,
    Hardware,
    Launch,
    Variant,
    input_of,
    output_of,
)
from edgepool.ops.opencl.workloads.strides import Walk

_GENERAL_COLUMNS = 16
_MOST_UNROLLED = 128
_MOST_HELD = 64
"""An item has registers for two queries if a query and its result are at most this many floats."""


class AttentionTile(NamedTuple):
    """A work-group takes so many `queries` and `keys` at a time, and an item `rows` of the queries.

    `speed` is its share of peak arithmetic on whole tiles, measured on an H100.
    """

    queries: int
    keys: int
    rows: int
    speed: float

    @property
    def items(self) -> int:
        return self.queries // self.rows * 8

    def local_bytes(self, depth: int, columns: int) -> int:
        return 4 * (self.queries * (depth + self.keys + 16) + self.keys * (max(depth, columns) + 4))

    def cost(self, queries: int, keys: int) -> float:
        tiles = ceil_div(queries, self.queries) * ceil_div(keys, self.keys)
        return tiles * self.queries * self.keys / self.speed


_TILES = (
    AttentionTile(64, 32, 8, 0.5),
    AttentionTile(40, 40, 5, 0.47),
    AttentionTile(32, 32, 4, 0.45),
    AttentionTile(16, 16, 2, 0.27),
)


def attention(primitive: p.Attention, op: p.Op, hardware: Hardware) -> list[Variant]:
    q, k, v, mask = op.inputs
    *batch, queries, columns = op.output.shape
    tensors = {"q": q, "k": k, "v": v, "mask": mask, "y": op.output}
    walk = Walk.over(batch, {name: x.strides[:-2] for name, x in tensors.items()}).padded(2)
    defines, part = _form(op, hardware)
    arguments: Arguments = {
        **walk.arguments,
        **{name: input_of(op, index) for index, name in enumerate(["q", "k", "v", "mask"])},
        "y": output_of(op),
        "scale": float(primitive.scale),
        "clears_nan": int(primitive.clears_nan),
        "queries": queries,
        "parts": Divisor(ceil_div(columns, part)),
        "keys": k.shape[-1],
        "depth": q.shape[-1],
        "columns": columns,
        "q_row_stride": q.strides[-2],
        "key_stride": k.strides[-1],
        "key_step": k.strides[-2],
        "value_stride": v.strides[-2],
        "value_step": v.strides[-1],
        "mask_row_stride": mask.strides[-2],
        "mask_step": mask.strides[-1],
        "y_row_stride": op.output.strides[-2],
    }

    def variant(block: int, group: int) -> Variant:
        blocks = ceil_div(queries, block)
        items = math.prod(batch) * ceil_div(columns, part) * blocks
        sizes: Arguments = {**arguments, "query_blocks": Divisor(blocks), "items": items}
        form = defines | {"QUERIES": block}
        launch = Launch(("attention.cl",), sizes, items, group, form, walk.source)
        return Variant(f"blocks of {block} in groups of {group}", (launch,))

    blocks = (2, 1) if "WIDTH" in defines and q.shape[-1] + part <= _MOST_HELD else (1,)
    groups = dict.fromkeys([min(hardware.group, 64), min(hardware.group, 128)])
    direct = [variant(block, group) for group in groups for block in blocks]
    if defines.get("WIDTH") != 4 or columns % 32 or columns > _MOST_UNROLLED:
        return direct

    def tiled(tile: AttentionTile) -> Variant:
        blocks = ceil_div(queries, tile.queries)
        form: Defines = {"WIDTH": 4, "DEPTH": q.shape[-1], "COLUMNS": columns}
        form |= {"QUERIES": tile.queries, "KEYS": tile.keys, "ROWS": tile.rows}
        launch = Launch(
            ("attention_tiled.cl",),
            {**arguments, "query_blocks": Divisor(blocks)},
            math.prod(batch) * blocks * tile.items,
            tile.items,
            form | {"MASK_STEP": "o.mask_step" if mask.strides[-1] else 0},
            walk.source,
            tile.local_bytes(q.shape[-1], columns),
        )
        return Variant(f"tiled {tile.queries}x{tile.keys} by {tile.rows}", (launch,))

    found = [tiled(tile) for tile in sorted(_TILES, key=lambda x: x.cost(queries, k.shape[-1]))]
    return [*found, *direct] if hardware.local_is_dedicated else [*direct, *found]


def _form(op: p.Op, hardware: Hardware) -> tuple[Defines, int]:
    """The kernel's form, and how many columns of the result an item computes."""
    q, k, v, _ = op.inputs
    depth, columns = q.shape[-1], v.shape[-1]
    views = q, k.moved(-1, -2), v, op.output
    numbers = [n for x in views for n in (x.offset, x.shape[-1], *x.strides[:-1])]
    width = hardware.width(math.gcd(*numbers))
    if width == 1 or depth > _MOST_UNROLLED or any(x.strides[-1] != 1 for x in views):
        general: Defines = {
            "EACH_DEPTH(i)": "for (int i = 0; i < o.depth; i++)",
            "KEY_STEP": "o.key_step",
            "VALUE_STEP": "o.value_step",
            "VALUE_VECTORS": _GENERAL_COLUMNS,
        }
        return general, _GENERAL_COLUMNS
    part = math.gcd(columns, 64)
    fitted: Defines = {
        "WIDTH": width,
        "EACH_DEPTH(i)": f"UNROLLED for (int i = 0; i < {depth}; i += WIDTH)",
        "KEY_STEP": 1,
        "VALUE_STEP": 1,
        "VALUE_VECTORS": part // width,
    }
    return fitted, part
