"""The records that workloads pass to kernels.

Strides and offsets count bytes, unless the pointer has an element type. A part is the share of a
call that one thread takes at a time.
"""

from typing import NamedTuple

from edgepool.ops.neon.jit.memory import Bytes, Code, Floats, Ints, Longs


class Dispatch(NamedTuple):
    """One kernel call for the threads. Thread `t` has the scratch from `first + t * stride` on.

    The flag `overflow`, unless it is null, is set if a float overflows during the call.
    """

    code: Code
    arguments: int
    parts: int
    first: int
    stride: int
    overflow: Longs


class Dispatches(NamedTuple):
    dispatches: list[Dispatch]
    length: int
    threads: int
    scratch: Bytes


class Geometry(NamedTuple):
    """A window over an NHWC image."""

    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    kernel_height: int
    kernel_width: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    top: int
    left: int


class Move(NamedTuple):
    """A copy of a rectangle between two strided layouts."""

    source: Bytes
    source_row: int
    source_column: int
    target: Bytes
    target_row: int
    target_column: int
    rows: int
    columns: int


class TileGrid(NamedTuple):
    """Rectangles of `rows` by `columns`, one for each index of `sides`, cut into tiles."""

    sides: Longs
    rank: int
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    tiles: int
    tiles_per_part: int


class TiledView(NamedTuple):
    """A tensor under a `TileGrid`. Without a `move`, each of its tiles is contiguous."""

    start: Bytes
    strides: Longs
    row: int
    column: int
    itemsize: int
    move: Code


class Copying(NamedTuple):
    tiling: TileGrid
    source: TiledView
    target: TiledView


class Block(NamedTuple):
    """One formula on `length` adjacent elements."""

    out: Bytes
    x: Bytes
    y: Bytes
    z: Bytes
    length: int
    a: float
    b: float
    past_cache: int


class Operation(NamedTuple):
    """`out`, `x`, `y` and `z` number blocks: first the inputs', then the output's, then spares."""

    code: Code
    out: int
    x: int
    y: int
    z: int
    a: float
    b: float
    past_cache: int = 0


class Formulas(NamedTuple):
    tiling: TileGrid
    views: list[TiledView]
    inputs: int
    operations: list[Operation]
    length: int
    blocks: int
    block_bytes: int


class Finish(NamedTuple):
    """The epilogue of a sum: a clamp, then other activations. `zero` is the output's zero point."""

    low: float
    high: float
    zero: int
    activations: list[Operation]
    length: int
    itemsize: int = 4
    constants: Bytes = Bytes()
    """What activations on bytes read, each from its offset `z`."""


class Rows(NamedTuple):
    """The left matrix of a GEMM, as an indirection buffer.

    Row `i` of tap `t` starts `shift` bytes after the address `table[t * pitch + i]`.
    """

    table: Longs
    pitch: int
    height: int
    shift: int


class Destination(NamedTuple):
    """The output of a GEMM, and the residual to add to it. Both have rows `stride` apart."""

    adds_residual: int
    residual: Bytes
    out: Bytes
    stride: int


class MicrokernelArguments(NamedTuple):
    """One call of the GEMM microkernel: some rows times one slice of a panel of packed weights."""

    rows: Rows
    taps: int
    depth: int
    weights: Bytes
    weight_bytes: int
    bias: Bytes
    target: Destination
    width: int
    low: float
    high: float
    zero: int


class PanelSlice(NamedTuple):
    """As much of a panel's depth as fits the cache. `depth` counts four-byte words."""

    code: Code
    column: int
    width: int
    first_tap: int
    taps: int
    shift: int
    depth: int
    weights: int
    weight_bytes: int
    bias: int


class Panels(NamedTuple):
    """How a matrix of weights is packed: `total` panels of `cuts` slices each."""

    slices: list[PanelSlice]
    total: int
    cuts: int
    itemsize: int
    zeros: Bytes
    finish: Finish


class TapSource(NamedTuple):
    """Where one tap of a GEMM reads its first row, and how far apart its rows are."""

    start: Bytes
    stride: int


class IndirectConvolution(NamedTuple):
    """A convolution, or a plain GEMM, whose taps each read `span` adjacent pixels.

    `groups` holds four offsets for each product: into `x`, `weights`, `bias` and `out`. If there
    are `joined` of the `sources`, each tap reads one of those in place of `x`.
    """

    geometry: Geometry
    span: int
    pixel_bytes: int
    x: Bytes
    padding: Bytes
    panels: Panels
    weights: Bytes
    bias: Bytes
    target: Destination
    groups: Longs
    height: int
    rows_per_part: int
    panels_per_part: int
    pitch: int
    patches: int
    sources: list[TapSource]
    joined: int


class Depthwise(NamedTuple):
    """`lines[y * kernel_height + i]` is the offset of a tap's input line, or -1 in the padding."""

    x: Bytes
    pixel_bytes: int
    width: int
    lines: Longs
    height: int
    out_width: int
    left: int
    kernel_height: int
    kernel_width: int
    stride: int
    dilation: int
    channels: int
    weights: Floats
    bias: Bytes
    padding: Bytes
    target: Destination
    low: float
    high: float
    zero: int


class Depthwises(NamedTuple):
    """A whole depthwise convolution. `first` covers all the lines of the first image."""

    code: Code
    first: Depthwise
    image_bytes: int
    lines_per_part: int
    finish: Finish
    weight_bytes: int
    bias_bytes: int
    """The last two are for one channel."""


class BottleneckArguments(NamedTuple):
    """Expand, depthwise and project, a band of lines at a time. Each panel has a ring of lines."""

    geometry: Geometry
    x: Bytes
    pixel_bytes: int
    expand: Panels
    expand_weights: Bytes
    expand_bias: Bytes
    depthwise: Depthwises
    project: Panels
    project_weights: Bytes
    project_bias: Bytes
    target: Destination
    lines_per_band: int
    ring_lines: int
    rings: int
    ring_bytes: int
    band: int


class Transform(NamedTuple):
    """A transform between an image and Winograd's planes, which are [plane, tile, channel].

    Strides count four bytes, whatever the type of float.
    """

    geometry: Geometry
    image: Floats
    padding: Floats
    plane_stride: int
    tile_stride: int
    bias: Floats
    target: Destination
    finish: Finish


class Transforming(NamedTuple):
    """A call that transforms `total` tiles, starting at the tile `first`."""

    transform: Transform
    first: int
    total: int
    planes: Floats


INTO, MULTIPLY, OUT_OF = 1, 2, 4


class Winograd(NamedTuple):
    """A part runs `stages` on some tiles. Stages in separate calls pass planes through `shared`.

    Output plane `i` sums the products of the input planes from `firsts[i]` to `firsts[i + 1]`.
    `panels` are for sums of one, two and four.
    """

    into: Code
    source: Transform
    panels: list[Panels]
    firsts: Longs
    weights: Bytes
    plane_bytes: int
    plane_count: int
    out_of: Code
    target: Transform
    tiles: int
    tiles_per_part: int
    stages: int
    shared: Floats
    planes_at: int


class Mixing(NamedTuple):
    """`out[i] = sum(matrix[i, j] * x[j])` on runs of `length` floats."""

    matrix: Floats
    terms: int
    x: Floats
    out: Floats
    length: int


class PoolingArguments(NamedTuple):
    """Output is written one pixel at a time if `by_pixel`, and otherwise a line at a time.

    A share is 1 / the number of values in a window, or 0 for an empty window.
    """

    geometry: Geometry
    x: Bytes
    out: Bytes
    lines: int
    lines_per_block: int
    pixels_per_block: int
    blocks: int
    blocks_per_part: int
    pitch: int
    by_pixel: int
    share: float
    line_shares: Floats
    column_shares: Floats
    k: float
    alpha: float
    beta: float


class Lines(NamedTuple):
    """A tensor [outer, length, inner] to reduce along `length`, cut into strips of `inner`."""

    x: Bytes
    out: Bytes
    scale: Floats
    shift: Floats
    length: int
    inner: int
    strip: int
    strips: int
    strips_per_part: int
    eps: float = 0
    past_cache: int = 0


class Packing(NamedTuple):
    """A `Move` that packs one panel at run time. Its pointers are offsets from null."""

    code: Code
    move: Move


class AttentionArguments(NamedTuple):
    """Keys and values are packed at the start of the scratch. Each `*_at` is an offset in it.

    `heads` holds five offsets for each head: into `q`, `k`, `v`, `mask` and `out`. The mask and the
    logits are always float32. Scores of that type are their own logits.
    """

    q: Bytes
    k: Bytes
    v: Bytes
    mask: Bytes
    out: Bytes
    heads: Longs
    queries: int
    keys: int
    q_stride: int
    mask_stride: int
    mask_column: int
    out_stride: int
    scale: float
    clears_nan: int
    key_packing: list[Packing]
    key_panels: Panels
    value_packing: list[Packing]
    value_panels: Panels
    values_at: int
    scores_at: int
    logits_at: int
    score_stride: int
    table_at: int
    statistics_at: int
    queries_per_block: int
    value_width: int


class Picking(NamedTuple):
    """Gather and Scatter. `updates` is Scatter's alone, and `fault` is set by a bad index."""

    table: Bytes
    table_stride: int
    indices: Bytes
    index_stride: int
    updates: Bytes
    update_stride: int
    out: Bytes
    outer: int
    length: int
    inner: int
    picks: int
    picks_per_part: int
    lines: int
    lines_per_part: int
    fault: Longs


class Resampling(NamedTuple):
    x: Bytes
    out: Bytes
    places: Ints
    weights: Floats
    taps: int
    length: int
    entries: int
    inner: int
    total: int
    entries_per_part: int


class Forest(NamedTuple):
    """Decision trees. `nodes` points at the first leaf's record, and the branches lie before it."""

    x: Floats
    out: Floats
    nodes: Bytes
    roots: Ints
    values: Floats
    targets: Ints
    trees: int
    features: int
    outputs: int
    width: int
    rows: int
    rows_per_part: int


class Ranking(NamedTuple):
    """TopK and Suppress. `boxes`, the strides and the floats are Suppress's alone."""

    scores: Bytes
    score_stride: int
    boxes: Floats
    box_stride: int
    out: Ints
    classes: int
    length: int
    limit: int
    overlap: float
    threshold: float
