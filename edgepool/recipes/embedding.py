"""The head that `--embed` adds: one vector of length 1 for each row, as the publisher makes it."""

from typing import NamedTuple

import numpy as np

from edgepool.ops import layers
from edgepool.ops.errors import InputError
from edgepool.ops.graph.builder import GraphBuilder, Source
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.rows.decode import GEOMETRY
from edgepool.options import JobOptions
from edgepool.recipes import heads
from edgepool.recipes.sentence_modules import SentenceModules, Weighted, digest
from edgepool.recipes.token_ports import ports_for

EMBEDDING = "embedding"
_OWN_NAMES = ("sentence_embedding", "sentence_embeddings", "text_embeds", "image_embeds")
_ADDED_MASK = "embed.mask"


class Embedding(NamedTuple):
    """`pools_tokens` is false where the model itself gives one vector a row."""

    graph: FrozenGraph
    pools_tokens: bool
    revisions: tuple[str, ...]


def with_embedding(
    graph: FrozenGraph,
    tensors: heads.Tensors,
    model: str | None,
    options: JobOptions,
    is_padded: bool,
    has_prefix: bool,
) -> Embedding:
    """`is_padded` says that rows hold padding even if the model takes no mask. It then gets one."""
    ids = ports_for(graph.inputs, "ids")
    is_whole = bool(ids) and tensors[ids[0].name].dtype.kind in "iu"
    length = tensors[ids[0].name].shape if is_whole else ()
    takes_tokens = len(length) in (1, 2)
    shapes = {port.name: heads.info(tensors, port).shape for port in heads.own_outputs(graph)}
    # A model whose tokens have no batch axis may give its outputs none either.
    unbatched = {n for n, s in shapes.items() if len(length) == 1 and s[:-1] in ((), length)}
    ranks = {name: len(shape) + (name in unbatched) for name, shape in shapes.items()}
    first = next((name for rank in (3, 2) for name in ranks if ranks[name] == rank), None)
    if first is None:
        raise InputError(f"--embed needs an output of [rows, tokens, values]. See {list(ranks)}.")
    name = next((name for name in _OWN_NAMES if ranks.get(name) == 2), first)
    revisions = [] if name == first else ["the model's own embedding"]

    asked = "mean" if options.embed == "auto" else str(options.embed)
    modules = SentenceModules(model if takes_tokens and not options.outputs else None)
    modes: tuple[str, ...] = (asked,)
    after: list[Weighted] = []
    if ranks[name] == 3:
        modes, after = modules.pooling(has_prefix) or modes, modules.after_pooling()
        if options.embed != "auto" and modes != (asked,):
            raise InputError(
                f"The model's modules.json pools by {' and '.join(modes)}, not by {asked}. Give "
                f"--embed auto to follow it, or add --outputs {name} to pool in your own way."
            )
    elif name not in _OWN_NAMES:
        # An export that pools may stop short of the Dense layers. Its width then shows that.
        after = modules.after_pooling()
        if [len(weights[0]) for _, weights in after if weights][-1:] == [shapes[name][-1]]:
            after = []
    if after or modes != (asked,):
        revisions.append(f"modules {digest(modes, after)}")

    head = _Head(graph)
    x = head.add(layers.Cast("float32"), name)
    if name in unbatched:
        x = head.add(layers.Unsqueeze(), x, np.array([0]))
    if ranks[name] == 3:
        masks = [port.name for port in ports_for(graph.inputs, "mask")]
        if is_padded and not masks and modes != ("cls",):
            masks = [head.builder.input(Port(_ADDED_MASK, "int32", ids[0].dims))]
        column = np.array([2] if len(length) != 1 else [0, 2])
        mask = head.weights(masks[0], column) if masks else None
        pooled = [head.pooled(x, mask, mode, len(modes) > 1 or bool(after)) for mode in modes]
        x = head.add(layers.Concat(1), *pooled) if len(pooled) > 1 else pooled[0]
    for layer, weights in [*after, Weighted(layers.L2Normalization(axis=1))]:
        x = head.add(layer, x, *weights)
    passing = [port for port in graph.outputs if port.name == GEOMETRY]
    graph = heads.renamed(head.builder.graph([Port(x), *passing]).pruned(), {x: EMBEDDING})
    return Embedding(graph, ranks[name] == 3, tuple(revisions))


class _Head:
    """Adds layers after a graph. Tokens are [rows, tokens, values], a mask [rows, tokens, 1]."""

    def __init__(self, graph: FrozenGraph) -> None:
        self.builder: GraphBuilder = heads.extending(graph)

    def add(self, layer: layers.Layer, *inputs: Source) -> str:
        return self.builder.add(layer, inputs, f"embed.{layer.kind}")[0]

    def weights(self, mask: str, new_axes: Source) -> str:
        return self.add(layers.Unsqueeze(), self.add(layers.Cast("float32"), mask), new_axes)

    def pooled(self, x: str, mask: str | None, mode: str, keeps_scale: bool) -> str:
        if mode == "cls" or (mode == "last" and not mask):
            return self.add(layers.Gather(1), x, np.array(0 if mode == "cls" else -1))
        if mode == "mean" and not keeps_scale:  # The sum points the same way as the mean.
            return self._sum(self._binary("Mul", x, mask) if mask else x)
        if mask is None:
            values = self.add(layers.Gather(2), x, np.array([0]))
            mask = self._binary("Power", values, np.array(0, np.float32))  # All ones.
        if mode == "last":
            place = self.add(layers.ArgMinMax("Max", axis=1, last=True), mask)
            last = self.add(layers.Gather(1, shared=1), x, place)
            return self.add(layers.Squeeze(), last, np.array([1]))
        if mode == "max":
            is_real = self.add(layers.Cast("bool"), mask)
            real = self.add(layers.Where(), is_real, x, np.array(-np.inf, np.float32))
            return self.add(layers.Reduce("Max", (1,)), real)
        if mode == "weighted":
            mask = self._binary("Mul", self.add(layers.Cumulative(), mask, np.array(1)), mask)
        count = self._sum(mask)
        count = self.add(layers.Activation("Sqrt"), count) if mode == "root" else count
        return self._binary("Div", self._sum(self._binary("Mul", x, mask)), count)

    def _sum(self, x: str) -> str:
        return self.add(layers.Reduce("Sum", (1,)), x)

    def _binary(self, operation: str, x: str, y: Source) -> str:
        return self.add(layers.ElementwiseBinary(operation), x, y)
