"""The blocks that ONNX Runtime's optimiser makes of transformers, and their quantised forms."""

import numpy as np

from edgepool.ops import layers
from edgepool.scheduler.importers.context import Results, UnsupportedForm, integers
from edgepool.scheduler.importers.onnx.operators.microsoft import scaled_product
from edgepool.scheduler.importers.onnx.scope import OnnxContext, microsoft


@microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_normalization(ctx: OnnxContext) -> Results:
    if ctx.wants(1) or ctx.wants(2):
        raise UnsupportedForm("with its statistics as outputs")
    is_rms, epsilon = "Simplified" in ctx.kind, ctx.attribute("epsilon", 1e-12)
    x = ctx.binary("Add", ctx.biased(ctx.input(0), ctx.input(3 if is_rms else 4)), ctx.input(1))
    if is_rms:
        return ctx.add(layers.RmsNormalization(-1, epsilon), x, ctx.input(2)), "", "", x
    return ctx.add(layers.LayerNormalization(-1, epsilon), x, ctx.input(2), ctx.input(3)), "", "", x


def _attend(ctx: OnnxContext, *inputs: str) -> tuple[str, ...]:
    layer = layers.MultiHeadAttention(
        ctx.required("num_heads", int),
        bool(ctx.attribute("unidirectional", 0)),
        ctx.attribute("scale", 0.0),
        ctx.attribute("mask_filter_value", -10000.0),
    )
    return ctx.add_many(layer, 3, *inputs)


@microsoft("Attention", "QAttention")
def _attention(ctx: OnnxContext) -> Results:
    """The past keys and values come stacked in one tensor, and the present ones leave so."""
    if ctx.attribute("do_rotary", 0) or ctx.attribute("past_present_share_buffer", 0):
        raise UnsupportedForm("with rotary embedding or a shared buffer for the past")
    if ctx.kind == "QAttention":
        a, b = (tuple(map(ctx.input, places)) for places in ((0, 3, 6), (1, 4, 7)))
        projected = scaled_product(ctx, a, b, ctx.input(2))
        mask, past, bias = ctx.input(5), ctx.input(8), ""
    else:
        projected = ctx.add(layers.FullyConnected(keep_axes=True), *ctx.inputs[:3])
        mask, past, bias = map(ctx.input, (3, 4, 5))
    widths = ctx.attribute("qkv_hidden_sizes", ())
    parts = ctx.add_many(layers.Split(3, -1), 3, projected, integers(*widths) if widths else None)
    y, *present = _attend(ctx, *parts, mask, bias, *(past and ctx.entry(past, i) for i in (0, 1)))
    return (y, ctx.add(layers.Stack(), *present)) if ctx.wants(1) else y


@microsoft("MultiHeadAttention")
def _multi_head_attention(ctx: OnnxContext) -> Results:
    if not ctx.input(1) or not ctx.input(2) or any(ctx.inputs[8:]):
        raise UnsupportedForm("with packed inputs or a shared buffer for the past")
    parts = ctx.inputs[:3]
    if ctx.input(3):
        widths = [ctx.add(layers.ShapeOf(-1), x) for x in parts]
        biases = ctx.add_many(layers.Split(3), 3, ctx.input(3), ctx.add(layers.Concat(0), *widths))
        parts = tuple(map(ctx.biased, parts, biases))
    return _attend(ctx, *parts, *ctx.inputs[4:8])


@microsoft("RotaryEmbedding")
def _rotary_embedding(ctx: OnnxContext) -> str:
    if ctx.attribute("is_packed_batching", 0) or ctx.attribute("scale", 1.0) != 1:
        raise UnsupportedForm("with packed batches or a scale")
    x, places, *tables = map(ctx.input, range(4))
    if turned := ctx.attribute("rotary_embedding_dim", 0):
        bounds = integers(0), integers(turned // 2), integers(1)
        tables = [ctx.add(layers.Slice(), table, *bounds) for table in tables]
    heads, interleaved = ctx.attribute("num_heads", 0), bool(ctx.attribute("interleaved", 0))
    return ctx.add(layers.RotaryEmbedding(heads, interleaved), x, places, *tables)


@microsoft("EmbedLayerNormalization", "QEmbedLayerNormalization")
def _embedding(ctx: OnnxContext) -> Results:
    """Gives the normalised sum of three embeddings, each sequence's length, and that sum."""
    tokens, segments, mask = map(ctx.input, (0, 1, 7))
    quantised = ctx.kind.startswith("Q")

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
