"""RNN, GRU and LSTM, one direction at a time."""

from edgepool.ops import layers
from edgepool.scheduler.importers.context import Results
from edgepool.scheduler.importers.onnx.operators.arithmetic import activation_named
from edgepool.scheduler.importers.onnx.scope import OnnxContext, operator

_USUAL = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_PARAMETERS = {"LeakyRelu": 1, "Elu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}
_SWAPPED = layers.Transpose((1, 0, 2))


def _activations(ctx: OnnxContext, kind: str, directions: int) -> list[layers.Activation]:
    """The lists of alphas and betas have entries only for the functions that take them."""
    names = ctx.attribute("activations", ()) or _USUAL[kind] * directions
    if len(names) < len(_USUAL[kind]) * directions:
        raise ctx.malformed(f"has only {len(names)} activations")
    alphas, betas = (iter(ctx.attribute(f"activation_{n}", ())) for n in ("alpha", "beta"))
    activations = []
    for name in names:
        alpha = next(alphas, None) if _PARAMETERS.get(name, 0) > 0 else None
        beta = next(betas, None) if _PARAMETERS.get(name, 0) > 1 else None
        activations.append(activation_named(name, alpha, beta))
    return activations


def unroll(
    ctx: OnnxContext, kind: str, weights: str, recurrent: str, quantisation: tuple[str, ...] = ()
) -> Results:
    """`quantisation` has the scales and zero points of 8-bit weights, for both matrices."""
    x, _, _, bias, lengths, hidden, cell, peepholes = map(ctx.input, range(8))
    direction, batch_first = ctx.attribute("direction", "forward"), ctx.attribute("layout", 0)
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    activations, each = _activations(ctx, kind, len(backwards)), len(_USUAL[kind])
    if batch_first:
        x, hidden, cell = (name and ctx.add(_SWAPPED, name) for name in (x, hidden, cell))
    results = []
    for index, reverse in enumerate(backwards):
        w, r, b, h, c, p = (
            name and ctx.entry(name, index)
            for name in (weights, recurrent, bias, hidden, cell, peepholes)
        )
        shared = tuple(activations[index * each :][:each]), ctx.attribute("clip", 0.0), reverse
        early, late = ctx.add_many(layers.Split(2), 2, b) if b else ("", "")
        if kind == "GRU":
            gru = layers.Gru(*shared, bool(ctx.attribute("linear_before_reset")))
            results.append(ctx.add_many(gru, 2, x, w, r, early, lengths, h, late))
            continue
        inputs = x, w, r, b and ctx.binary("Add", early, late), lengths, h
        if kind == "LSTM":
            coupled = "forget" if ctx.attribute("input_forget", 0) else None
            lstm = (layers.DynamicLstm if quantisation else layers.Lstm)(*shared, coupled)
            own = [ctx.entry(name, index) for name in quantisation]
            results.append(ctx.add_many(lstm, 3, *inputs, c, p, *own))
        else:
            results.append(ctx.add_many(layers.Rnn(*shared), 2, *inputs))
    outputs, *states = zip(*results, strict=True)
    y = ctx.add(layers.Stack(1), *outputs)
    y = ctx.add(layers.Transpose((2, 0, 1, 3)), y) if batch_first else y
    return y, *(ctx.add(layers.Stack(int(bool(batch_first))), *state) for state in states)


@operator(*_USUAL)
def _recurrent(ctx: OnnxContext) -> Results:
    return unroll(ctx, ctx.kind, ctx.input(1), ctx.input(2))
