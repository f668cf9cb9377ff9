"""The blocks that ONNX Runtime's optimiser makes of BERT, and their quantised forms."""

import numpy as np

from edgepool.ops import layers
from edgepool.scheduler.importers.onnx.operators.microsoft import microsoft, scaled_product
from edgepool.scheduler.importers.onnx.scope import NodeSite
from edgepool.scheduler.importers.site import NotSupported, Results, integers


@microsoft("SkipLayerNormalization")
def _skip_normalization(site: NodeSite) -> Results:
    if site.wants(1) or site.wants(2):
        raise NotSupported("with its statistics as outputs")
    x = site.binary("Add", site.input(0), site.input(4)) if site.input(4) else site.input(0)
    x = site.binary("Add", x, site.input(1))
    layer = layers.LayerNormalization(-1, site.attribute("epsilon", 1e-12))
    return site.add(layer, x, site.input(2), site.input(3)), "", "", x


@microsoft("Attention", "QAttention")
def _attention(site: NodeSite) -> str:
    quantised = site.kind == "QAttention"
    unequal = len(set(site.attribute("qkv_hidden_sizes", ()))) > 1
    if any(site.inputs[8 if quantised else 4 :]) or unequal or site.attribute("do_rotary", 0):
        raise NotSupported("with a past, a bias on the scores, rotation or unequal sizes")
    if quantised:
        a, b = (tuple(map(site.input, places)) for places in ((0, 3, 6), (1, 4, 7)))
        projected = scaled_product(site, a, b, site.input(2))
    else:
        projected = site.add(layers.FullyConnected(keep_axes=True), *site.inputs[:3])
    layer = layers.SelfAttention(
        site.attribute("num_heads", 0),
        bool(site.attribute("unidirectional", 0)),
        site.attribute("scale", 0.0),
        site.attribute("mask_filter_value", -10000.0),
    )
    return site.add(layer, projected, site.input(5 if quantised else 3))


@microsoft("EmbedLayerNormalization", "QEmbedLayerNormalization")
def _embedding(site: NodeSite) -> Results:
    """Gives the normalised sum of three embeddings, each sequence's length, and that sum."""
    tokens, segments, mask, quantised = (
        site.input(0),
        site.input(1),
        site.input(7),
        "Q" in site.kind,
    )

    def weights(place: int) -> str:
        if not quantised:
            return site.input(place)
        return site.add(layers.Dequantize(), *(site.input(place + offset) for offset in (0, 6, 11)))

    length = site.entry(site.add(layers.ShapeOf(), tokens), 1)
    places = "" if quantised else site.input(8)
    places = places or site.add(layers.Range(), integers(0), length, integers(1))
    x = site.add(layers.Gather(), weights(2), tokens)
    x = site.binary("Add", x, site.add(layers.Gather(), weights(3), places))
    if segments:
        x = site.binary("Add", x, site.add(layers.Gather(), weights(4), segments))
    layer = layers.LayerNormalization(-1, site.attribute("epsilon", 1e-12))
    counted = mask or site.binary("Mul", tokens, np.zeros((), np.int32))
    lengths = site.add(layers.Reduce("Sum", (1,)), counted)
    return site.add(layer, x, weights(5), weights(6)), lengths, x
