"""Sequences that exporters use for `unbind`, `split` and `stack`. None exists at run time."""

from typing import NamedTuple

from edgepool.ops import layers
from edgepool.scheduler.importers.onnx.scope import NodeSite, operator
from edgepool.scheduler.importers.site import NotSupported


class _Pieces(NamedTuple):
    """A tensor that is split into a number of pieces not known yet."""

    layer: layers.Piece
    tensor: str
    sizes: str


def _sequence(site: NodeSite, value: _Pieces | list[str]) -> str:
    site.scope.sequences[site.node.output[0]] = value
    return site.builder.placeholder()


def _listed(site: NodeSite) -> list[str]:
    if not isinstance(tensors := site.scope.sequences.get(site.node.input[0]), list):
        raise NotSupported("on a sequence whose length the graph does not fix")
    return list(tensors)


def _position(site: NodeSite, index: int) -> int:
    if (position := site.constant(index)) is None:
        raise NotSupported("at a position that is not constant")
    return int(position.item())


@operator("SequenceConstruct", "SequenceEmpty")
def _construct(site: NodeSite) -> str:
    return _sequence(site, list(site.inputs))


@operator("SequenceInsert")
def _insert(site: NodeSite) -> str:
    tensors = _listed(site)
    tensors.insert(_position(site, 2) if site.input(2) else len(tensors), site.input(1))
    return _sequence(site, tensors)


@operator("SplitToSequence")
def _split(site: NodeSite) -> str:
    layer = layers.Piece(site.attribute("axis", 0), bool(site.attribute("keepdims", 1)))
    return _sequence(site, _Pieces(layer, site.input(0), site.input(1)))


@operator("SequenceAt")
def _at(site: NodeSite) -> str:
    if isinstance(pieces := site.scope.sequences.get(site.node.input[0]), _Pieces):
        return site.add(pieces.layer, pieces.tensor, site.input(1), pieces.sizes)
    return _listed(site)[_position(site, 1)]


@operator("ConcatFromSequence")
def _join(site: NodeSite) -> str:
    layer = layers.Stack if site.attribute("new_axis") else layers.Concat
    return site.add(layer(site.attribute("axis")), *_listed(site))
