"""Which ops the kernels take. The answer is the same on every CPU."""

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import FLOAT16, FLOAT32, DType, memoised, type_name

_FLOAT = ("float32",)
NUMBERS = (*_FLOAT, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_FLOAT_ONLY = (
    p.FloatProduct,
    p.Softmax,
    p.UnitLength,
    p.Standardise,
    p.Attention,
    p.Resample,
    p.Suppress,
    p.Trees,
)


def has_float16_kernel(op: Op) -> bool:
    """Whether a CPU with float16 arithmetic can run the op in that type."""
    match op.primitive:
        case p.Pooling(function="Max" | "Average") | p.Reduce(function="Mean" | "Sum" | "Max"):
            return True
    normalising = p.Softmax, p.UnitLength, p.Standardise
    moving = p.Copy, p.Gather, p.Resample
    return isinstance(
        op.primitive, (p.FloatProduct, p.Attention, p.Elementwise, *normalising, *moving)
    )


def makes_float16(op: Op) -> bool:
    """Whether the op rounds any value to float16."""
    if isinstance(op.primitive, p.Elementwise):
        return any(i.dtype == FLOAT16 for i in op.primitive.program)
    return op.output.dtype == FLOAT16 and not isinstance(op.primitive, p.Copy | p.Gather)


def _types(primitive: p.Primitive) -> tuple[str, ...] | None:
    """The types that the first input may have, or None for any."""
    match primitive:
        case p.Pooling(function="Max"):
            return (*_FLOAT, "int8", "uint8")
        case p.Pooling() | p.Reduce(function="Mean"):
            return _FLOAT
        case p.Reduce() | p.ArgReduce() | p.Accumulate() | p.TopK():
            return NUMBERS
        case p.Scatter(function=function) if function != "Replace":
            return NUMBERS
    return _FLOAT if isinstance(primitive, _FLOAT_ONLY) else None


def refusal(op: Op) -> str | None:
    primitive = op.primitive
    if isinstance(primitive, _FLOAT_ONLY) and op.inputs[0].dtype == FLOAT32:
        return None
    if isinstance(primitive, p.Elementwise):
        return _program_refusal(primitive, *[x.dtype for x in op.inputs])
    allowed, dtype = _types(primitive), type_name(op.inputs[0].dtype)
    if allowed is not None and dtype not in allowed:
        return f"its {op.kind} takes {', '.join(allowed)}, not {dtype}"
    return None


@memoised
def _program_refusal(primitive: p.Elementwise, *inputs: DType) -> str | None:
    types = [dtype.name for dtype in (*inputs, *(i.dtype for i in primitive.program))]
    for i in primitive.program:
        arguments = {types[register] for register in i.arguments}
        if "float64" in arguments and i.function != "Cast":
            return "it computes in float32, not float64"
        if {"float16", "float64"} <= {*arguments, i.dtype.name}:
            return "it does not convert between float16 and float64"
    return None
