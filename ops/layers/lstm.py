"""Long short-term memory."""

from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import layer
from edgepool.ops.layers.elementwise import Activation
from edgepool.ops.layers.normalisation import LayerNormalization
from edgepool.ops.layers.recurrent import SIGMOID, TANH, Matrix, Rnn, Weights, clipped, parts


@layer
class Lstm(Rnn):
    """The gates are input, output, forget and cell. The state is the output and the cell.

    `coupled` names a gate that is one less the other of input and forget. With `norm`, each gate
    is standardised and scaled by it before the bias is added.
    """

    gates = 4
    activations: tuple[Activation, ...] = (SIGMOID, TANH, TANH)
    coupled: str | None = None
    cell_clip: float = 0.0
    projection_clip: float = 0.0

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Tensor,
        recurrent: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
        cell: Tensor | None = None,
        peepholes: Tensor | None = None,
        projection: Tensor | None = None,
        projection_bias: Tensor | None = None,
        norm: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        width = recurrent.shape[recurrent.axis(0)]
        for vector, size in ((peepholes, width // 4 * 3), (norm, width), (bias, width)):
            if vector is not None and vector.shape != (size,):
                raise ShapeError(f"{describe(vector)} does not suit {describe(recurrent)}")
        others = Weights(
            Matrix(recurrent), (peepholes, projection, projection_bias, norm, norm and bias)
        )
        early = None if norm else bias
        return self.unrolled(lowering, x, Matrix(weights), early, lengths, [hidden, cell], others)

    def time_step(
        self, lowering: Lowering, x: Tensor, state: list[Tensor], weights: Weights
    ) -> list[Tensor]:
        apply, (hidden, cell) = lowering.apply, state
        peepholes, projection, projection_bias, norm, bias = weights.extras
        sums = parts(weights.recurrent.times(lowering, hidden, x), 4)

        def gate(index: int, cell: Tensor) -> Tensor:
            y = sums[index]
            if peepholes is not None and index < 3:
                y = apply("Add", y, apply("Mul", cell, parts(peepholes, 3)[index]))
            if norm is not None:
                affine = parts(norm, 4)[index], bias and parts(bias, 4)[index]
                y = LayerNormalization(eps=1e-8).lower(lowering, y, *affine)
            return self.activated(lowering, index // 3, y)

        admit, keep = gate(0, cell), gate(2, cell)
        if self.coupled == "input":
            admit = apply("Sub", 1, keep)
        elif self.coupled == "forget":
            keep = apply("Sub", 1, admit)
        cell = apply("Add", apply("Mul", keep, cell), apply("Mul", admit, gate(3, cell)))
        cell = clipped(lowering, cell, self.cell_clip)
        hidden = apply("Mul", gate(1, cell), self.activations[2].lower(lowering, cell))
        if projection is not None:
            hidden = Matrix(projection).times(lowering, hidden, projection_bias)
            hidden = clipped(lowering, hidden, self.projection_clip)
        return [hidden, cell]
