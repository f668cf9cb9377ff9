"""Chooses a Winograd tile for a convolution, or none, by estimated cost."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Convolution, IntegerConvolution, Op
from edgepool.ops.compiler.replay.tape import opaque
from edgepool.ops.compiler.tensor import FLOAT16, DType, Shape, memoised, type_name
from edgepool.ops.compiler.winograd import INTEGER_METHOD, Method
from edgepool.ops.immutable import immutable
from edgepool.ops.neon.machine import InstructionSet, instruction_set
from edgepool.ops.neon.workloads.layout import ceil_div, evened, round_up
from edgepool.ops.neon.workloads.packing import ROW_MULTIPLE, Form
from edgepool.ops.runtime.cores import cache_bytes

_MOST_POINTS = {"float32": 7, "float16": 6}
"""With more, rounding would near 1e-4 in a deep network of float32, and 1e-2 in one of float16."""

_MOST_PLANES = 121
_MOST_WEIGHT_BYTES = 40 * 2**20
_MANY_IMAGES = 64
_PROHIBITIVE = 2**62
_BYTES_FOR_A_HUNDREDTH = 40 * 2**20
"""Weights may grow by this much for each hundredth of a model's multiplications that they save."""

# Costs are in vector multiply-adds, of which a core does about two a cycle.
_CACHED_TRANSFORM_COST, _TRANSFORM_COST = 6, 14
"""The cost of transforming one vector of one plane, within the second-level cache and beyond it."""

_BYTE_PRODUCT_COST = 1.15
"""A vector of direct products of bytes costs this many of Winograd's int16, as measured."""

_CACHED_PIXEL_BYTES = 1024
_ROWS_PER_PASS = 3 * ROW_MULTIPLE


@immutable
class Tiles:
    """One method on both axes of a convolution."""

    method: Method
    total: int
    form: Form

    @property
    def planes(self) -> int:
        return self.method.inputs**2

    @property
    def sums(self) -> int:
        """The number of planes after the products."""
        return self.method.points**2

    @property
    def cached_tiles(self) -> int:
        """How many tiles fit in the cache beside the weights."""
        room = cache_bytes(2) - self.planes * self.form.nbytes
        each = self.planes * self.form.depth + self.sums * self.form.columns
        return max(room // (self.form.word * each), 0)

    @property
    def per_part(self) -> int:
        """The tiles in a part: few if the weights are near at hand, and else many to share each
        fetch of them. A board has little cache beyond the second level, and slow memory.
        """
        if self.cached_tiles >= ROW_MULTIPLE // 2:
            return min(ROW_MULTIPLE // (1 if self.cached_tiles >= ROW_MULTIPLE else 2), self.total)
        from_memory = self.planes * self.form.nbytes > 8 * cache_bytes(2)
        near, far = (3, 6) if instruction_set().is_arm else (1, 3)
        return evened(self.total, (far if from_memory else near) * ROW_MULTIPLE, 6)

    @property
    def cost(self) -> float:
        lanes, form = self.form.lanes, self.form
        vectors = self.planes * ceil_div(form.depth, lanes)
        vectors += self.sums * ceil_div(form.columns, lanes)
        cached = form.word * (form.depth + form.columns) <= _CACHED_PIXEL_BYTES
        each: float = _CACHED_TRANSFORM_COST if cached else _TRANSFORM_COST
        if instruction_set().family == "avx2":  # Its 16 registers hold a line of 6, but no more.
            each *= max(self.method.inputs / 6, 1) ** 2
        return self.planes * _product_cost(form, self.total) + each * self.total * vectors


def _product_cost(form: Form, rows: int) -> float:
    """The cost of a GEMM: multiplying, and fetching the weights.

    A desktop core fetches 8 bytes a cycle, partly while it multiplies. A board has 2 to 5 for all
    its cores, so its weights are counted once, at that rate and with no overlap.
    """
    isa = instruction_set()
    multiplying = round_up(rows, 2 if isa.is_arm else 3) * form.nbytes / (4 * isa.lanes)
    if isa.is_arm:
        return multiplying + form.nbytes / 2.2
    return math.hypot(multiplying, form.nbytes / 4 * ceil_div(rows, _ROWS_PER_PASS))


def pays_on_bytes(isa: InstructionSet) -> bool:
    """The method has a quarter of the products, and x86 multiplies int16 at least half as fast."""
    return not isa.is_arm


def has_methods(op: Op) -> bool:
    """Whether the op is a convolution of a kind that Winograd's method can compute here."""
    primitive = op.primitive
    if not isinstance(primitive, Convolution | IntegerConvolution) or primitive.groups > 1:
        return False
    window = primitive.window
    taps, stride = window.kernel[0], window.strides[0]
    square = window.kernel[1] == taps and window.strides[1] == stride and window.dilations == (1, 1)
    if not (square and op.inputs[1].is_constant and stride < min(taps, 3)):
        return False
    is_float = isinstance(primitive, Convolution)
    return is_float or ((taps, stride) == (3, 1) and pays_on_bytes(instruction_set()))


def _priced(op: Op, multiplications: int) -> Op:
    assert isinstance(op.primitive, Convolution | IntegerConvolution)
    return replace(op, primitive=replace(op.primitive, model_multiplications=multiplications))


def price_memory(plan: Plan) -> Plan:
    """Lets a layer's weights grow only where that saves a share of the whole model's time."""
    return plan.with_ops(
        _priced(op, plan.multiplications) if has_methods(op) else op for op in plan.ops
    )


def within_budget(plan: Plan, may_grow: Callable[[Hashable, int], bool]) -> Plan:
    """Prices Winograd out of each layer whose weights, in every form that it uses, may not grow."""
    return plan.with_ops(
        _priced(op, _PROHIBITIVE) if has_methods(op) and not _may_use_tiles(op, may_grow) else op
        for op in plan.ops
    )


@opaque
def _may_use_tiles(op: Op, may_grow: Callable[[Hashable, int], bool]) -> bool:
    """A replayed plan asks again, since a new size may need weights in a new form."""
    forms = {
        (tiles.method, tiles.planes * tiles.form.nbytes) if tiles else None
        for tiles in (best_tiles(op, 2**n) for n in range(_MANY_IMAGES.bit_length()))
    }
    plain = 0 if None in forms else op.inputs[1].storage.nbytes
    growth = sum(form[1] for form in forms if form) - plain
    return forms == {None} or may_grow((op.id, frozenset(forms)), growth)


def direct_cost(op: Op) -> float:
    return _direct_cost(op.inputs[1].shape, op.output.shape, op.output.dtype)


def _direct_cost(weights: Shape, output: Shape, dtype: DType) -> float:
    depth, rows = math.prod(weights[1:]), math.prod(output[:3])
    if dtype.kind == "f":
        return _product_cost(Form.of_floats(dtype, 1, depth, weights[0]), rows)
    return _BYTE_PRODUCT_COST * _product_cost(Form(1, depth // 4, weights[0], "shorts"), rows)


@memoised
def methods(taps: int, stride: int, element: str) -> list[Method]:
    counts = range(4, _MOST_POINTS[element] + 1)
    found = [Method(points - ceil_div(taps, stride) + 1, taps, stride) for points in counts]
    return [m for m in found if m.outputs > 1 and m.inputs**2 <= _MOST_PLANES]


def best_tiles(op: Op, rows: int = 1) -> Tiles | None:
    """The cheapest tiles, or None if indirect convolution is expected to be about as quick."""
    if not has_methods(op):
        return None
    primitive, (x, weights) = op.primitive, op.inputs[:2]
    assert isinstance(primitive, Convolution | IntegerConvolution)
    byte_cost = primitive.model_multiplications / (100 * _BYTES_FOR_A_HUNDREDTH)
    output = rows * op.output.shape[0], *op.output.shape[1:]
    return _best_tiles(weights.shape, output, primitive.window.strides[0], x.dtype, byte_cost)


@memoised
def _best_tiles(
    weights: Shape, output: Shape, stride: int, dtype: DType, byte_cost: float
) -> Tiles | None:
    """Each method needs weights of its own, so all batch sizes make do with one or two.

    A board keeps the best for one image. That is also the best for four images on each of its four
    cores, and in float16 it keeps a row's rounding the same in any batch.
    """
    (images, height, width, outputs), (_, taps, _, inputs) = output, weights
    if dtype.kind == "f":
        form = Form.of_floats(dtype, 1, inputs, outputs)
        known = methods(taps, stride, type_name(dtype))
    else:
        form, known = Form(1, ceil_div(inputs, 2), outputs, "shorts"), [INTEGER_METHOD]
        byte_cost /= 2

    def tiles(m: Method, images: int) -> Tiles:
        return Tiles(m, images * ceil_div(height, m.outputs) * ceil_div(width, m.outputs), form)

    def cheapest(choices: Iterable[Method | None], images: int) -> Method | None:
        def cost(m: Method | None) -> float:
            if m is None:
                return 0.9 * _direct_cost(weights, (images, *output[1:]), dtype)
            growth = (m.inputs**2 - taps**2) * form.nbytes
            return tiles(m, images).cost + images * growth * byte_cost / form.lanes

        return min(choices, key=cost)

    choices = [None, *(m for m in known if m.inputs**2 * form.nbytes <= _MOST_WEIGHT_BYTES)]
    best = cheapest(choices, 1)
    if images > 1 and not instruction_set().is_arm and dtype != FLOAT16:
        best = cheapest([None, best, cheapest(choices, _MANY_IMAGES)], images)
    return None if best is None else tiles(best, images)
