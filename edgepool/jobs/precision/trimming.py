"""Picks the products to give back to float32, from the harm that each does. Pure functions."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from edgepool.ops import layers
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.quantiser.structure import Structure

_CONVERSION = 32
"""Converting or moving a value takes about as long as this many multiplications."""

_BESIDE_WINOGRAD = 0.2
"""Where float32 has Winograd's method, 8 bits save only about this share of their usual gain."""


def trimmed(
    found: Structure, harm: Mapping[str, float], kept: Collection[str], share: float
) -> list[str]:
    """The products of `kept` that do `share` of its harm, and save the most time.

    Neighbours go together where they can, since each border between precisions costs a conversion.
    """
    ids, sizes = list(found.work), {node.id: node.inputs[0] for node in found.convolutions}
    values = np.array([math.prod(found.shapes[sizes[id]]) if id in sizes else 0 for id in ids])
    borders = _CONVERSION * np.append(values, 0)
    tiled = {node.id for node in found.convolutions if _suits_winograd(node, found)}
    gains = np.array([found.work[id] * (_BESIDE_WINOGRAD if id in tiled else 1) for id in ids])
    gains = gains + borders[:-1]
    harms, is_kept = np.array([harm.get(id, 0) for id in ids]), np.isin(ids, list(kept))
    allowed = share * harms[is_kept].sum()
    while (excess := harms[is_kept].sum() - allowed) > 0:
        before, after = np.append(False, is_kept), np.append(is_kept, False)
        paid = borders * (before != after)
        # Each matrix is indexed by where a run starts and where it ends.
        lost = _over_runs(gains * is_kept - paid[:-1]) - paid
        lost += (borders * before)[:, np.newaxis] + borders * after
        worth = _over_runs(harms * is_kept).clip(0, excess) / lost.clip(1)
        start, end = np.unravel_index(worth.argmax(), worth.shape)
        if not worth[start, end]:
            break
        is_kept[start:end] = False
    return [id for id, stays in zip(ids, is_kept, strict=True) if stays]


def _suits_winograd(node: Node, found: Structure) -> bool:
    """Whether it has a dense 3x3 window, which moves a pixel at a time."""
    if not isinstance(layer := node.layer, layers.Convolution):
        return False
    taps = found.work[node.id] // math.prod(found.shapes[node.outputs[0]])
    is_plain = layer.groups == 1 and {*layer.strides, *layer.dilations} <= {1}
    return is_plain and taps == 9 * found.channels[node.inputs[0]]


def _over_runs(values: np.ndarray) -> np.ndarray:
    totals = np.append(0.0, np.cumsum(values))
    return np.asarray(totals - totals[:, np.newaxis])


def shared_out(total: float, run: Sequence[str], noises: Mapping[str, float]) -> dict[str, float]:
    """The estimates leave out the weights' errors, so no product's share is far below the mean."""
    own = np.array([noises.get(id, 0) for id in run])
    shares = own / (own.mean() or 1) + 1
    return dict(zip(run, total * shares / shares.sum(), strict=True))


def nodes_besides(graph: FrozenGraph, found: Structure, kept: Collection[str]) -> tuple[str, ...]:
    """The other products, and the nodes that follow each of them as far as the next product."""
    ids, is_kept = [], True
    for node in graph.data_nodes:
        is_kept = node.id in kept if node.id in found.work else is_kept
        ids += [] if is_kept else [node.id]
    return tuple(ids)
