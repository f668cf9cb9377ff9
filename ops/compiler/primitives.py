"""The few operations on fixed shapes that every layer lowers to, and that backends implement.

An operand is dense unless its primitive says that it may have other strides. An output is dense,
never empty, and shares no storage with an input. Lowering has checked every shape.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from edgepool.ops.compiler.tensor import DType, Shape, Tensor
from edgepool.ops.immutable import immutable

Pair: TypeAlias = tuple[int, int]
RowRule: TypeAlias = Literal["stack", "merge", "shared"]


@immutable
class Primitive:
    operands: ClassVar[range]
    """How many inputs it takes."""

    rows: ClassVar[tuple[RowRule, ...]]
    """How each input holds many rows: stacked on a new first axis, merged into its first axis, or
    shared by all. The last entry covers any further inputs, and the first covers the output.
    """

    def multiplications(self, op: Op) -> int:
        """A rough measure of the arithmetic in an op."""
        return max(op.inputs[0].size, op.output.size)


@dataclass(unsafe_hash=True, slots=True)
class Op:
    """A primitive on its tensors. `id` is that of the node that it came from.

    Like a `Tensor`, it is never changed, and is not frozen only because that is slower.
    """

    id: str
    primitive: Primitive
    inputs: tuple[Tensor, ...]
    output: Tensor

    @property
    def kind(self) -> str:
        return type(self.primitive).__name__

    @property
    def multiplications(self) -> int:
        return self.primitive.multiplications(self)


class Instruction(NamedTuple):
    """One of `formulas.FORMULAS` on registers, with the result converted to `dtype`."""

    function: str
    arguments: tuple[int, ...]
    dtype: DType
    a: float = 0.0
    b: float = 0.0


@immutable(eq=False)
class Elementwise(Primitive):
    """Inputs of any strides, all in the output's shape.

    The inputs are the first registers. Each instruction fills the next, and the last is the output.
    It is known by identity. Plans at all shapes share one, and so the work done on its program.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    operands = range(1, 9)
    rows = ("stack",)
    program: tuple[Instruction, ...]

    def register_types(self, inputs: Iterable[Tensor]) -> list[DType]:
        return [*(x.dtype for x in inputs), *(i.dtype for i in self.program)]


@immutable
class Copy(Primitive):
    """Writes each input, of any strides, to its place in the output: (strides, offset).

    The places do not overlap, and together they cover the output.
    """

    operands = range(1, 2**16)
    rows = ("stack",)
    places: tuple[tuple[Shape, int], ...]


@immutable
class Function:
    """One of `formulas.ACTIVATIONS` with its parameters."""

    name: str
    a: float = 0.0
    b: float = 0.0


@immutable
class Window:
    """A sliding window, as (height, width) pairs. With `Ceiling` it may overhang `after`."""

    kernel: Pair
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)


@immutable
class FloatProduct(Primitive):
    """A GEMM or convolution with its epilogue.

    It takes two factors, a constant bias along the last axis and perhaps a residual in the output's
    shape. The activations are applied in turn to the sum of the product, bias and residual.
    """

    operands = range(3, 5)
    activations: tuple[Function, ...]


@immutable
class Convolution(FloatProduct):
    """NHWC by weights [outputs, height, width, inputs / groups] of any strides."""

    rows = ("merge", "shared", "shared", "merge")
    window: Window
    groups: int
    model_multiplications: int = field(default=0, kw_only=True)
    """Those of one row of the whole model, by which a backend may price larger weights."""

    def multiplications(self, op: Op) -> int:
        return op.output.size * op.inputs[1].size // op.output.shape[-1]


@immutable
class MatMul(FloatProduct):
    """[..., m, k] by [..., k, n] with the same leading axes, both of any strides, except that the
    first has adjacent elements along k."""

    rows = ("stack", "stack", "shared", "stack")

    def multiplications(self, op: Op) -> int:
        return op.output.size * op.inputs[0].shape[-1]


@immutable
class IntegerConvolution(Primitive):
    """NHWC of int8 or uint8 by constant int8 weights [outputs, height, width, inputs / groups]
    of any strides, with a constant int32 bias and a constant float32 scale, both of [outputs]. A
    matrix product is a window of 1 by 1.

    `total = bias + sum((x - input_zero) * (w - weight_zero))` is exact in int32, and padding adds
    nothing to it. An int32 output is that total. An int8 or uint8 output is
    `clamp(round(float32(total) * scale) + output_zero, low, high)`: one float32 multiplication,
    rounded to the even integer on a tie, so that every machine gives the same bytes.
    """

    operands = range(4, 5)
    rows = ("merge", "shared", "shared", "shared", "merge")  # A backend may fuse a residual.
    window: Window
    groups: int
    input_zero: int
    weight_zero: int
    output_zero: int = 0
    low: int = 0
    high: int = 0
    model_multiplications: int = field(default=0, kw_only=True)
    """As in `Convolution`."""

    def multiplications(self, op: Op) -> int:
        return op.output.size * op.inputs[1].size // op.output.shape[-1]


@immutable
class Pooling(Primitive):
    """Over NHWC; planar data comes with one channel. A window wholly in padding gives 0.

    `Average` and `L2` divide by the window's size within the input, or with `counts_padding` within
    the padded input. `Response` is `x * (k + alpha * S) ** -beta`, where `S` sums the window's
    squares and the output has the input's shape. `Max` keeps a NaN.
    """

    operands = range(1, 2)
    rows = ("merge",)
    function: Literal["Max", "Average", "L2", "Response"]
    window: Window
    counts_padding: bool = False
    k: float = 0.0
    alpha: float = 0.0
    beta: float = 0.0

    def multiplications(self, op: Op) -> int:
        return op.output.size * self.window.kernel[0] * self.window.kernel[1]


@immutable
class AlongAxis(Primitive):
    """Works along the middle axis of [outer, length, inner]."""

    operands = range(1, 2)
    rows = ("merge", "shared")


@immutable
class Reduce(AlongAxis):
    """Gives [outer, 1, inner]. `Max` and `Min` keep a NaN."""

    function: Literal["Sum", "Mean", "Max", "Min", "Product"]


@immutable
class ArgReduce(AlongAxis):
    """Gives [outer, 1, inner] of int32 or int64: the first extreme, or the first NaN if any."""

    function: Literal["Max", "Min"]


@immutable
class Softmax(AlongAxis):
    log: bool


@immutable
class UnitLength(AlongAxis):
    """`x / sqrt(max(sum(x²), eps))`, and zeros where that root is 0."""

    eps: float


@immutable
class Standardise(AlongAxis):
    """`(x - mean) / sqrt(variance + eps) * scale + shift`, with both constants of `length`."""

    operands = range(3, 4)
    eps: float


@immutable
class Accumulate(AlongAxis):
    """The running sum or product, each element's own value included."""

    function: Literal["Sum", "Product"]


@immutable
class Resample(AlongAxis):
    """Gives [outer, count, inner] from constant int32 places and weights, both of [count, taps].

    Entry `i` is the sum of `x[places[i, t]] * weights[i, t]`, and the places are in range. An
    output of int8 or uint8 is that float32 sum, rounded to even and saturated. For it the taps are
    added in order and with no fused multiply-add, so that every machine gives the same bytes.
    """

    operands = range(3, 4)

    def multiplications(self, op: Op) -> int:
        return op.output.size * op.inputs[1].shape[1]


@immutable
class TopK(Primitive):
    """Gives the int32 places [outer, k] of the largest or smallest of [outer, length], in order.

    Equal values keep their order, and a NaN is larger than every number.
    """

    operands = range(1, 2)
    rows = ("merge",)
    largest: bool


@immutable
class Suppress(Primitive):
    """Non-maximum suppression of float32 boxes [batch, n, 4] by scores [batch, classes, n].

    A box is (low y, low x, high y, high x). For each class, the boxes that score above `threshold`
    are visited from the best, with equal scores in their order. One is kept unless, with a box
    kept before, `intersection > 0` and `intersection / union > overlap`. Gives the int32 places
    [batch, classes, limit] of the first kept, then -1. An input may have any stride along `batch`.
    """

    operands = range(2, 3)
    rows = ("merge",)
    overlap: float
    threshold: float


@immutable
class Scatter(Primitive):
    """A copy of [batch, length, inner] in which int32 or int64 indices [batch, count] name the
    entries that updates [batch, count, inner] replace or combine with, one after another.

    An input may have any stride along `batch`. Indices are checked as `Gather` checks them.
    """

    operands = range(3, 4)
    rows = ("merge",)
    function: Literal["Replace", "Add", "Mul", "Maximum", "Minimum"]


@immutable
class Gather(Primitive):
    """Picks from [batch, outer, length, inner] by int32 or int64 indices [batch, count].

    Either input may have any stride along `batch`. Gives [batch, outer, count, inner]. A negative
    index counts from the end; one out of range is a `RowError`. A table of [batch, 1, 256, 1] also
    takes indices of int8 or uint8, which cannot miss it.
    """

    operands = range(2, 3)
    rows = ("merge",)

    def multiplications(self, op: Op) -> int:
        return op.output.size


@immutable
class Trees(Primitive):
    """Decision trees on float rows [rows, features]. Gives float32 or float64 [rows, targets].

    The constants are int32 branches [n, 3], their thresholds [n] in the rows' type, int32 roots
    [trees], the leaves' values [leaves, width], and the int32 target of each leaf's first value.
    A branch is (feature, yes, no), and a row goes to `yes` if `row[feature] <= threshold`. Node
    `n + i` is leaf `i`, and a branch's children come after it. The values of the leaves that a row
    reaches are combined in float64, from 0 for a sum and from minus infinity for a maximum.
    """

    operands = range(6, 7)
    rows = ("merge", "shared")
    function: Literal["Sum", "Max"]

    def multiplications(self, op: Op) -> int:
        """A step down a tree takes about as long as 32 multiplications in a product."""
        x, branches, _, roots, *_ = op.inputs
        return 32 * x.shape[0] * roots.size * (1 + (branches.shape[0] // roots.size).bit_length())


@immutable
class Attention(Primitive):
    """`softmax(scale * q @ k + mask) @ v`. Only backends that ask for this fusion see it.

    Takes q [..., m, d], k [..., d, n], v [..., n, e] and a mask [..., m, n], of any strides, except
    that q has adjacent elements along d. The output is a permutation of a dense tensor, with
    adjacent elements along e. With `clears_nan`, a row of the softmax that is NaN becomes zeros.
    """

    operands = range(4, 5)
    rows = ("stack",)
    scale: float
    clears_nan: bool = False

    def multiplications(self, op: Op) -> int:
        q, _, v, mask = op.inputs
        return mask.size * (q.shape[-1] + v.shape[-1])
