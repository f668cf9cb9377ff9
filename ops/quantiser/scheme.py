"""All that was decided about a graph's precision. With the float graph it gives the narrow one."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any, NamedTuple, Self

import numpy as np

from edgepool.ops import wire
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import Node
from edgepool.ops.immutable import immutable
from edgepool.ops.layers import Quantisation

LEVELS = 255


class Grid(NamedTuple):
    """A tensor as uint8: `real = (stored - zero) * steps`, with a step for each channel on `axis`.

    The layers know only the largest step. The channels' `factors` go into the weights around them.
    """

    steps: Array
    zero: int
    axis: int

    @property
    def quantisation(self) -> Quantisation:
        return Quantisation("uint8", (float(self.steps.max()),), (self.zero,))

    @property
    def factors(self) -> Array:
        return np.asarray(self.steps / self.steps.max())


class Limits(NamedTuple):
    """Each channel's usual values. With a `share` they are levels of the grid, which that share of
    the values may pass. Without, they are real values. A row's values span at least `spread`."""

    low: Array
    high: Array
    axis: int
    share: float = 0
    spread: float = 0


@immutable
class Scheme:
    """`products` are the ids of the nodes that multiply in 8 bits, and `storing` of those whose
    output is 8 bits. `means` has the mean of each channel of the products' inputs.

    A row that passes a tensor's `limits` is computed in float. `float32_nodes` stay in float32
    where the rest is in `float16`.
    """

    products: tuple[str, ...] = ()
    storing: tuple[str, ...] = ()
    grids: Mapping[str, Grid] = field(default_factory=dict)
    means: Mapping[str, Array] = field(default_factory=dict)
    weight_bits: int = 8
    float16: bool = False
    float32_nodes: tuple[str, ...] = ()
    limits: Mapping[str, Limits] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        """Journals keep these, so a new field needs a default."""
        return wire.pack(vars(self))

    @classmethod
    def from_bytes(cls, packed: bytes) -> Self:
        own: dict[str, Any] = wire.unpack(packed)
        own["grids"] = {name: Grid(*grid) for name, grid in own["grids"].items()}
        own["limits"] = {name: Limits(*x) for name, x in own["limits"].items()}
        return cls(**own)


def before_activation(node: Node) -> str:
    """The name under which a convolution's sums have statistics and a grid."""
    return f"{node.outputs[0]} (before its activation)"
