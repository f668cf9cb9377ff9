"""The layers that a graph is made of. Each lowers itself to the compiler's primitives."""

from edgepool.ops.layers.attention import MultiHeadAttention, RotaryEmbedding, SelfAttention
from edgepool.ops.layers.base import Layer
from edgepool.ops.layers.blocks import BatchToSpace, DepthToSpace, SpaceToBatch, SpaceToDepth
from edgepool.ops.layers.contraction import Einsum
from edgepool.ops.layers.convolutions import Convolution
from edgepool.ops.layers.detection import DetectionPostProcess, NonMaxSuppression
from edgepool.ops.layers.elementwise import (
    Activation,
    Cast,
    ChannelAffine,
    Clip,
    ElementwiseBinary,
    ElementwiseUnary,
    Where,
)
from edgepool.ops.layers.fourier import Fourier, Frames
from edgepool.ops.layers.generators import Band, Fill, Noise, Range
from edgepool.ops.layers.indexing import (
    Gather,
    GatherElements,
    GatherNd,
    OneHot,
    ScatterElements,
    ScatterNd,
)
from edgepool.ops.layers.lstm import Lstm
from edgepool.ops.layers.movement import Concat, Pad, Paste, Stack, Tile
from edgepool.ops.layers.normalisation import (
    L2Normalization,
    LayerNormalization,
    Normalization,
    RmsNormalization,
    Softmax,
)
from edgepool.ops.layers.ordering import Cumulative, NonZero, ReverseSequence, TopK, Unravel
from edgepool.ops.layers.products import FullyConnected, MatMul
from edgepool.ops.layers.quantised.dynamic_lstm import DynamicLstm
from edgepool.ops.layers.quantised.integer import IntegerProduct
from edgepool.ops.layers.quantised.layer import Quantised
from edgepool.ops.layers.quantised.lstm import QuantisedLstm
from edgepool.ops.layers.quantised.quantisation import (
    Dequantize,
    DynamicQuantize,
    Quantisation,
    Quantize,
)
from edgepool.ops.layers.quantised.scaled import (
    IsWithin,
    QuantizeRows,
    ScaledConvolution,
    ScaledMatMul,
    SpreadNaN,
)
from edgepool.ops.layers.recurrent import Gru, Rnn
from edgepool.ops.layers.reductions import ArgMinMax, GlobalPooling, Reduce
from edgepool.ops.layers.resizing import Resize
from edgepool.ops.layers.sampling import GridSample, RoiAlign
from edgepool.ops.layers.shapes import (
    Expand,
    Flatten,
    Identity,
    MoveAxis,
    Reshape,
    ShapeOf,
    Squeeze,
    Transpose,
    Unsqueeze,
)
from edgepool.ops.layers.slices import Crop, Piece, Reverse, Slice, Split, StridedSlice
from edgepool.ops.layers.tabular import Lookup, PairwiseCoupling, Trees
from edgepool.ops.layers.transposed import TransposeConvolution
from edgepool.ops.layers.windows import Pooling2d, PoolingIndices
