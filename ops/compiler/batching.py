"""Turns the plan for one row into the plan for many.

Each primitive has a rule that keeps rows apart, so a row's result cannot depend on its neighbours,
whatever the graph does with its first axis. A model exported with batch 1 batches like any other.
"""

from dataclasses import replace

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Op, RowRule
from edgepool.ops.compiler.tensor import MAX_ELEMENTS, Storage, Tensor


class _NoRule(Exception):
    """An op cannot hold many rows, as when its weights come from the row."""


def most_rows(plan: Plan) -> int:
    """The most rows that `batched` can take: 1 if the rows must run one at a time."""
    try:
        batched(plan, 2)
    except _NoRule:
        return 1
    largest = max((x.size for op in plan.ops for x in _spread(op)), default=1)
    return max(1, MAX_ELEMENTS // max([largest, *(x.size for x in plan.inputs.values())]))


def batched(plan: Plan, rows: int) -> Plan:
    """Every input and output gains a first axis of `rows`."""
    storages: dict[Storage, Storage] = {}

    def widen(x: Tensor, rule: RowRule) -> Tensor:
        if rule == "shared":
            if not x.is_constant:
                raise _NoRule
            return x
        if x.is_constant:
            wide = Tensor(x.storage, (rows, *x.shape), (0, *x.strides), x.offset)
        else:
            storage = storages.setdefault(x.storage, Storage(x.dtype, rows * x.storage.size))
            wide = Tensor(storage, (rows, *x.shape), (x.storage.size, *x.strides), x.offset)
        merged = wide if rule == "stack" else wide.reshaped((rows * x.shape[0], *x.shape[1:]))
        if merged is None:
            raise _NoRule
        return merged

    def widen_op(op: Op) -> Op:
        primitive = op.primitive
        inputs = [widen(x, rule) for x, rule in zip(op.inputs, _rules(op), strict=True)]
        output = widen(op.output, primitive.rows[0])
        if isinstance(primitive, p.Copy):
            places = tuple(((op.output.size, *s), offset) for s, offset in primitive.places)
            primitive = p.Copy(places)
        if isinstance(primitive, p.Convolution) and op.inputs[0].is_constant:
            raise _NoRule
        wide = Op(op.id, primitive, tuple(inputs), output)
        return _as_one_product(wide) if isinstance(primitive, p.MatMul) else wide

    return Plan(
        {name: widen(x, "stack") for name, x in plan.inputs.items()},
        {name: widen(x, "stack") for name, x in plan.outputs.items()},
        tuple(map(widen_op, plan.ops)),
    )


def _rules(op: Op) -> list[RowRule]:
    rules = op.primitive.rows
    return [rules[min(index, len(rules) - 1)] for index in range(len(op.inputs))]


def _spread(op: Op) -> list[Tensor]:
    return [op.output, *(x for x in op.inputs if not x.is_constant)]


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
    return replace(op, inputs=inputs, output=op.output.viewed(shape))
