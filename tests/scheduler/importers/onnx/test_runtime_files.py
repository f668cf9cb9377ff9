"""What ONNX Runtime runs beyond the standard: retired operators, and what its own tools write."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import edgepool
from edgepool.ops.errors import ModelError
from tests.support.onnx_text import agree, build, floats, ints

IMAGES = {"x": floats(2, 3, 5, 6)}
WEIGHTS = {"w": floats(6), "b": floats(6), "lo": ints(1, -4), "hi": ints(3, 99), "ax": ints(2, 3)}
RETIRED = [
    "y = Affine<alpha=1.5, beta=-2.0>(x)",
    "y = Affine(x)",
    "y = Scale<scale=0.3>(x)",
    "y = ScaledTanh<alpha=1.5, beta=0.4>(x)",
    "y = ParametricSoftplus<alpha=0.5, beta=30.0>(x)",
    "y = ThresholdedRelu<alpha=0.3>(x)",
    "y = ImageScaler<scale=0.5, bias=[1.0, -2.0, 3.0]>(x)",
    "y = Crop<border=[1, 2, 3, 0]>(x)",
    "y = Crop<border=[1, 2, 0, 0], scale=[2, 4]>(x)",
    "y = DynamicSlice(x, lo, hi, ax)",
    "y = MeanVarianceNormalization(x)",
    "y = MeanVarianceNormalization<across_channels=1>(x)",
    "y = MeanVarianceNormalization<normalize_variance=0>(x)",
    "y = LayerNormalization<epsilon=0.1>(x, w, b)",
    "y = SimplifiedLayerNormalization<epsilon=0.1>(x, w)",
]


@pytest.mark.parametrize("nodes", RETIRED)
def test_operators_that_onnx_lacks_at_the_models_opset(nodes):
    agree(build(nodes, IMAGES, WEIGHTS, opset=8), IMAGES)


def test_batch_normalization_that_is_not_spatial():
    def weights(*shape):
        return {"w": floats(*shape), "b": floats(*shape), "v": np.abs(floats(*shape)) + 1}

    nodes = "y = BatchNormalization<spatial={}>(x, w, b, b, v)"
    agree(build(nodes.format(0), IMAGES, weights(3, 5, 6), opset=8), IMAGES)
    by_channel = weights(3)
    models = (build(nodes.format(spatial), IMAGES, by_channel, opset=8) for spatial in (0, 1))
    np.testing.assert_array_equal(*(edgepool.onnx_backend.run_model(x, IMAGES)[0] for x in models))


def test_a_retired_operator_before_opset_7():
    nodes = "s = ImageScaler<scale=0.5, bias=[1.0, -2.0, 3.0]>(x) y = Relu(s)"
    (y,) = edgepool.onnx_backend.run_model(build(nodes, IMAGES, opset=6), IMAGES)
    expected = np.maximum(IMAGES["x"] / 2 + np.reshape([1, -2, 3], (3, 1, 1)), 0)
    np.testing.assert_allclose(y, expected, atol=1e-6)


TOKENS = {"x": floats(2, 3, 8), "mask": np.array([[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]], np.int32)}
BLOCKS = {
    "g": floats(8),
    "c": floats(24),
    "w": floats(8, 24) / 3,
    "k": floats(2, 5, 8),
    "scores": floats(1, 2, 3, 5),
    "past": floats(2, 2, 2, 2, 4),
    "pk": floats(2, 2, 2, 4),
    "cos": floats(9, 2),
    "sin": floats(9, 2),
    "at": ints(0, 4, 2, 8, 1, 1).reshape(2, 3),
    "one": ints(1),
    "heads": floats(2, 3, 3, 4),
    "wide": floats(3, 8, 2),
}
FUSED = [
    ("y, a, b, z = SkipSimplifiedLayerNormalization<epsilon=0.1>(x, x, g, g)", "y, z"),
    ("y = MultiHeadAttention<num_heads=2>(x, k, k, c, mask, scores)", "y"),
    ("y = MultiHeadAttention<num_heads=4, unidirectional=1, scale=0.3>(x, x, x)", "y"),
    ("y = MultiHeadAttention<num_heads=2>(x, pk, pk)", "y"),
    ("y, z, v = MultiHeadAttention<num_heads=2, unidirectional=1>(x,x,x,c,mask,,pk,pk)", "y, z, v"),
    ("y, z = Attention<num_heads=2, unidirectional=1>(x, w, c, mask, past)", "y, z"),
    ("y = Attention<num_heads=2, qkv_hidden_sizes=[6, 6, 12]>(x, w, c)", "y"),
    ("y = RotaryEmbedding(x, at, cos, sin)", "y"),
    ("y = RotaryEmbedding<interleaved=1>(heads, one, cos, sin)", "y"),
    ("y = RotaryEmbedding<num_heads=1, rotary_embedding_dim=4>(x, at, cos, sin)", "y"),
    ("y = FusedMatMul<transBatchA=1>(x, wide)", "y"),
    ("y = FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)", "y"),
]


def fused(nodes, outputs):
    nodes = nodes.replace(" = ", " = com.microsoft.", 1).replace("y, a, b, z", 'y, "", "", z')
    return build(nodes, TOKENS, BLOCKS, outputs=outputs)


@pytest.mark.parametrize(("nodes", "outputs"), FUSED)
def test_the_optimisers_transformer_blocks(nodes, outputs):
    agree(fused(nodes, outputs), TOKENS)


def optimised(model, level, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(folder / "model.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "model.onnx")


@pytest.mark.parametrize(
    "activation", ["Selu<gamma=2.0>", "Softsign", "ThresholdedRelu<alpha=0.2>", "Elu<alpha=0.5>"]
)
def test_activations_that_the_optimiser_fuses_into_gemm(tmp_path, activation):
    rows = {"x": floats(3, 8)}
    model = build(f"p = Gemm(x, w, c) y = {activation}(p)", rows, BLOCKS)
    model = optimised(model, "ORT_ENABLE_EXTENDED", tmp_path)
    assert [node.op_type for node in model.graph.node] == ["FusedGemm"]
    agree(model, rows)


def test_quantised_operators_with_the_channels_last():
    random = np.random.default_rng(0)
    rows = {"x": random.integers(0, 100, (2, 6, 7, 3), np.uint8)}
    constants = {"w": random.integers(-60, 60, (4, 3, 3, 2), np.int8), "wz": np.int8(0)}
    constants |= {"s": np.float32(0.02), "z": np.uint8(90), "t": np.float32(0.05)}
    nodes = """c = com.microsoft.QLinearConv<channels_last=1>(x, s, z, w, s, wz, t, z)
        y = com.microsoft.NhwcMaxPool<kernel_shape=[2, 3]>(c)"""
    agree(build(nodes, rows, constants), rows, tolerance=1)


def test_a_model_tuned_for_one_processor_is_refused_by_that_cause():
    model = build("y = Relu(x)", IMAGES)
    model.graph.node[0].op_type, model.graph.node[0].domain = "ReorderInput", "com.microsoft.nchwc"
    with pytest.raises(ModelError, match=r"NCHWc.*ORT_ENABLE_EXTENDED"):
        edgepool.onnx_backend.prepare(model)


BRANCHING = """a = Mul(x, w) t = Tanh(a) s = ReduceSum<keepdims=0>(x) p = Greater(s, s)
    u = If(p) <then_branch = yes () => (float[?,3,5,6] r) { n = Neg(t) r = Add(n, b) },
               else_branch = no () => (float[?,3,5,6] e) { m = Mul(t, a) e = Sub(m, b) }>
    y = Add(u, a)"""


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_the_float16_converters_files(keep_io_types):
    model = onnx.shape_inference.infer_shapes(build(BRANCHING, IMAGES, WEIGHTS))
    model = convert_float_to_float16(model, keep_io_types=keep_io_types, op_block_list=["Tanh"])
    rows = IMAGES if keep_io_types else {"x": IMAGES["x"].astype(np.float16)}
    assert agree(model, rows, tolerance=3e-3).backends_used == {"neon"}


@pytest.mark.parametrize("seed", range(4))
def test_nodes_in_any_order(seed):
    model, chance = build(BRANCHING, IMAGES, WEIGHTS), random.Random(seed)
    expected = edgepool.onnx_backend.run_model(model, IMAGES)["y"]
    for graph in (*(branch.g for branch in model.graph.node[4].attribute), model.graph):
        graph.node.sort(key=lambda _: chance.random())
    before = model.SerializeToString()
    np.testing.assert_array_equal(edgepool.onnx_backend.run_model(model, IMAGES)["y"], expected)
    assert model.SerializeToString() == before
