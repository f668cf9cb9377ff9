"""A layer between 8-bit tensors."""

import math

from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer
from edgepool.ops.layers.quantised import exact_products  # noqa: F401  # It registers with `exact`.
from edgepool.ops.layers.quantised.exact import Scales, exact
from edgepool.ops.layers.quantised.quantisation import Quantisation


@layer
class Quantised(Layer):
    """`layer` on the real values of its inputs, kept from `low` to `high` and stored as `output`.

    The first input has one scale and 8 bits. An input with no quantisation is taken as it is.
    """

    layer: Layer
    inputs: tuple[Quantisation | None, ...]
    output: Quantisation
    low: float = -math.inf
    high: float = math.inf

    @property
    def kind(self) -> str:
        return f"Quantised{self.layer.kind}"

    def lower(self, lowering: Lowering, x: Tensor, *others: Tensor | None) -> Tensor:
        for tensor, quantisation in zip((x, *others), self.inputs, strict=True):
            if tensor and quantisation and tensor.dtype != quantisation.dtype:
                raise ShapeError(f"{describe(tensor)} has a zero point of {quantisation.dtype}")
        scales = Scales(self.inputs, self.output, self.output.bounds(self.low, self.high))
        y = exact(self.layer, scales, lowering, x, *others)
        return y or scales.in_floats(lowering, self.layer, x, *others)
