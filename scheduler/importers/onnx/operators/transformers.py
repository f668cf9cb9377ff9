"""The blocks that ONNX Runtime's optimiser makes of BERT, and their quantised forms."""

import numpy as np

from edgepool.ops import layers
from edgepool.scheduler.importers.context import Results, UnsupportedForm, integers
from edgepool.scheduler.importers.onnx.operators.microsoft import microsoft, scaled_product
from edgepool.scheduler.importers.onnx.scope import OnnxContext


@microsoft("SkipLayerNormalization")
def _skip_normalization(ctx: OnnxContext) -> Results:
    if ctx.wants(1) or ctx.wants(2):
        raise UnsupportedForm("with its statistics as outputs")
    x = ctx.binary("Add", ctx.input(0), ctx.input(4)) if ctx.input(4) else ctx.input(0)
    x = ctx.binary("Add", x, ctx.input(1))
    layer = layers.LayerNormalization(-1, ctx.attribute("epsilon", 1e-12))
    return ctx.add(layer, x, ctx.input(2), ctx.input(3)), "", "", x


@microsoft("Attention", "QAttention")
def _attention(ctx: OnnxContext) -> str:
    quantised = ctx.kind == "QAttention"
    unequal = len(set(ctx.attribute("qkv_hidden_sizes", ()))) > 1
    if any(ctx.inputs[8 if quantised else 4 :]) or unequal or ctx.attribute("do_rotary", 0):
        raise UnsupportedForm("with a past, a bias on the scores, rotation or unequal sizes")
    if quantised:
        a, b = (tuple(map(ctx.input, places)) for places in ((0, 3, 6), (1, 4, 7)))
        projected = scaled_product(ctx, a, b, ctx.input(2))
    else:
        projected = ctx.add(layers.FullyConnected(keep_axes=True), *ctx.inputs[:3])
    layer = layers.SelfAttention(
        ctx.attribute("num_heads", 0),
        bool(ctx.attribute("unidirectional", 0)),
        ctx.attribute("scale", 0.0),
        ctx.attribute("mask_filter_value", -10000.0),
    )
    return ctx.add(layer, projected, ctx.input(5 if quantised else 3))


@microsoft("EmbedLayerNormalization", "QEmbedLayerNormalization")
def _embedding(ctx: OnnxContext) -> Results:
    """Gives the normalised sum of three embeddings, each sequence's length, and that sum."""
    tokens, segments, mask, quantised = (
        ctx.input(0),
        ctx.input(1),
        ctx.input(7),
        "Q" in ctx.kind,
    )

    def weights(place: int) -> str:
        if not quantised:
            return ctx.input(place)
        return ctx.add(layers.Dequantize(), *(ctx.input(place + offset) for offset in (0, 6, 11)))

    length = ctx.entry(ctx.add(layers.ShapeOf(), tokens), 1)
    places = "" if quantised else ctx.input(8)
    places = places or ctx.add(layers.Range(), integers(0), length, integers(1))
    x = ctx.add(layers.Gather(), weights(2), tokens)
    x = ctx.binary("Add", x, ctx.add(layers.Gather(), weights(3), places))
    if segments:
        x = ctx.binary("Add", x, ctx.add(layers.Gather(), weights(4), segments))
    layer = layers.LayerNormalization(-1, ctx.attribute("epsilon", 1e-12))
    counted = mask or ctx.binary("Mul", tokens, np.zeros((), np.int32))
    lengths = ctx.add(layers.Reduce("Sum", (1,)), counted)
    return ctx.add(layer, x, weights(5), weights(6)), lengths, x
