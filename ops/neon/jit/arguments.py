"""What workloads tell kernels. Strides and offsets count bytes unless a pointer is typed."""

from typing import NamedTuple

from edgepool.ops.neon.jit.memory import Bytes, Code, Floats, Ints, Longs


class Job(NamedTuple):
    """One call in a sequence. Thread `t` has the scratch from `first + t * stride` on."""

    code: Code
    arguments: int
    parts: int
    first: int
    stride: int


class Sequence(NamedTuple):
    jobs: list[Job]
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
    """A rectangle from one strided place to another."""

    source: Bytes
    source_row: int
    source_column: int
    target: Bytes
    target_row: int
    target_column: int
    rows: int
    columns: int


class Tiling(NamedTuple):
    """Rectangles of `rows` by `columns`, one for each index of `sides`, cut into tiles."""

    sides: Longs
    rank: int
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    tiles: int
    tiles_per_part: int


class View(NamedTuple):
    """A tensor under a `Tiling`. Without a `move`, each of its tiles is contiguous."""

    start: Bytes
    strides: Longs
    row: int
    column: int
    itemsize: int
    move: Code


class Copying(NamedTuple):
    tiling: Tiling
    source: View
    target: View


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
    tiling: Tiling
    views: list[View]
    inputs: int
    operations: list[Operation]
    length: int
    blocks: int
    block_bytes: int


class Finish(NamedTuple):
    """What happens to a sum: a clamp, then other activations. `zero` is an integer output's."""

    low: float
    high: float
    zero: int
    activations: list[Operation]
    length: int


class Rows(NamedTuple):
    """A left factor: row `i` of tap `t` starts `shift` after the address `table[t * pitch + i]`."""

    table: Longs
    pitch: int
    height: int
    shift: int


class Target(NamedTuple):
    """Where a product goes, and what is added to it. Both have rows `stride` apart."""

    adds_residual: int
    residual: Bytes
    out: Bytes
    stride: int


class Panel(NamedTuple):
    """Rows by one slice of packed weights."""

    rows: Rows
    taps: int
    depth: int
    weights: Bytes
    weight_bytes: int
    bias: Bytes
    target: Target
    width: int
    low: float
    high: float
    zero: int


class Slice(NamedTuple):
    """As much of a panel's depth as suits the cache. `depth` counts four-byte words."""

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

    slices: list[Slice]
    total: int
    cuts: int
    itemsize: int
    zeros: Bytes
    finish: Finish


class Products(NamedTuple):
    """A convolution whose taps each read `span` adjacent pixels, which may be a matrix product.

    `groups` holds four offsets for each product: into `x`, `weights`, `bias` and `out`.
    """

    geometry: Geometry
    span: int
    pixel_bytes: int
    x: Bytes
    padding: Bytes
    panels: Panels
    weights: Bytes
    bias: Bytes
    target: Target
    groups: Longs
    height: int
    rows_per_part: int
    panels_per_part: int
    pitch: int
    patches: int


class Depthwise(NamedTuple):
    """`lines[y * kernel_height + i]` is the offset of a tap's input line, or -1 in the padding."""

    x: Bytes
    pixel_bytes: int
    width: int
    lines: Longs
    height: int
    out_width: int
    left: int
    dilation: int
    channels: int
    weights: Floats
    bias: Bytes
    padding: Bytes
    input_zero: int
    target: Target
    low: float
    high: float
    zero: int


class Depthwises(NamedTuple):
    """`first` is the call for all lines of the first image."""

    code: Code
    first: Depthwise
    kernel_height: int
    taps: int
    image_bytes: int
    lines_per_part: int
    finish: Finish


class Bottleneck(NamedTuple):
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
    target: Target
    lines_per_band: int
    ring_lines: int
    rings: int
    ring_bytes: int
    band: int


class Transform(NamedTuple):
    """Between an image and Winograd's planes, [plane, tile, channel]. Strides count floats."""

    geometry: Geometry
    image: Floats
    padding: Floats
    plane_stride: int
    tile_stride: int
    bias: Floats
    target: Target
    finish: Finish


class Transforming(NamedTuple):
    """`total` tiles from `first` on."""

    transform: Transform
    first: int
    total: int
    planes: Floats


INTO, MULTIPLY, OUT_OF = 1, 2, 4


class Winograd(NamedTuple):
    """A part does the `stages` of some tiles. Stages run apart share their planes in `shared`."""

    into: Code
    source: Transform
    panels: Panels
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


class Pooling(NamedTuple):
    """Output goes `by_pixel` or a line at a run. A share is 1 / count, or 0 for an empty window."""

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
    """[outer, length, inner], in strips of `inner`."""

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
    """A `Move` whose pointers are offsets."""

    code: Code
    move: Move


class Attention(NamedTuple):
    """Keys and values are packed at the start of the scratch. The other parts follow.

    `heads` holds five offsets for each head: into `q`, `k`, `v`, `mask` and `out`.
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
    mask_step: int
    out_stride: int
    scale: float
    key_packing: list[Packing]
    key_panels: Panels
    value_packing: list[Packing]
    value_panels: Panels
    values_at: int
    scores_at: int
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
