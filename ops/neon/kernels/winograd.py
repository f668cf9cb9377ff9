"""Winograd's minimal filtering: transform, multiply plane by plane, and transform back."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from numba import types

from edgepool.ops.compiler.winograd import INTEGER_METHOD, Matrices, Method
from edgepool.ops.neon.jit.arguments import (
    INTO,
    MULTIPLY,
    OUT_OF,
    Mixing,
    Rows,
    Transform,
    Transforming,
    Winograd,
)
from edgepool.ops.neon.jit.memory import Bytes, Longs
from edgepool.ops.neon.jit.simd import Cell, call, either, intrinsic, jit, loop
from edgepool.ops.neon.jit.value import (
    ISA,
    LANES,
    Scalar,
    Value,
    clamp,
    convert,
    fma,
    is_float,
    lanes_of,
    operate,
)
from edgepool.ops.neon.jit.vectors import (
    address,
    as_bytes,
    at_address,
    floats,
    lane_numbers,
    load,
    longs,
    pointer_to,
    prefetch,
    splat,
    store,
    sweep,
)
from edgepool.ops.neon.kernels.byte_products import pinned
from edgepool.ops.neon.kernels.epilogue import activate
from edgepool.ops.neon.kernels.gemm import list_rows, plain_gemm
from edgepool.ops.neon.kernels.quantised import requantised
from edgepool.ops.neon.kernels.tiling import ceil_div
from edgepool.ops.neon.microkernels import TABLE_PADDING


def _combined(coefficients: Iterable[float], values: Iterable[Value]) -> Value:
    """A linear combination. It starts from a coefficient of 1, which needs no multiplication."""
    terms = [(float(c), x) for c, x in zip(coefficients, values, strict=True) if c]
    (first, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if first == 1 else total * first
    for c, x in rest:
        if c in (1, -1):
            total = total + x if c == 1 else total - x
        else:
            total = fma(x, c, total) if is_float(x.element) else total + x * c
    return total


def _spread(m: Matrices, d: Sequence[Value]) -> list[Value]:
    """The input transform on one axis. Opposite points share all but the sign of half the terms."""
    result = []
    for pair in range(m.pairs):
        row, parity = m.into[2 * pair], len(d) % 2
        odd, even = (row[start::2] for start in (parity, 1 - parity))
        same = _combined(odd, d[parity::2])
        lead = float(even[even != 0][-1])
        flipped = _combined(even / lead, d[1 - parity :: 2])
        result += [_combined((1, sign * lead), (same, flipped)) for sign in (1, -1)]
    return result + [_combined(row, d) for row in m.into[2 * m.pairs :]]


def _collect(m: Matrices, d: Sequence[Value]) -> list[Value]:
    ends = 2 * m.pairs
    sums = [d[i] + d[i + 1] for i in range(0, ends, 2)]
    differences = [d[i] - d[i + 1] for i in range(0, ends, 2)]
    return [
        _combined([*row[:ends:2], *row[ends:]], [*(differences if power % 2 else sums), *d[ends:]])
        for power, row in enumerate(m.out)
    ]


def _forward(m: Method, d: Sequence[Value]) -> list[Value]:
    """A short phase is filled up with any value, which only its unused last product reads."""
    phases = [_spread(m.matrices, [*d[i :: m.stride], d[0]][: m.points]) for i in range(m.stride)]
    return [phases[i % m.stride][i // m.stride] for i in range(m.inputs)]


def _stepped(plane: Value, distance: Scalar) -> Value:
    """If LLVM saw where each plane lies, it would compute and spill all addresses for each tile."""
    return at_address(pinned(address(plane + distance), in_place=False), "float32")


def _list_pixels(
    t: Transform, side: int, table: Value, image: Value, top: Value, left: Value
) -> None:
    """Each line's last vector of addresses may spill over the start of the next."""
    g, padding = t.geometry, address(t.padding)
    pixel_bytes, lanes = g.channels * t.finish.itemsize, LANES // 2
    columns = [lane_numbers("int64", lanes) + (left + at) for at in range(0, side, lanes)]
    offsets = [
        lane_numbers("int64", lanes) * pixel_bytes + (left + at) * pixel_bytes
        for at in range(0, side, lanes)
    ]
    for i in loop(0, side):
        y = top + i
        line = address(t.image) + (image * g.height + y) * g.width * pixel_bytes
        width = operate("where", (y >= 0) & (y < g.height), g.width, 0)
        for at, (x, offset) in enumerate(zip(columns, offsets, strict=True)):
            pixels = operate("where", (x >= 0) & (x < width), offset + line, padding)
            store(table + (i * side + at * lanes), pixels)


def _locator(outputs: int, side: int) -> Callable[[Transform, int, Longs], None]:
    """Lists the addresses of a tile's pixels. Those outside the image are the padding's."""
    list_pixels = intrinsic(lambda t, *place: _list_pixels(t, side, *place))

    @jit
    def locate(t: Transform, tile: int, table: Longs) -> None:
        g = t.geometry
        rest, across = divmod(tile, ceil_div(g.out_width, outputs))
        image, down = divmod(rest, ceil_div(g.out_height, outputs))
        top, left = down * outputs * g.stride_y - g.top, across * outputs * g.stride_x - g.left
        list_pixels(t, table, image, top, left)

    return locate


def into(outputs: int, taps: int, stride: int, element: str) -> Callable[..., None]:
    """The input transform. Bytes give planes of int16."""
    is_integer = "int" in element
    m = INTEGER_METHOD if is_integer else Method(outputs, taps, stride)
    held, lanes = ("int16", 2 * LANES) if is_integer else (element, lanes_of(element))
    side, order = m.inputs, [product for products in m.sums for product in products]
    locate = _locator(outputs, side)
    # A strided tile has more lines than an x86 core follows by itself.
    fetches_ahead = stride > 1 and not ISA.is_arm

    def read(t: Transform, pixel: Value, count: Value | None) -> Value:
        if fetches_ahead:
            prefetch(pixel + outputs * stride * t.geometry.channels, level=2)
        vector = load(pixel, count, lanes)
        return convert(vector, types.int16) if is_integer else vector

    @intrinsic
    def transform(t: Transform, table: Value, planes: Value) -> None:
        for at, count in sweep(t.geometry.channels, lanes):
            pixel = functools.partial(_pixel, table, element, at)
            lines = [
                _forward(m, [read(t, pixel(i * side + j), count) for j in range(side)])
                for i in range(side)
            ]
            plane, last = floats(pointer_to(planes, held) + at), 0
            for x, column in enumerate(zip(*lines, strict=True)):
                for y, vector in enumerate(_forward(m, column)):
                    index = order.index((x, y))
                    plane, last = _stepped(plane, (index - last) * t.plane_stride), index
                    store(pointer_to(plane, held), vector)

    def kernel(some: Transforming, part: int, scratch: Bytes) -> None:
        t, first, total, planes = some
        for tile in range(total):
            locate(t, first + tile, longs(scratch))
            transform(t, longs(scratch), planes + tile * t.tile_stride)

    return kernel


def _pixel(table: Value, element: str, channel: Value, index: int) -> Value:
    return at_address(table[index], element) + channel


def _output_lines(
    m: Method, t: Transform, first: Value, count: Value | None
) -> Iterator[list[Value]]:
    """The lines of a tile's sums, from the vector at `first` and those in the later planes."""
    element, plane, columns = str(first.kind.dtype), floats(first), []
    for _ in range(m.points):
        column = []
        for _ in range(m.points):
            column.append(load(pointer_to(plane, element), count))
            plane = _stepped(plane, t.plane_stride)
        columns.append(_collect(m.matrices, column))
    return (_collect(m.matrices, line) for line in zip(*columns, strict=True))


def _store_floats(m: Method, element: str, t: Transform, table: Value, planes: Value) -> None:
    for at, count in sweep(t.geometry.channels, lanes_of(element)):
        pixel = functools.partial(_pixel, table, element, at)
        seen = count if element == "float16" else None  # Stale halves could overflow.
        lines = _output_lines(m, t, pointer_to(planes, element) + at, seen)
        bias = load(pointer_to(t.bias, element) + at, count)
        for i, line in enumerate(lines):
            sums = [vector + bias for vector in line]
            for adds_residual in either(t.target.adds_residual):
                for j, total in enumerate(sums):
                    if adds_residual:
                        total += load(pixel((m.outputs + i) * m.outputs + j), count)
                    store(
                        pixel(i * m.outputs + j), clamp(total, t.finish.low, t.finish.high), count
                    )


def _store_integers(m: Method, result: str, t: Transform, table: Value, planes: Value) -> None:
    """Each sum is 24 * 24 = 9 * 64 times too large, and may have wrapped around.

    Multiplying by the inverse of 9 modulo 2**32 divides by 9 all the same. So the result is exact
    if 64 times it fits int32.
    """
    for at, count in sweep(t.geometry.channels):
        pixel = functools.partial(_pixel, table, result.removesuffix(" small"), at)
        lines = _output_lines(m, t, pointer_to(planes, "int32") + at, None)
        bias, scale = load(pointer_to(t.bias, "int32") + 2 * at), load(t.bias + (2 * at + LANES))
        for i, line in enumerate(lines):
            for j, vector in enumerate(line):
                total = (vector * pow(9, -1, 2**32) >> 6) + bias
                total = total if result == "int32" else requantised(total, scale, t.finish, result)
                store(pixel(i * m.outputs + j), total, count)


def out_of(outputs: int, taps: int, stride: int, result: str) -> Callable[..., None]:
    """The output transform. Pixels of a tile that lie outside the image go to the scratch."""
    locate = _locator(outputs, outputs)

    @intrinsic
    def transform(t: Transform, table: Value, planes: Value) -> None:
        if "int" in result:
            _store_integers(INTEGER_METHOD, result, t, table, planes)
        else:
            _store_floats(Method(outputs, taps, stride), result, t, table, planes)

    def kernel(some: Transforming, part: int, scratch: Bytes) -> None:
        t, first, total, planes = some
        table, pixels, spill = longs(scratch), outputs * outputs, address(scratch) + 16 * outputs**2
        channels, apart = t.geometry.channels, address(t.target.residual) - address(t.image)
        for tile in range(total):
            locate(t, first + tile, table)
            for pixel in range(pixels):
                outside = table[pixel] == address(t.padding)
                table[pixels + pixel] = table[pixel] + (0 if outside else apart)
                table[pixel] = spill if outside else table[pixel]
            transform(t, table, planes + tile * t.tile_stride)
            across = (first + tile) % ceil_div(t.geometry.width, outputs)
            run = channels * min(outputs, t.geometry.width - across * outputs)
            for line in range(outputs if t.finish.length else 0):
                start = table[line * outputs]
                if start != spill:
                    activate(t.finish, scratch + (start - address(scratch)), 1, run, 0, apart)

    return kernel


def convolve() -> Callable[..., None]:
    """A part is some tiles, except in a call for the GEMM stage alone, where it is a plane.

    The products follow the transformed input, whose outer axis may be the planes or the tiles.
    """

    def kernel(w: Winograd, part: int, scratch: Bytes) -> None:
        source, target, first, planes = w.source, w.target, 0, range(part, part + 1)
        total, all_planes = w.tiles, w.firsts[w.plane_count] * source.plane_stride
        if w.stages != MULTIPLY:
            first, planes = part * w.tiles_per_part, range(w.plane_count)
            total = min(w.tiles_per_part, w.tiles - first)
        before = w.shared + first * source.tile_stride
        after = (
            w.shared + max(all_planes, w.tiles * source.tile_stride) + first * target.tile_stride
        )
        if w.stages == INTO | MULTIPLY | OUT_OF:
            before = floats(scratch + w.planes_at)
            after = before + max(all_planes, total * source.tile_stride)
        if w.stages & INTO:
            call(w.into, Transforming(source, first, total, before), 0, scratch)
        if w.stages & MULTIPLY:
            table, pitch = longs(scratch), total + TABLE_PADDING
            for tap in range(w.firsts[1]):
                start = as_bytes(before + tap * source.plane_stride)
                list_rows(table + tap * pitch, start, 4 * source.tile_stride, total)
            for plane in planes:
                lead = w.firsts[plane]
                rows = Rows(table, pitch, total, 4 * lead * source.plane_stride)
                panels = w.panels[(w.firsts[plane + 1] - lead) // 2]
                weights, out = w.weights + lead * w.plane_bytes, after + plane * target.plane_stride
                plain_gemm(panels, rows, weights, as_bytes(out), 4 * target.tile_stride)
        if w.stages & OUT_OF:
            call(w.out_of, Transforming(target, first, total, after), 0, scratch)

    return kernel


def mix(element: str) -> Callable[..., None]:
    """The weight transform, on weights that are already packed. Each part makes one plane."""

    @intrinsic
    def plane(m: Mixing, index: Value) -> None:
        for at in loop(0, m.length, LANES):
            total = Cell(splat(0))
            for term in loop(0, m.terms):
                x = load(m.x + (term * m.length + at))
                total.value = fma(x, m.matrix[index * m.terms + term], total.value)
            store(pointer_to(m.out, element) + (index * m.length + at), total.value)

    def kernel(m: Mixing, part: int, scratch: Bytes) -> None:
        plane(m, part)

    return kernel
