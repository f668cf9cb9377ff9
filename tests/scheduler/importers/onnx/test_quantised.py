"""Models as ONNX Runtime's quantiser writes them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import edgepool
from benchmarks.runtimes import onnx_runtime
from edgepool import onnx_backend
from tests.support.onnx_text import agree, build, check, floats, ints, kinds

NETWORK = """a = Conv<pads=[1,1,1,1]>(x, w1, b1)
    r = Relu(a)
    d = Conv<pads=[1,1,1,1], group=8>(r, w2)
    l = LeakyRelu<alpha=0.1>(d)
    s = Add(l, r)
    g = Sigmoid(s)
    m = Mul(s, g)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(m)
    v = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(m)
    c = Concat<axis=1>(p, v)
    o = GlobalAveragePool(c)
    f = Flatten(o)
    h = Gemm<transB=1>(f, w3, b3)
    k = MatMul(h, w4)
    y = Softmax(k)"""
WEIGHTS = {
    "w1": floats(8, 3, 3, 3) / 4,
    "b1": floats(8),
    "w2": floats(8, 1, 3, 3) / 3,
    "w3": floats(12, 16) / 4,
    "b3": floats(12),
    "w4": floats(12, 5) / 3,
}
IMAGES = {"x": floats(4, 3, 10, 10)}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self._left = [inputs]

    def get_next(self):
        return self._left.pop() if self._left else None


def quantised(tmp_path, quantise, model, *arguments, **options):
    del model.opset_import[2:]
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "float.onnx")
    quantise(tmp_path / "float.onnx", tmp_path / "int.onnx", *arguments, **options)
    return onnx.load(tmp_path / "int.onnx")


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("activations", "weights"),
    [
        (QuantType.QUInt8, QuantType.QInt8),
        (QuantType.QInt8, QuantType.QInt8),
        (QuantType.QUInt8, QuantType.QUInt8),
    ],
)
def test_static_quantisation_stays_in_integers(tmp_path, form, per_channel, activations, weights):
    model = quantised(
        tmp_path,
        quantization.quantize_static,
        build(NETWORK, IMAGES, WEIGHTS),
        Calibration(IMAGES),
        form,
        per_channel=per_channel,
        reduce_range=True,  # Without VNNI, ONNX Runtime's own sums saturate.
        activation_type=activations,
        weight_type=weights,
    )
    session = agree(model, IMAGES, tolerance=0.03, optimise=True)
    found = kinds(model)
    assert found.count("QuantisedConvolution") == 2
    assert {"QuantisedFullyConnected", "QuantisedMatMul"} <= set(found)
    exact = onnx_backend.run_model(model, IMAGES, backends="reference")[0]
    np.testing.assert_array_equal(session.run(IMAGES)["y"], exact)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weights", [QuantType.QInt8, QuantType.QUInt8])
def test_dynamic_quantisation(tmp_path, per_channel, weights):
    nodes = "c = Conv<pads=[1,2,0,1], strides=[2,1], dilations=[1,2]>(x, w1, b1) y = MatMul(c, w)"
    model = build(nodes, IMAGES, {"w1": WEIGHTS["w1"], "b1": WEIGHTS["b1"], "w": floats(9, 7)})
    options = {"per_channel": per_channel, "weight_type": weights, "reduce_range": True}
    model = quantised(tmp_path, quantization.quantize_dynamic, model, **options)
    agree(model, IMAGES)
    assert kinds(model).count("IntegerProduct") == 2


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm(tmp_path, per_channel):
    inputs = {"x": floats(5, 2, 6)}
    model = build(
        "y = LSTM<hidden_size=4>(x, w, r)",
        inputs,
        {"w": floats(1, 16, 6) / 3, "r": floats(1, 16, 4) / 3},
    )
    options = {"per_channel": per_channel, "reduce_range": True}
    model = quantised(tmp_path, quantization.quantize_dynamic, model, **options)
    assert "DynamicQuantizeLSTM" in [node.op_type for node in model.graph.node]
    agree(model, inputs, tolerance=1e-4)


def test_a_long_product_of_two_inputs_is_exact(backend):
    a, b = np.full((2, 3001), 255, np.uint8), np.full((3001, 3), 253, np.uint8)
    model = build("y = MatMulInteger(a, b)", {"a": a, "b": b})
    (y,) = onnx_backend.run_model(model, [a, b], backends=backend)
    assert (y == 3001 * 255 * 253).all()


@pytest.mark.parametrize(
    "node",
    [
        "com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b)",
        "com.microsoft.MatMulIntegerToFloat(q, w, one, s, zero, z, b)",
        "com.microsoft.MatMulNBits<K=32, N=6, bits=4, block_size=16>(x, packed, blocks)",
        "com.microsoft.MatMulNBits<K=32, N=6, bits=4, block_size=16>(x, packed, blocks, zeros)",
    ],
)
def test_products_with_quantised_weights(node):
    random = np.random.default_rng(1)
    constants = {
        "w": random.integers(0, 256, (32, 6), np.uint8),
        "s": np.abs(floats(6)),
        "z": random.integers(0, 256, 6, np.uint8),
        "b": floats(6),
        "one": np.float32(0.1),
        "zero": np.uint8(7),
        "packed": random.integers(0, 256, (6, 2, 8), np.uint8),
        "blocks": np.abs(floats(12)),
        "zeros": random.integers(0, 256, 6, np.uint8),
    }
    check(
        f"y = {node}",
        {"x": floats(3, 32), "q": random.integers(0, 256, (3, 32), np.uint8)},
        constants,
    )


def test_a_quantised_table_is_not_expanded():
    constants = {"t": np.arange(120, dtype=np.int8).reshape(30, 4), "s": np.float32(0.5)}
    model = build("r = DequantizeLinear(t, s) y = Gather(r, i)", {"i": ints(3, 29)}, constants)
    agree(model, {"i": ints(3, 29)})
    assert kinds(model) == ["Gather", "Dequantize"]


BERT = """e, n = com.microsoft.EmbedLayerNormalization(ids, kinds, words, places, two, g, b, mask)
    a = com.microsoft.Attention<num_heads=2>(e, w, c, n)
    y = com.microsoft.Attention<num_heads=4, unidirectional=1>(a, w, c, mask)"""


def test_a_fused_transformer_before_and_after_quantising(tmp_path):
    inputs = {
        "ids": np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]]),
        "kinds": np.int32([[0, 0, 1, 1, 1], [0, 1, 1, 0, 0]]),
        "mask": np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
    }
    shapes = {"words": (10, 8), "places": (7, 8), "two": (2, 8), "g": (8,), "b": (8,), "c": (24,)}
    model = build(
        BERT, inputs, {"w": floats(8, 24) / 3} | {k: floats(*v) for k, v in shapes.items()}
    )
    agree(model, inputs)
    options = {"reduce_range": True, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    model = quantised(tmp_path, quantization.quantize_dynamic, model, **options)
    assert {"QAttention", "QEmbedLayerNormalization"} <= {node.op_type for node in model.graph.node}
    agree(model, inputs, tolerance=1e-4)


@pytest.mark.parametrize("signed", [False, True])
def test_a_table_of_four_bits(signed):
    node = "y = com.microsoft.GatherBlockQuantized<block_size=16>(t, i, s)"
    model = build(node, {"i": ints(2, 0)}, {"s": floats(3, 2)})
    element = onnx.TensorProto.INT4 if signed else onnx.TensorProto.UINT4
    model.graph.initializer.append(
        onnx.helper.make_tensor("t", element, (3, 32), bytes(range(0, 240, 5)), raw=True)
    )
    agree(model, {"i": ints(2, 0)})


def test_an_average_whose_count_is_in_doubt_is_refused():
    given = "kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1"
    nodes = f"y = com.microsoft.QLinearAveragePool <{given}> (x, scale, zero, scale, zero)"
    inputs = {"x": np.full((1, 1, 3, 3), 100, np.uint8)}
    model = build(nodes, inputs, {"scale": np.float32(1), "zero": np.uint8(0)})
    assert onnx_runtime(model.SerializeToString())(inputs)["y"].min() < 100
    with pytest.raises(edgepool.Error, match="ceil_mode and count_include_pad"):
        edgepool.onnx_backend.prepare(model)
