"""Layers that copy elements to new places."""

from typing import Literal

from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.primitives import Copy
from edgepool.ops.compiler.tensor import Tensor, checked_axis, checked_size
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer


@layer
class Concat(Layer):
    axis: int

    def lower(self, lowering: Lowering, first: Tensor, *others: Tensor) -> Tensor:
        return lowering.concatenate((first, *others), first.axis(self.axis))


@layer
class Stack(Layer):
    """Joins tensors of one shape along a new axis."""

    axis: int = 0

    def lower(self, lowering: Lowering, first: Tensor, *others: Tensor) -> Tensor:
        axis = checked_axis(self.axis, first.rank + 1)
        layers = [x.viewed((*x.shape[:axis], 1, *x.shape[axis:])) for x in (first, *others)]
        return lowering.concatenate(layers, axis)


@layer
class Paste(Layer):
    """`x` with `patch` in the place `starts`, which is moved back until the patch fits."""

    def lower(self, lowering: Lowering, x: Tensor, patch: Tensor, starts: Tensor) -> Tensor:
        wanted = lowering.integers(starts)
        room = [side - length for side, length in zip(x.shape, patch.shape, strict=False)]
        if not len(wanted) == x.rank == patch.rank or min(room, default=0) < 0:
            raise ShapeError(f"{describe(patch)} does not fit in {describe(x)} at {wanted}")
        corner, pieces = [0] * x.rank, []
        rest = x
        for axis, length in enumerate(patch.shape):
            start = min(max(wanted[axis], 0), room[axis])
            for part in (range(start), range(start + length, x.shape[axis])):
                corner[axis] = part.start
                pieces.append((rest.sliced(axis, part), tuple(corner)))
            rest, corner[axis] = rest.sliced(axis, range(start, start + length)), start
        return lowering.assemble(x.shape, [*pieces, (patch, tuple(corner))])


@layer
class Tile(Layer):
    def lower(self, lowering: Lowering, x: Tensor, repeats: Tensor) -> Tensor:
        counts = lowering.integers(repeats)
        if len(counts) != x.rank or min(counts, default=0) < 0:
            raise ShapeError(f"{len(counts)} repeats do not suit {describe(x)}")
        pairs = list(zip(counts, x.shape, strict=True))
        spread = x.viewed([n for side in x.shape for n in (1, side)])
        repeated = spread.broadcast([n for pair in pairs for n in pair])
        return lowering.reshape(repeated, [count * side for count, side in pairs])


@layer
class Pad(Layer):
    """`pads` holds every axis's count before, then every count after. A negative count crops."""

    mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant"

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        pads: Tensor,
        value: Tensor | None = None,
        axes: Tensor | None = None,
    ) -> Tensor:
        counts = lowering.integers(pads)
        chosen = range(x.rank) if axes is None else [x.axis(i) for i in lowering.integers(axes)]
        if len(counts) != 2 * len(chosen) or len(set(chosen)) != len(chosen):
            raise ShapeError(f"{len(counts)} pads do not suit {len(chosen)} axes")
        fill = lowering.reshape(value, ()) if value and value.size else Tensor.of(0, x.dtype)
        margins = {}
        for axis, before, after in zip(chosen, counts, counts[len(chosen) :], strict=False):
            side = x.shape[axis]
            length = checked_size([before + side + after])
            x = x.part(axis, max(-before, 0), max(side + min(before, 0) + min(after, 0), 0))
            first = min(max(before, 0), length)
            margins[axis] = first, length - first - x.shape[axis]
        sides = [side + sum(margins.get(axis, ())) for axis, side in enumerate(x.shape)]
        checked_size(sides)
        if self.mode == "constant":
            return framed(lowering, x, margins, fill)
        for axis, (before, after) in margins.items():
            x = lowering.concatenate(self._continued(x, axis, before, after), axis)
        return x

    def _continued(self, x: Tensor, axis: int, before: int, after: int) -> list[Tensor]:
        """The pieces along one axis: a period of the pattern, repeated and cut to length."""
        side = x.shape[axis]
        if not (before or after):
            return [x]
        if not side:
            raise ShapeError(f"axis {axis} is empty, so {self.mode} padding has nothing to repeat")
        if self.mode == "edge" or side == 1:
            first, last = (x.sliced(axis, range(i, i + 1)) for i in (0, side - 1))
            return [_stretched(first, axis, before), x, _stretched(last, axis, after)]
        forward = range(side)
        backs = {"reflect": forward[-2:0:-1], "symmetric": forward[::-1], "wrap": range(0)}
        back = backs[self.mode]
        pieces: list[Tensor] = []
        position = -before
        while position < side + after and len(pieces) <= Copy.operands.stop:
            phase = position % (side + len(back))
            run = forward[phase:] if phase < side else back[phase - side :]
            pieces.append(x.sliced(axis, run[: side + after - position]))
            position += len(run)
        return pieces


def _stretched(x: Tensor, axis: int, length: int) -> Tensor:
    return x.broadcast((*x.shape[:axis], length, *x.shape[axis + 1 :]))


def framed(
    lowering: Lowering, x: Tensor, margins: dict[int, tuple[int, int]], fill: Tensor
) -> Tensor:
    """`x` padded with `fill` by the (before, after) margins of some axes, in one copy."""
    corner = [margins.get(axis, (0, 0))[0] for axis in range(x.rank)]
    sides = list(x.shape)
    pieces = [(x, tuple(corner))]
    for axis, (before, after) in margins.items():
        for start, length in ((0, before), (before + sides[axis], after)):
            slab = fill.broadcast((*sides[:axis], length, *sides[axis + 1 :]))
            pieces.append((slab, (*corner[:axis], start, *corner[axis + 1 :])))
        corner[axis], sides[axis] = 0, before + sides[axis] + after
    return lowering.assemble(tuple(sides), pieces)
