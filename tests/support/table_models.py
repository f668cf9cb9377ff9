"""Small models of `ai.onnx.ml`, made with ONNX's helpers."""

from collections import defaultdict

import numpy as np
from onnx import helper, numpy_helper


def ml(kind, inputs="x", outputs="y", **attributes):
    return helper.make_node(
        kind, inputs.split(), outputs.split(), domain="ai.onnx.ml", **attributes
    )


def model_of(nodes, inputs, constants=None, ml_opset=3, outputs=None):
    """`inputs` are arrays, whose first size is left open. The last node gives the outputs."""
    ports = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]]
        )
        for name, x in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs or nodes[-1].output]
    weights = [numpy_helper.from_array(x, name) for name, x in (constants or {}).items()]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", ml_opset)]
    graph = helper.make_graph(nodes, "table", ports, results, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def forest(
    kind,
    targets,
    trees=5,
    depth=5,
    modes=("BRANCH_LEQ",),
    missing=False,
    per_leaf=None,
    weights=(-1, 1),
):
    """The attributes of uneven random trees on four features. `kind` is "class" or "target"."""
    rng, lists = np.random.default_rng(0), defaultdict(list)

    def grow(tree, ids, own, level):
        is_leaf = level == depth or (level > 1 and rng.random() < 0.25)
        children = (0, 0) if is_leaf else (next(ids), next(ids))
        node = {
            "treeids": tree,
            "nodeids": own,
            "modes": "LEAF" if is_leaf else str(rng.choice(modes)),
            "featureids": int(rng.integers(4)),
            "values": float(rng.choice([-np.inf, -1, -1, 0, 0, 0.5, 0.5, 1, 1, np.inf])),
            "truenodeids": children[0],
            "falsenodeids": children[1],
            "missing_value_tracks_true": int(missing and rng.random() < 0.5),
        }
        for name, value in node.items():
            lists[f"nodes_{name}"].append(value)
        for target in rng.permutation(targets)[:per_leaf].tolist() if is_leaf else ():
            entry = {"treeids": tree, "nodeids": own, "ids": target}
            for name, value in (entry | {"weights": rng.uniform(*weights)}).items():
                lists[f"{kind}_{name}"].append(value)
        for child in () if is_leaf else children:
            grow(tree, ids, child, level + 1)

    for tree in range(trees):
        grow(tree, iter(range(1, 2**20)), 0, 0)
    return dict(lists)
