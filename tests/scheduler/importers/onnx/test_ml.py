"""The operators of `ai.onnx.ml`, held against ONNX Runtime."""

import itertools

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import edgepool
from edgepool import onnx_backend
from edgepool.ops.errors import InputError, ModelError, RowError, ShapeError
from tests.support.onnx_text import assert_close, floats
from tests.support.table_models import forest, ml, model_of

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def grid(rows=301, features=4):
    """Values that often equal a threshold, or are not finite."""
    values = [-2, -1, -0.0, 0, 0.5, 1, 2, np.nan, np.inf, -np.inf]
    return np.random.default_rng(1).choice(values, (rows, features)).astype(np.float32)


def run(nodes, inputs, backend="neon", **model):
    prepared = onnx_backend.prepare(model_of(nodes, inputs, **model), backends=backend, threads=2)
    return prepared.session.run(inputs)


def agree(nodes, inputs, backend="neon", tolerance=1e-5, **model):
    peer = onnxruntime.InferenceSession(model_of(nodes, inputs, **model).SerializeToString())
    actual = run(nodes, inputs, backend, **model)
    for found, expected in zip(actual.values(), peer.run(None, inputs), strict=True):
        if expected.dtype == object:
            assert found.tolist() == expected.tolist()
        else:
            assert_close(found, expected, tolerance)


@pytest.mark.parametrize("backend", ["neon", "reference"])
@pytest.mark.parametrize("modes", [*([mode] for mode in MODES), MODES])
def test_each_node_mode_with_missing_values(modes, backend):
    trees = forest("target", 2, modes=modes, missing=True)
    agree([ml("TreeEnsembleRegressor", n_targets=2, **trees)], {"x": grid()}, backend)


@pytest.mark.parametrize("how", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("targets", "per_leaf"), [(1, 1), (7, 1), (7, 2), (7, 7)])
def test_aggregations(how, targets, per_leaf):
    trees, base = forest("target", targets, per_leaf=per_leaf), floats(targets).tolist()
    base = base if per_leaf == targets else None  # ONNX Runtime leaves it off unreached targets.
    options = {"n_targets": targets, "aggregate_function": how, "base_values": base}
    agree([ml("TreeEnsembleRegressor", **options, **trees)], {"x": grid()})


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_forest_of_named_classes(transform):
    options = {"classlabels_strings": ["a", "bb", "é"], "post_transform": transform}
    node = ml("TreeEnsembleClassifier", "x", "y p", **options, **forest("class", 3))
    agree([node], {"x": grid()})


@pytest.mark.parametrize(
    ("transform", "weights", "base"),
    [("NONE", (0, 0.2), None), ("NONE", (-1, 1), None), ("LOGISTIC", (-1, 1), [0.3])],
)
def test_two_classes_from_one_score(transform, weights, base):
    options = {"classlabels_int64s": [0, 1], "post_transform": transform, "base_values": base}
    trees = forest("class", 1, weights=weights)
    agree([ml("TreeEnsembleClassifier", "x", "y p", **options, **trees)], {"x": grid()})


@pytest.mark.parametrize("count", [20, 100, 500])
def test_a_tied_vote_goes_to_the_first_class_as_in_scikit_learn(count):
    trees = forest("class", 1, trees=count, depth=0)
    trees["class_weights"] = [1 / count, 0.0] * (count // 2)
    node = ml("TreeEnsembleClassifier", "x", "y p", classlabels_int64s=[3, 8], **trees)
    assert run([node], {"x": grid(2)})["y"].tolist() == [3, 3]


def test_probit():
    trees = forest("target", 1, weights=(0.02, 0.18))
    node = ml("TreeEnsembleRegressor", n_targets=1, post_transform="PROBIT", **trees)
    agree([node], {"x": grid()}, tolerance=1e-3)


@pytest.mark.parametrize(("dtype", "backend"), [("float32", "neon"), ("float64", "reference")])
def test_sets_of_values(dtype, backend):
    def tensor(values, dtype=dtype):
        return numpy_helper.from_array(np.array(values, dtype))

    node = ml(
        "TreeEnsemble",
        n_targets=2,
        tree_roots=[2],
        nodes_modes=tensor([6, 3, 6], "uint8"),
        nodes_featureids=[1, 2, 0],
        nodes_splits=tensor([0, 0.5, 0]),
        membership_values=tensor([0.5, np.nan, 2, -1, 1, np.nan]),
        nodes_truenodeids=[0, 2, 0],
        nodes_trueleafs=[1, 1, 0],
        nodes_falsenodeids=[1, 3, 1],
        nodes_falseleafs=[1, 1, 0],
        leaf_targetids=[0, 1, 0, 1],
        leaf_weights=tensor([1, 2, 3, 4]),
    )
    x = grid().astype(dtype)
    leaf = np.where(np.isin(x[:, 0], [2, -1, 1]), x[:, 1] != 0.5, 2 + ~(x[:, 2] > 0.5))
    expected = np.array([[1, 0], [0, 2], [3, 0], [0, 4]], dtype)[leaf]
    assert_close(run([node], {"x": x}, backend, ml_opset=5)["y"], expected, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("nodes_truenodeids", 0),
        ("nodes_falsenodeids", 10**6),
        ("nodes_featureids", 4),
        ("nodes_featureids", -1),
        ("nodes_featureids", 2**32),
        ("nodes_modes", "BRANCH_MAYBE"),
        ("target_ids", 1),
        ("target_ids", -1),
        ("target_nodeids", 10**6),
    ],
)
def test_trees_that_loop_or_point_outside_are_refused(name, value):
    trees = forest("target", 1)
    trees[name][0] = value
    with pytest.raises((ModelError, ShapeError)):
        run([ml("TreeEnsembleRegressor", n_targets=1, **trees)], {"x": grid()})


def test_opencl_leaves_trees_to_another_backend():
    node = ml("TreeEnsembleRegressor", n_targets=1, **forest("target", 1))
    with pytest.raises(edgepool.Error, match="no kernel for Trees"):
        run([node], {"x": grid()}, "opencl")


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(transform):
    weights = {"coefficients": floats(12).tolist(), "intercepts": floats(3).tolist()}
    inputs, weights["post_transform"] = {"x": floats(9, 4)}, transform
    agree([ml("LinearClassifier", "x", "y p", classlabels_ints=[5, 1, 9], **weights)], inputs)
    agree([ml("LinearRegressor", targets=3, **weights)], inputs)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize(("classes", "has_odds"), [*itertools.product([2, 5], [False, True])])
def test_support_vector_classifiers(kernel, classes, has_odds):
    pairs = classes * (classes - 1) // 2
    odds = {"prob_a": (-1 - abs(floats(pairs))).tolist(), "prob_b": floats(pairs).tolist()}
    node = ml(
        "SVMClassifier",
        "x",
        "y p",
        classlabels_ints=list(range(classes)),
        kernel_type=kernel,
        kernel_params=[0.2, 0.5, 3.0],
        vectors_per_class=[3] * classes,
        support_vectors=floats(3 * classes * 4).tolist(),
        coefficients=np.resize([1, -0.5, 0.3, -0.9, 0.2], 3 * classes * (classes - 1)).tolist(),
        rho=floats(pairs).tolist(),
        **(odds if has_odds else {}),
    )
    agree([node], {"x": floats(50, 4)}, tolerance=1e-4)


@pytest.mark.parametrize(("one_class", "spread"), [(0, 1), (1, 1), (0, 1000)])
def test_support_vector_regressors_on_unscaled_features(one_class, spread):
    vectors = floats(6, 4) * spread + 500
    options = {"kernel_type": "RBF", "kernel_params": [0.3, 0.0, 0.0], "one_class": one_class}
    weights = {"support_vectors": vectors.ravel().tolist(), "coefficients": floats(6).tolist()}
    node = ml("SVMRegressor", n_supports=6, rho=[0.1], **options, **weights)
    agree([node], {"x": vectors + floats(6, 4)})


NUMBERS = np.array([[1, -2, np.nan], [0, 0, 0], [7, 0.5, 3]], np.float32)
INTEGERS = np.array([[1, 7], [-3, 2**40]])
TEXTS = np.array([["a", "zz"], ["é", "b"]], object)


@pytest.mark.parametrize(
    ("kind", "x", "attributes"),
    [
        ("Scaler", INTEGERS, {"offset": [1.0, 2.0], "scale": [0.5, 3.0]}),
        *(("Normalizer", np.nan_to_num(NUMBERS), {"norm": x}) for x in ("MAX", "L1", "L2")),
        ("Imputer", NUMBERS, {"imputed_value_floats": [4.0], "replaced_value_float": np.nan}),
        ("Imputer", INTEGERS, {"imputed_value_int64s": [4, 5], "replaced_value_int64": 7}),
        ("Binarizer", NUMBERS[1:], {"threshold": 0.5}),
        ("FeatureVectorizer", INTEGERS, {"inputdimensions": [3]}),
        ("OneHotEncoder", INTEGERS, {"cats_int64s": [7, 1, -3]}),
        ("OneHotEncoder", INTEGERS, {"cats_int64s": [2**40, 1]}),
        ("OneHotEncoder", TEXTS, {"cats_strings": ["b", "é", "a"]}),
        ("CategoryMapper", TEXTS, {"cats_strings": ["b", "a"], "cats_int64s": [4, 9]}),
        ("CategoryMapper", INTEGERS, {"cats_strings": ["b", "a"], "cats_int64s": [7, 1]}),
        ("LabelEncoder", TEXTS, {"keys_strings": ["é", "a"], "values_floats": [0.5, 2.0]}),
        ("LabelEncoder", TEXTS, {"keys_strings": ["a"], "values_strings": ["c"]}),
        ("LabelEncoder", NUMBERS, {"keys_floats": [0.5, 7.0], "values_int64s": [1, 2]}),
    ],
)
def test_encoders(kind, x, attributes):
    agree([ml(kind, **attributes)], {"x": x})


def test_the_first_label_encoder_and_picked_columns():
    nodes = [
        ml("ArrayFeatureExtractor", "x i", "z"),
        ml("LabelEncoder", "z", classes_strings=["b"]),
    ]
    agree(nodes, {"x": TEXTS}, ml_opset=1, constants={"i": np.array([1])})


def test_an_unknown_category_fails_if_the_encoder_says_so():
    node = ml("OneHotEncoder", cats_strings=["a", "b"], zeros=0)
    with pytest.raises(RowError):
        run([node], {"x": TEXTS})
    with pytest.raises(InputError, match="must be text"):
        onnx_backend.prepare(model_of([node], {"x": TEXTS})).run([INTEGERS])


@pytest.mark.parametrize("other", [("Identity", ["x"]), ("Equal", ["x", "x"])])
def test_text_that_codes_cannot_stand_for_is_refused(other):
    nodes = [ml("OneHotEncoder", "x", "z", cats_strings=["a"]), helper.make_node(*other, ["y"])]
    with pytest.raises(ModelError, match="text"):
        run(nodes, {"x": TEXTS})
