"""Layers that rescale values by statistics of their neighbours."""

from typing import Literal

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.primitives import Pair, Pooling, Window
from edgepool.ops.compiler.tensor import Tensor, TensorInfo
from edgepool.ops.errors import ModelError, ShapeError
from edgepool.ops.layers.base import (
    Layer,
    Layout,
    channel_axis,
    is_plain_vector,
    layer,
    require_floats,
)
from edgepool.ops.layers.reductions import collapse
from edgepool.ops.layers.windows import channels_last, from_channels_last, pool


@layer
class L2Normalization(Layer):
    """`x / sqrt(max(sum(x²), eps))` over the channels, or over `axis` if that is given."""

    eps: float = 1e-12
    layout: Layout = "NCHW"
    axis: int | None = None

    def axes(self, x: Tensor) -> list[int]:
        return [channel_axis(x, self.layout) if self.axis is None else x.axis(self.axis)]

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        require_floats(x)
        unit = primitives.UnitLength(self.eps)
        return lowering.along(x, self.axes(x), lambda x: lowering.emit(unit, [x], x.shape))


@layer
class Normalization(Layer):
    """Local response: `x * (k + alpha * S) ** -beta`, where `S` sums squares within `size // 2`.

    With `exact_size`, an even window has `size` elements and leans forward, as in ONNX.
    """

    size: int
    alpha: float = 1.0
    beta: float = 1.0
    k: float = 1.0
    channel: Literal["Across", "Within"] = "Across"
    layout: Layout = "NCHW"
    exact_size: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size < 1:
            raise ModelError(f"Normalization needs a size of at least 1, not {self.size}.")

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        require_floats(x)
        if self.channel == "Within":
            if x.rank != 4:
                raise ShapeError(f"within a channel it takes two spatial axes, not {describe(x)}")
            image = channels_last(x, self.layout)
            sides = image.shape[1], image.shape[2]
            y = pool(lowering, image, self._pooling(sides), sides)
            return from_channels_last(y, self.layout)
        axis = channel_axis(x, self.layout)
        if (self.alpha, self.beta, self.k) == (1, 0.5, 0) and self._reach[0] >= x.shape[axis] - 1:
            return L2Normalization(0.0, axis=axis).lower(lowering, x)

        def across(x: Tensor) -> Tensor:
            outer, channels, inner = x.shape
            image = x.viewed((outer, 1, channels, inner))
            return lowering.emit(self._pooling((1, channels)), [image], image.shape).viewed(x.shape)

        return lowering.along(x, [axis], across)

    @property
    def _reach(self) -> Pair:
        return (self.size - self.exact_size) // 2, self.size // 2

    def _pooling(self, sides: Pair) -> Pooling:
        before, after = ((min(n, sides[0] - 1), min(n, sides[1] - 1)) for n in self._reach)
        kernel = before[0] + after[0] + 1, before[1] + after[1] + 1
        window = Window(kernel, before=before, after=after)
        return Pooling("Response", window, k=self.k, alpha=self.alpha, beta=self.beta)


@layer
class LayerNormalization(Layer):
    """Zero mean and unit variance over the axes from `axis` on, then a scale and a shift."""

    axis: int = -1
    eps: float = 1e-5

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        require_floats(x)
        axes, given = range(x.axis(self.axis), x.rank), []
        wanted = TensorInfo(x.dtype, x.shape[-1:])
        if len(axes) == 1 and all(v and is_plain_vector(v, wanted) for v in (scale, shift)):
            given, scale, shift = [v for v in (scale, shift) if v], None, None

        def standardise(x: Tensor) -> Tensor:
            vectors = given or [Tensor.neutral(value, x.dtype, x.shape[1]) for value in (1, 0)]
            return lowering.emit(primitives.Standardise(self.eps), [x, *vectors], x.shape)

        y = lowering.along(x, axes, standardise)
        y = y if scale is None else lowering.apply("Mul", y, scale)
        return y if shift is None else lowering.apply("Add", y, shift)


@layer
class RmsNormalization(Layer):
    """`scale * x / sqrt(mean(x²) + eps)`, with the mean over the axes from `axis` on."""

    axis: int = -1
    eps: float = 1e-5

    def lower(self, lowering: Lowering, x: Tensor, scale: Tensor) -> Tensor:
        require_floats(x, scale)
        apply, axes = lowering.apply, range(x.axis(self.axis), x.rank)
        mean = collapse(lowering, apply("Square", x), axes, primitives.Reduce("Mean"))
        return apply("Mul", apply("Mul", x, apply("Rsqrt", apply("Add", mean, self.eps))), scale)


@layer
class Softmax(Layer):
    """The softmax of `beta * x` over `axis`, or with `trailing` over it and all later axes."""

    axis: int = -1
    log: bool = False
    trailing: bool = False
    beta: float = 1.0

    def axes(self, x: Tensor) -> range:
        first = x.axis(self.axis)
        return range(first, x.rank if self.trailing else first + 1)

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        require_floats(x)
        x = x if self.beta == 1 else lowering.apply("Mul", x, self.beta)
        softmax = primitives.Softmax(self.log)
        y = lowering.along(x, self.axes(x), lambda x: lowering.emit(softmax, [x], x.shape))
        return _refined(lowering, y, self.axes(x)) if self.log else y


def _refined(lowering: Lowering, logs: Tensor, axes: range) -> Tensor:
    """Recomputes the log of a probability near 1, which rounds to 0, as `log1p(-others)`."""
    apply = lowering.apply
    dominates = apply("Greater", logs, -0.5)
    others = apply("Where", dominates, 0, apply("Exp", logs))
    rest = collapse(lowering, others, axes, primitives.Reduce("Sum"))
    return apply("Where", dominates, apply("Log1p", apply("Neg", rest)), logs)
