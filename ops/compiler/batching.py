"""Turns the plan for one row into the plan for many.

Each primitive has a rule that keeps rows apart, so a row's result cannot depend on its neighbours,
whatever the graph does with its first axis. A model exported with batch 1 batches like any other.
"""

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Op, RowRule
from edgepool.ops.compiler.tensor import MAX_ELEMENTS, Storage, Tensor


def most_rows(plan: Plan) -> int:
    """The most rows that `batched` can take: 1 if the rows must run one at a time."""
    if not all(map(_holds_rows, plan.ops)):
        return 1
    largest = max([x.size for op in plan.ops for x in _spread(op)], default=1)
    return max(1, MAX_ELEMENTS // max([largest, *(x.size for x in plan.inputs.values())]))


def _holds_rows(op: Op) -> bool:
    """An op cannot hold many rows if its weights come from the row, or if its rows cannot merge."""
    for x, rule in zip(op.inputs, _rules(op), strict=False):
        if rule == "shared" and not x.is_constant:
            return False
        if rule == "merge" and x.shape[0] > 1 and x.shape[0] * x.strides[0] != _row_stride(x):
            return False
    return not (isinstance(op.primitive, p.Convolution) and op.inputs[0].is_constant)


def _row_stride(x: Tensor) -> int:
    return x.storage.size if x.storage.constant is None else 0


def batched(plan: Plan, rows: int) -> Plan:
    """Every input and output gains a first axis of `rows`."""
    storages: dict[Storage, Storage] = {}

    def widen(x: Tensor, rule: RowRule) -> Tensor:
        if rule == "shared":
            return x
        storage, stride = x.storage, _row_stride(x)
        if stride:
            storage = storages.get(storage) or Storage(storage.dtype, rows * stride)
            storages[x.storage] = storage
        wide = Tensor(storage, (rows, *x.shape), (stride, *x.strides), x.offset)
        return wide if rule == "stack" else wide.viewed((rows * x.shape[0], *x.shape[1:]))

    def widen_op(op: Op) -> Op:
        primitive = op.primitive
        inputs = tuple(map(widen, op.inputs, _rules(op)))
        if isinstance(primitive, p.Copy):
            places = tuple(((op.output.size, *s), offset) for s, offset in primitive.places)
            primitive = p.Copy(places)
        wide = Op(op.id, primitive, inputs, widen(op.output, primitive.rows[0]))
        return _as_one_product(wide) if isinstance(primitive, p.MatMul) else wide

    return Plan(
        {name: widen(x, "stack") for name, x in plan.inputs.items()},
        {name: widen(x, "stack") for name, x in plan.outputs.items()},
        tuple(map(widen_op, plan.ops)),
        plan.is_narrowed,
    )


def _rules(op: Op) -> tuple[RowRule, ...]:
    rules = op.primitive.rows
    return rules + rules[-1:] * len(op.inputs)


def _spread(op: Op) -> list[Tensor]:
    return [op.output, *[x for x in op.inputs if x.storage.constant is None]]


def _as_one_product(op: Op) -> Op:
    """Rows that share their weights become more rows of one matrix."""
    a, b, bias, *residual = op.inputs
    if b.rank != 3 or b.strides[0]:
        return op
    depth, width = b.shape[1:]
    tall = a.reshaped((a.shape[0] * a.shape[1], depth))
    if tall is None:
        return op
    shape = tall.shape[0], width
    weights = Tensor(b.storage, b.shape[1:], b.strides[1:], b.offset)
    inputs = tall, weights, bias, *(x.viewed(shape) for x in residual)
    return Op(op.id, op.primitive, inputs, op.output.viewed(shape))
