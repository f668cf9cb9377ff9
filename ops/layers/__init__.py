"""The kinds of workload that a graph is made of."""

from edgepool.ops.layers.base import Layer
from edgepool.ops.layers.elementwise import (
    Activation,
    Cast,
    ChannelAffine,
    Clip,
    ElementwiseBinary,
    ElementwiseUnary,
    Where,
)
from edgepool.ops.layers.movement import Concat, Gather, Pad, Tile
from edgepool.ops.layers.normalisation import (
    L2Normalization,
    LayerNormalization,
    Normalization,
    Softmax,
)
from edgepool.ops.layers.products import FullyConnected, MatMul
from edgepool.ops.layers.reductions import ArgMinMax, GlobalPooling, Reduce
from edgepool.ops.layers.shapes import (
    Expand,
    Flatten,
    Identity,
    Reshape,
    ShapeOf,
    Slice,
    Split,
    Squeeze,
    Transpose,
    Unsqueeze,
)
from edgepool.ops.layers.windows import Convolution, Pooling2d

__all__ = [
    "Activation",
    "ArgMinMax",
    "Cast",
    "ChannelAffine",
    "Clip",
    "Concat",
    "Convolution",
    "ElementwiseBinary",
    "ElementwiseUnary",
    "Expand",
    "Flatten",
    "FullyConnected",
    "Gather",
    "GlobalPooling",
    "Identity",
    "L2Normalization",
    "Layer",
    "LayerNormalization",
    "MatMul",
    "Normalization",
    "Pad",
    "Pooling2d",
    "Reduce",
    "Reshape",
    "ShapeOf",
    "Slice",
    "Softmax",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
    "Where",
]
