"""Decides which tensors are kept in 8 bits, and fits a grid to each."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.functions import apply
from edgepool.ops.compiler.tensor import FLOAT32, Array
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.quantiser.gains import noise_gains
from edgepool.ops.quantiser.scheme import LEVELS, Grid, Scheme, before_activation
from edgepool.ops.quantiser.statistics import Statistics
from edgepool.ops.quantiser.structure import (
    Structure,
    data_inputs,
    is_curved,
    upper_bound,
)

_HEADROOM, _SURPRISE = 1.1, 0.5
_LEAST_STEP = 1e-12
_COSTLY_SUM, _COSTLY_TABLE = 0.2, 0.1
"""The most that one of these may add to the noise of the whole graph, as a share of it."""

_SLACK, _LEAST_GAIN = 0.7, 1e-3
"""Each channel's range is widened by as much as adds `_SLACK` of the mean channel's noise."""


class Calibration:
    """A graph with the statistics of its tensors. It fits a scheme to any set of its products."""

    def __init__(
        self,
        graph: FrozenGraph,
        found: Structure,
        statistics: Mapping[str, Statistics],
        weight_bits: int = 8,
    ) -> None:
        self.graph, self.structure, self.statistics = graph, found, statistics
        self.gains = noise_gains(graph, found, statistics)
        self._weight_bits = weight_bits
        self._untabled = set(self._too_uneven_for_tables())
        self.structure = found._replace(followers=tuple(self._harmless_followers()))

    def scheme(self, products: Collection[str]) -> Scheme:
        """A convolution that a float layer reads gives it real values, which were never stored."""
        convolutions = [node for node in self.structure.convolutions if node.id in products]
        followers = _followers(self.structure, convolutions)
        reading = {node.id for node in (*convolutions, *followers)}
        real = {*self._untabled, *(port.name for port in self.graph.outputs)}
        real.update(
            x for node in self.graph.data_nodes if node.id not in reading for x in node.inputs
        )
        storing = [node for node in convolutions if node.outputs[0] not in real] + followers
        read = [node.inputs[0] for node in convolutions]
        return Scheme(
            tuple(id for id in self.structure.work if id in products),
            tuple(node.id for node in storing),
            _Fitting(self, read, storing).grids(),
            {name: self.statistics[name].mean.mean(axis=0) for name in read},
            self._weight_bits,
        )

    def noises(self, scheme: Scheme) -> dict[str, float]:
        """A rough measure of the error that each convolution's 8-bit input causes."""
        noises = self._by_tensor(scheme.grids)
        chosen = (node for node in self.structure.convolutions if node.id in scheme.products)
        return {node.id: noises[node.inputs[0]] for node in chosen}

    def _by_tensor(self, grids: Mapping[str, Grid]) -> dict[str, float]:
        own = ((name, grid) for name, grid in grids.items() if name in self.gains)
        return {name: float(self.gains[name] @ grid.steps.astype(float) ** 2) for name, grid in own}

    def _too_uneven_for_tables(self) -> Iterator[str]:
        """A table has one step for all channels. Such an activation is computed in float."""
        convolutions = self.structure.convolutions
        curved = [node for node in convolutions if is_curved(node)]
        names = [*(x.inputs[0] for x in convolutions), *(x.outputs[0] for x in curved)]
        free, tabled = (self._by_tensor(_Fitting(self, names, x).grids()) for x in ((), curved))
        return (x for x in free if tabled[x] - free[x] > _COSTLY_TABLE * sum(free.values()))

    def _harmless_followers(self) -> Iterator[Node]:
        """A sum stays in float if its tensors' channels are too unlike to share their factors."""
        found = self.structure
        read = [node.inputs[0] for node in found.convolutions]
        storing = [node for node in found.convolutions if node.outputs[0] not in self._untabled]
        tied = self._by_tensor(self.scheme(found.work).grids)
        free = self._by_tensor(_Fitting(self, read, storing).grids())
        for node in found.followers:
            excess = sum(tied.get(x, 0) - free.get(x, 0) for x in (*node.inputs, *node.outputs))
            if not _is_sum(node) or excess <= _COSTLY_SUM * sum(free.values()):
                yield node


def _followers(found: Structure, convolutions: Sequence[Node]) -> list[Node]:
    """Those on a way from one 8-bit convolution to another."""
    made, fed = {node.outputs[0] for node in convolutions}, []
    for node in found.followers:
        if not made.isdisjoint(data_inputs(node)):
            made.update(node.outputs)
            fed.append(node)
    wanted, uniform, kept = {node.inputs[0] for node in convolutions}, set[str](), []
    for node in reversed(fed):
        # A concatenation's channels keep the steps of its parts, which a sum or a cut cannot take.
        needs_uniform = not uniform.isdisjoint(node.outputs)
        if wanted.isdisjoint(node.outputs) or (needs_uniform and node.kind == "Concat"):
            continue
        wanted.update(data_inputs(node))
        if needs_uniform or _is_sum(node) or _is_cut(node, found):
            uniform.update(data_inputs(node))
        kept.append(node)
    return kept[::-1]


def _is_sum(node: Node) -> bool:
    return isinstance(node.layer, layers.ElementwiseBinary)


def _is_cut(node: Node, found: Structure) -> bool:
    """Whether it may move values to other channels."""
    if isinstance(node.layer, layers.Pad | layers.Resize):
        return found.channels[node.inputs[0]] != found.channels[node.outputs[0]]
    return isinstance(node.layer, layers.Split | layers.Slice | layers.StridedSlice)


def _tied(nodes: Iterable[Node], names: Iterable[str]) -> list[list[str]]:
    """The names in sets, such that each node has all its tensors in one."""
    sets = {name: [name] for name in names}
    for node in nodes:
        own = (*data_inputs(node), *node.outputs)
        joined = list(dict.fromkeys(name for tensor in own for name in sets[tensor]))
        sets.update(dict.fromkeys(joined, joined))
    return list({id(tied): tied for tied in sets.values()}.values())


class _Fitting:
    """Tensors that are added share their channels' factors, and those that are joined their zero.

    A tensor that is only moved keeps the grid of its source.
    """

    def __init__(self, given: Calibration, read: Sequence[str], storing: Sequence[Node]) -> None:
        self._found, self._statistics, self._gains = given.structure, given.statistics, given.gains
        self._makers = {name: node for node in storing for name in node.outputs}
        self._followers = [node for node in storing if node.kind != "Convolution"]
        self._moves = [node for node in self._followers if not _is_sum(node)]
        followed = (name for node in self._followers for name in data_inputs(node))
        self._names = list(dict.fromkeys([*self._makers, *read, *followed]))

    def grids(self) -> dict[str, Grid]:
        moved = {name for node in self._moves for name in node.outputs}
        spans: dict[str, tuple[Array, float, float]] = {}
        for family in _tied([x for x in self._followers if x.kind != "Concat"], self._names):
            own = [name for name in family if name not in moved]
            factors = self._factors(family, own) if own else None
            for name in own:
                spans[name] = self._span(name, factors)
        grids: dict[str, Grid] = {}
        for tied in _tied(self._moves, self._names):
            own = [name for name in tied if name in spans]
            zero = max(_zero(*spans[name][1:]) for name in own)
            grids |= {name: self._grid(name, *spans[name], zero) for name in own}
        for node in self._moves:
            sources = [grids[name] for name in data_inputs(node)]
            steps = np.concatenate([grid.steps for grid in sources])
            for name in node.outputs:
                grids[name] = sources[0]._replace(
                    steps=np.resize(steps, self._found.channels[name])
                )
        for name, node in self._makers.items():
            if is_curved(node):
                grids[before_activation(node)] = self._for_table(node, grids[name])
        return grids

    def _factors(self, family: Sequence[str], own: Sequence[str]) -> Array | None:
        """Each channel's range, up to a common factor, or None if the channels must share a step.

        A channel whose noise matters little gets a wider range than it needs. That guards against
        rows unlike the sample, and evens out the weights that read the channels.
        """
        makers = [self._makers[name] for name in family if name in self._makers]
        is_bounded = any((upper_bound(node) or math.inf) < math.inf for node in makers)
        if any(is_curved(node) or _is_cut(node, self._found) for node in makers):
            return None
        if is_bounded and any(map(_is_sum, makers)):
            return None
        reaches = {name: _bound(self._statistics[name].peaks) for name in own}
        reach = np.max([x / np.sqrt(np.mean(x**2)) for x in reaches.values()], axis=0)
        gain = np.sum([self._gains[name] * np.mean(x**2) for name, x in reaches.items()], axis=0)
        gain = gain / gain.mean().clip(1e-300) + _LEAST_GAIN
        slack = _SLACK * np.sqrt(np.mean(gain * reach**2) / gain)
        return np.asarray(np.hypot(reach, slack.clip(max=reach.max())))

    def _span(self, name: str, factors: Array | None) -> tuple[Array, float, float]:
        """The factors, and the lowest and highest value of the tensor once divided by them."""
        low, high, _ = self._statistics[name]
        if factors is None:
            return np.ones(low.shape[1]), float(min(low.min(), 0)), float(max(high.max(), 0))
        below, above = (_bound(x.clip(0)) / factors for x in (-low, high))
        return factors, -below.max(), above.max()

    def _grid(self, name: str, factors: Array, low: float, high: float, zero: int) -> Grid:
        steps = factors * _step(low, high, zero)
        if name in self._makers and (bound := upper_bound(self._makers[name])):
            steps = steps.clip(max=bound / (LEVELS - zero))  # So saturating clamps each channel.
        return Grid(steps.astype(FLOAT32), zero, self._found.axes[name])

    def _for_table(self, node: Node, output: Grid) -> Grid:
        """Spends no levels on the ends of the range over which the stored result stays the same."""
        assert isinstance(node.layer, layers.Convolution)
        curve = node.layer.activation
        assert curve
        _, low, high = self._span(before_activation(node), None)
        x = np.linspace(low, high, 4 * LEVELS, dtype=FLOAT32)
        with np.errstate(all="ignore"):
            levels = apply(curve.function, [x], curve.a, curve.b) / output.steps[0] + output.zero
        levels = np.rint(levels).clip(0, LEVELS)
        if len(changes := np.flatnonzero(np.diff(levels))):
            low, high = min(float(x[changes[0]]), 0), max(float(x[changes[-1] + 1]), 0)
        zero = _zero(low, high)
        step = _step(low, high, zero)
        return Grid(np.full(len(output.steps), step, FLOAT32), zero, output.axis)


def _bound(extremes: Array) -> Array:
    """What each channel may reach on other rows, from its extreme on each row of the sample.

    If one row stands far above the others in some channel, a new row may do so in any channel.
    """
    top = extremes.max(axis=0)
    second = np.sort(extremes, axis=0)[-2] if len(extremes) > 1 else 0
    return np.asarray(_HEADROOM * top + _SURPRISE * np.max(top - second))


def _zero(low: float, high: float) -> int:
    return min(math.ceil(LEVELS * -low / (high - low)), LEVELS - 1) if low else 0


def _step(low: float, high: float, zero: int) -> float:
    return max(high / (LEVELS - zero), -low / max(zero, 1), _LEAST_STEP)
