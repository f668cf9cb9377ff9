"""The tree ensembles of `ai.onnx.ml`. Every kind of test becomes one or more of `x <= t`."""

from typing import NamedTuple

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Array, checked_size
from edgepool.scheduler.importers.context import Results, UnsupportedForm
from edgepool.scheduler.importers.onnx.operators.scoring import (
    best_label,
    both_classes,
    class_labels,
    numbers,
    post_transformed,
    rows,
)
from edgepool.scheduler.importers.onnx.scope import OnnxContext, ml_operator

_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(8)
_MODES = {
    f"BRANCH_{name}".encode(): mode
    for mode, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))
} | {b"LEAF": _LEAF}
_AGGREGATIONS = ("AVERAGE", "SUM", "MIN", "MAX")


class _Branches(NamedTuple):
    """One entry for each branch. A child is a branch's number, or `-1 - i` for leaf `i`."""

    modes: Array
    features: Array
    thresholds: Array
    takes_missing: Array
    yes: Array
    no: Array


class _Leaves(NamedTuple):
    """Each weight goes to one target of one of the `total` leaves."""

    total: int
    owners: Array
    targets: Array
    weights: Array


@ml_operator("TreeEnsembleRegressor")
def _regressor(ctx: OnnxContext) -> str:
    how = ctx.attribute("aggregate_function", "SUM")
    y = _ensemble(ctx, *_by_ids(ctx, "target"), ctx.attribute("n_targets", 1), how)
    return post_transformed(ctx, _based(ctx, y, numbers(ctx, "base_values")))


@ml_operator("TreeEnsembleClassifier")
def _classifier(ctx: OnnxContext) -> Results:
    """With two classes, the trees may hold only the second's probability or its margin."""
    branches, roots, leaves = _by_ids(ctx, "class")
    classes, base = len(class_labels(ctx)), numbers(ctx, "base_values")
    if classes == 2 and not np.ptp(leaves.targets):
        leaves = leaves._replace(targets=np.zeros_like(leaves.targets))
        score = _based(ctx, _ensemble(ctx, branches, roots, leaves, 1, "SUM"), base[-1:])
        is_margin = ctx.attribute("post_transform", "NONE") not in ("NONE", "PROBIT")
        scores = both_classes(ctx, score, 0 if is_margin or leaves.weights.min() < 0 else 1)
    else:
        scores = _based(ctx, _ensemble(ctx, branches, roots, leaves, classes, "SUM"), base)
    return best_label(ctx, scores), post_transformed(ctx, scores)


@ml_operator("TreeEnsemble")
def _by_places(ctx: OnnxContext) -> str:
    def children(side: str) -> Array:
        nodes = numbers(ctx, f"nodes_{side}nodeids", np.int64)
        return np.where(numbers(ctx, f"nodes_{side}leafs", bool), -1 - nodes, nodes)

    modes, splits = numbers(ctx, "nodes_modes"), numbers(ctx, "nodes_splits")
    branches = _branches(ctx, modes, splits, children("true"), children("false"))
    targets, weights = numbers(ctx, "leaf_targetids", np.int64), numbers(ctx, "leaf_weights")
    leaves = _Leaves(len(weights), np.arange(len(weights)), targets, weights)
    how = dict(enumerate(_AGGREGATIONS)).get(ctx.attribute("aggregate_function", 1), "unknown")
    roots = numbers(ctx, "tree_roots", np.int64)
    y = _ensemble(ctx, branches, roots, leaves, ctx.attribute("n_targets", 1), how)
    return ctx.add(layers.Cast(), post_transformed(ctx, y), ctx.input(0))


def _based(ctx: OnnxContext, y: str, base: Array) -> str:
    y = ctx.binary("Add", y, ctx.add(layers.Cast(), base, y)) if len(base) else y
    return ctx.cast(y, "float32")


def _branches(
    ctx: OnnxContext, modes: Array, thresholds: Array, yes: Array, no: Array
) -> _Branches:
    missing = numbers(ctx, "nodes_missing_value_tracks_true", bool)
    missing = missing if len(missing) else np.zeros(len(modes), bool)
    features = numbers(ctx, "nodes_featureids", np.int64)
    branches = _Branches(modes, features, thresholds, missing, yes, no)
    if len(set(map(len, branches))) > 1:
        raise ctx.malformed("has lists of nodes that differ in length")
    return branches


def _by_ids(ctx: OnnxContext, kind: str) -> tuple[_Branches, Array, _Leaves]:
    """Reads the older form, in which a node is known by its tree's id and its own."""

    def keys(trees: str, nodes: str) -> Array:
        return numbers(ctx, trees, np.int64) << 32 | numbers(ctx, nodes, np.int64) & 0xFFFFFFFF

    names = next((a.strings for a in ctx.node.attribute if a.name == "nodes_modes"), ())
    modes = np.array([_MODES.get(x, -1) for x in names])
    own = keys("nodes_treeids", "nodes_nodeids")
    if not len(modes) == len(own) > 0:
        raise ctx.malformed("has no trees")
    is_leaf, order = modes == _LEAF, np.argsort(own, kind="stable")
    children = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)

    def found(wanted: Array) -> Array:
        places = order[np.searchsorted(own[order], wanted).clip(max=len(own) - 1)]
        if (own[places] != wanted).any():
            raise ctx.malformed("names a node that is not there")
        nodes: Array = children[places]
        return nodes

    yes, no = (keys("nodes_treeids", f"nodes_{side}nodeids") for side in ("true", "false"))
    every = _branches(ctx, modes, numbers(ctx, "nodes_values"), yes, no)
    branches = _Branches(*(values[~is_leaf] for values in every))
    owners = -1 - found(keys(f"{kind}_treeids", f"{kind}_nodeids"))
    targets, weights = numbers(ctx, f"{kind}_ids", np.int64), numbers(ctx, f"{kind}_weights")
    kept = owners >= 0  # Some exporters give weights to branches too, and runtimes ignore them.
    return (
        branches._replace(yes=found(branches.yes), no=found(branches.no)),
        children[np.unique(own >> 32, return_index=True)[1]],
        _Leaves(int(is_leaf.sum()), owners[kept], targets[kept], weights[kept]),
    )


def _ensemble(
    ctx: OnnxContext, branches: _Branches, roots: Array, leaves: _Leaves, outputs: int, how: str
) -> str:
    """Rows are compared in the thresholds' type, so in float32 as scikit-learn and XGBoost do."""
    if how not in _AGGREGATIONS or not np.isin(branches.modes, range(_LEAF)).all():
        raise UnsupportedForm("with an unknown node mode or aggregation")
    count, dtype = len(branches.modes), np.result_type(branches.thresholds, np.float32)
    nodes = np.concatenate([roots, branches.yes, branches.no])
    if not (
        len(roots)
        and len(leaves.targets) == len(leaves.weights) > 0
        and -leaves.total <= nodes.min() <= nodes.max() < count
        and 0 <= leaves.targets.min() <= leaves.targets.max() < outputs
        and ((branches.features >= 0) & (branches.features < 2**31)).all()
    ):
        raise ctx.malformed("names a node, a feature or a target that is not there")
    branches = _as_ranges(ctx, branches._replace(thresholds=branches.thresholds.astype(dtype)))
    tests, thresholds, roots = _in_order(ctx, *_as_at_most(branches), roots)
    layer = layers.Trees(
        outputs, "Max" if how in ("MIN", "MAX") else "Sum", bool((tests[:, 0] < 0).any())
    )
    values, targets = _dense(leaves, outputs, how)
    y = ctx.add(layer, rows(ctx, dtype), tests, thresholds, roots, values.astype(dtype), targets)
    if how == "AVERAGE":
        return ctx.binary("Div", y, ctx.number(len(roots), y))
    if how == "SUM":
        return y
    is_unreached = ctx.binary("Equal", y, ctx.number(-np.inf, y))
    y = ctx.unary("Neg", y) if how == "MIN" else y
    return ctx.add(layers.Where(), is_unreached, ctx.number(0, y), y)


def _as_ranges(ctx: OnnxContext, given: _Branches) -> _Branches:
    """A test for one value or a set becomes a search among the values, with `<` and `<=`."""
    given, members = _Branches(*map(np.array, given)), numbers(ctx, "membership_values")
    sets = iter(np.split(members, np.flatnonzero(np.isnan(members))))
    added: list[tuple[int, int, float, bool, int, int]] = []

    def add(*branch: int | float) -> int:
        added.append(branch)  # type: ignore[arg-type]
        return len(given.modes) + len(added) - 1

    def search(values: Array, feature: int, inside: int, outside: int) -> int:
        if not len(values):
            return outside
        middle = len(values) // 2
        below, above = (
            search(part, feature, inside, outside)
            for part in (values[:middle], values[middle + 1 :])
        )
        rest = add(_LEQ, feature, values[middle], False, inside, above)
        return add(_LT, feature, values[middle], False, below, rest)

    for place in np.flatnonzero(given.modes >= _EQ):
        mode, feature, value, takes_missing, yes, no = (values[place] for values in given)
        values = np.unique(next(sets, members[:0]) if mode == _MEMBER else value)
        start = search(
            values[~np.isnan(values)], feature, *((no, yes) if mode == _NEQ else (yes, no))
        )
        if_missing = yes if takes_missing or mode == _NEQ else no
        for values, new in zip(given, (_LEQ, feature, np.inf, 0, start, if_missing), strict=True):
            values[place] = new
    more = zip(given, zip(*added, strict=True), strict=True)
    return _Branches(*(np.append(x, np.array(new, x.dtype)) for x, new in more)) if added else given


def _as_at_most(branches: _Branches) -> tuple[Array, Array]:
    """(feature, yes, no) and the thresholds, in the terms of the `Trees` layer."""
    modes, features, thresholds, takes_missing, yes, no = branches
    # A missing value fails every test, so a test that it should pass is replaced by its opposite.
    is_above = (modes >= _GTE) != takes_missing
    is_strict = ((modes == _LT) | (modes == _GT)) != takes_missing
    bounds = np.where(is_above, -thresholds, thresholds)
    below = np.where(np.isneginf(bounds), np.nan, np.nextafter(bounds, -np.inf, dtype=bounds.dtype))
    children = np.where(takes_missing, [no, yes], [yes, no])
    tests = np.column_stack([np.where(is_above, -1 - features, features), *children])
    return tests, np.where(is_strict, below, bounds)


def _in_order(
    ctx: OnnxContext, tests: Array, thresholds: Array, roots: Array
) -> tuple[Array, Array, Array]:
    """Numbers the branches so that each comes after all its parents, and then the leaves."""
    children, count = tests[:, 1:], len(tests)
    waiting = np.bincount(children[children >= 0], minlength=count)
    levels = [np.flatnonzero(waiting == 0)]
    while len(levels[-1]):
        below = children[levels[-1]]
        below, parents = np.unique(below[below >= 0], return_counts=True)
        waiting[below] -= parents
        levels.append(below[waiting[below] == 0])
    if len(order := np.concatenate(levels)) != count:
        raise ctx.malformed("has a tree with a loop in it")
    places = np.zeros(count + 1, np.int64)
    places[order] = np.arange(count)

    def renumbered(nodes: Array) -> Array:
        return np.where(nodes < 0, count - 1 - nodes, places[nodes.clip(0)]).astype(np.int32)

    tests = np.column_stack([tests[order, 0].astype(np.int32), renumbered(children[order])])
    return tests, thresholds[order], renumbered(roots)


def _dense(leaves: _Leaves, outputs: int, how: str) -> tuple[Array, Array]:
    """Each leaf's values, and the target of its first. A minimum is a maximum of negatives."""
    first = np.full(leaves.total, outputs)
    np.minimum.at(first, leaves.owners, leaves.targets)
    width = int((leaves.targets - first[leaves.owners]).max()) + 1
    first = first.clip(max=outputs - width)
    combine, start = (np.maximum, -np.inf) if how in ("MIN", "MAX") else (np.add, 0.0)
    values = np.full(checked_size((leaves.total, width)), start)
    places = leaves.owners * width + leaves.targets - first[leaves.owners]
    combine.at(values, places, leaves.weights.astype(np.float64) * (-1 if how == "MIN" else 1))
    return values.reshape(-1, width), first.astype(np.int32)
