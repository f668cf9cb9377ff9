"""Sequences that exporters use for `unbind`, `split` and `stack`. None exists at run time."""

from typing import NamedTuple

from edgepool.ops import layers
from edgepool.scheduler.importers.context import UnsupportedForm
from edgepool.scheduler.importers.onnx.scope import OnnxContext, operator


class _PendingSplit(NamedTuple):
    """A tensor that is split into a number of pieces not known yet."""

    layer: layers.Piece
    tensor: str
    sizes: str


def _sequence(ctx: OnnxContext, value: _PendingSplit | list[str]) -> str:
    ctx.scope.sequences[ctx.node.output[0]] = value
    return ctx.builder.placeholder()


def _listed(ctx: OnnxContext) -> list[str]:
    if not isinstance(tensors := ctx.scope.sequences.get(ctx.node.input[0]), list):
        raise UnsupportedForm("on a sequence whose length the graph does not fix")
    return list(tensors)


def _position(ctx: OnnxContext, index: int) -> int:
    if (position := ctx.constant(index)) is None:
        raise UnsupportedForm("at a position that is not constant")
    return int(position.item())


@operator("SequenceConstruct", "SequenceEmpty")
def _construct(ctx: OnnxContext) -> str:
    return _sequence(ctx, list(ctx.inputs))


@operator("SequenceInsert")
def _insert(ctx: OnnxContext) -> str:
    tensors = _listed(ctx)
    tensors.insert(_position(ctx, 2) if ctx.input(2) else len(tensors), ctx.input(1))
    return _sequence(ctx, tensors)


@operator("SplitToSequence")
def _split(ctx: OnnxContext) -> str:
    layer = layers.Piece(ctx.attribute("axis", 0), bool(ctx.attribute("keepdims", 1)))
    return _sequence(ctx, _PendingSplit(layer, ctx.input(0), ctx.input(1)))


@operator("SequenceAt")
def _at(ctx: OnnxContext) -> str:
    if isinstance(pieces := ctx.scope.sequences.get(ctx.node.input[0]), _PendingSplit):
        return ctx.add(pieces.layer, pieces.tensor, ctx.input(1), pieces.sizes)
    return _listed(ctx)[_position(ctx, 1)]


@operator("ConcatFromSequence")
def _join(ctx: OnnxContext) -> str:
    layer = layers.Stack if ctx.attribute("new_axis") else layers.Concat
    return ctx.add(layer(ctx.attribute("axis")), *_listed(ctx))
