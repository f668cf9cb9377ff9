"""ONNX Runtime's LSTM with 8-bit weights and float activations."""

from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.immutable import immutable
from edgepool.ops.layers.base import layer
from edgepool.ops.layers.lstm import Lstm
from edgepool.ops.layers.products import MatMul
from edgepool.ops.layers.quantised.integer import IntegerProduct
from edgepool.ops.layers.quantised.quantisation import DynamicQuantize
from edgepool.ops.layers.recurrent import Matrix, Weights


@immutable
class _IntegerMatrix(Matrix):
    """8-bit weights. Whatever they multiply is first quantised over its own range."""

    scale: Tensor
    zero: Tensor

    def product(self, lowering: Lowering, x: Tensor) -> Tensor:
        whole, scale, zero = DynamicQuantize().lower(lowering, x)
        product = IntegerProduct(MatMul(transpose_b=True))
        total = lowering.cast(product.lower(lowering, whole, self.values, zero, self.zero), x.dtype)
        return lowering.apply("Mul", total, lowering.apply("Mul", scale, self.scale))


@layer
class DynamicLstm(Lstm):
    """With 8-bit weights. The input, and each time step's output, are quantised as they come."""

    def lower(  # type: ignore[override]
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Tensor,
        recurrent: Tensor,
        bias: Tensor | None,
        lengths: Tensor | None,
        hidden: Tensor | None,
        cell: Tensor | None,
        peepholes: Tensor | None,
        weight_scale: Tensor,
        weight_zero: Tensor,
        recurrent_scale: Tensor,
        recurrent_zero: Tensor,
    ) -> tuple[Tensor, ...]:
        first = _IntegerMatrix(weights, weight_scale, weight_zero)
        others = Weights(
            _IntegerMatrix(recurrent, recurrent_scale, recurrent_zero), (peepholes, *[None] * 4)
        )
        return self.unrolled(lowering, x, first, bias, lengths, [hidden, cell], others)
