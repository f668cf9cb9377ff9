"""Each 8-bit operator is within one step of LiteRT's, and gives the same bytes on every backend."""

import platform

import numpy as np
import pytest

import edgepool
from benchmarks.runtimes import litert
from tests.support.onnx_text import assert_close, floats
from tests.support.tflite_file import Op, T, check, given, i32, inputs_of, result, write

SAME, RELU6 = 0, 3


def operators(dtype):
    random, lowest = np.random.default_rng(3), np.iinfo(dtype).min

    def noise(*shape):
        return random.integers(lowest, lowest + 256, shape, dtype)

    def to(scale, zero):
        return [result(dtype, scale, lowest + zero)]

    def weights(*shape, axis=0):
        """Per channel and symmetric for int8, and per tensor with a zero point for uint8."""
        if dtype == np.uint8:
            w = T(noise(*shape), scale=0.004, zero=140)
        else:
            w = T(
                noise(*shape).clip(-127),
                scale=np.float32(random.uniform(0.002, 0.006, shape[axis])),
                axis=axis,
            )
        return w, T(random.integers(-5000, 5000, shape[axis], np.int32), scale=w.scale * x.scale)

    x, y = given(noise(2, 9, 8, 12), 0.05, lowest + 100), given(noise(8, 12), 0.02, lowest + 150)
    positive = given(noise(5, 40).clip(lowest + 1), 0.05, lowest)
    window = {"padding": SAME, "strideH": 2, "strideW": 1, "fusedActivationFunction": RELU6}
    pool = (
        "Pool2D",
        {"padding": SAME, "strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 3},
    )
    kernel, bias = weights(5, 3, 3, 12)
    both = [
        Op("CONV_2D", [x, kernel, bias], to(0.04, 20), ("Conv2D", window)),
        Op(
            "DEPTHWISE_CONV_2D",
            [x, *weights(1, 3, 3, 24, axis=3)],
            to(0.03, 9),
            ("DepthwiseConv2D", {**window, "depthMultiplier": 2}),
        ),
        Op(
            "TRANSPOSE_CONV",
            [i32(2, 18, 8, 5), kernel, x, bias],
            to(0.1, 120),
            ("TransposeConv", {**window, "fusedActivationFunction": 0}),
        ),
        Op("FULLY_CONNECTED", [x, *weights(7, 96)], to(0.1, 130), ("FullyConnected", {})),
        Op("ADD", [x, y], to(0.06, 110), ("Add", {"fusedActivationFunction": RELU6})),
        Op("SUB", [x, y], to(0.4, 110), ("Sub", {})),
        Op("MUL", [x, y], to(0.1, 130), ("Mul", {})),
        Op("AVERAGE_POOL_2D", [x], to(0.05, 100), pool),
        Op("MAX_POOL_2D", [x], to(0.05, 100), pool),
        Op("MEAN", [x, i32(1, 2)], to(0.01, 30), ("Reducer", {"keepDims": True})),
        Op("SUM", [x, i32(3)], to(0.4, 90), ("Reducer", {})),
        Op("SOFTMAX", [x], to(1 / 256, 0), ("Softmax", {"beta": 0.7})),
        Op("LOG_SOFTMAX", [x], to(1 / 16, 255)),
        Op("L2_NORMALIZATION", [x], to(1 / 128, 128), ("L2Norm", {})),
        Op("LOGISTIC", [x], to(1 / 256, 0)),
        Op("TANH", [x], to(1 / 128, 128)),
        Op("HARD_SWISH", [x], to(0.03, 12)),
        Op("RELU6", [x], to(0.03, 12)),
        Op("LEAKY_RELU", [x], to(0.04, 50), ("LeakyRelu", {"alpha": 0.2})),
        Op("PRELU", [x, T(noise(12), scale=0.004, zero=lowest + 90)], to(0.04, 50)),
        Op("QUANTIZE", [x], to(0.08, 77)),
        Op(
            "QUANTIZE",
            [x],
            [result(np.int8 if lowest == 0 else np.uint8, 0.05, 100 - 128 - lowest)],
        ),
        Op("QUANTIZE", [given(floats(500) * 3)], to(0.05, 100)),
        Op("PAD", [x, i32([0, 0], [1, 2], [0, 1], [0, 0])], to(0.05, 100)),
        Op(
            "RESIZE_BILINEAR",
            [x, i32(20, 16)],
            to(0.05, 100),
            ("ResizeBilinear", {"halfPixelCenters": True}),
        ),
        Op(
            "RESIZE_NEAREST_NEIGHBOR", [x, i32(20, 5)], to(0.05, 100), ("ResizeNearestNeighbor", {})
        ),
    ]
    if dtype == np.uint8:
        return [
            *both,
            Op(
                "CONCATENATION",
                [y, given(noise(8, 3), 0.07, 9)],
                to(0.05, 100),
                ("Concatenation", {"axis": 1}),
            ),
        ]
    return [
        *both,
        Op("BATCH_MATMUL", [x, y], to(0.2, 128), ("BatchMatMul", {"adjY": True})),
        Op("SQUARED_DIFFERENCE", [x, y], to(0.3, 0)),
        Op("RSQRT", [positive], to(0.02, 0)),
        Op("GELU", [x], to(0.03, 10)),
        Op("ELU", [x], to(0.03, 40)),
        Op("ABS", [x], to(0.03, 0)),
    ]


OPERATORS = [
    pytest.param(op, id=f"{op.kind}-{t.__name__}")
    for t in (np.int8, np.uint8)
    for op in operators(t)
]


@pytest.mark.parametrize("op", OPERATORS)
def test_within_one_step_of_litert(tmp_path, op):
    (y,) = check(tmp_path, op, tolerance=1).values()
    assert len(np.unique(y)) > 8
    kinds = [node.kind for node in edgepool.graph.as_graph(tmp_path / "model.tflite").data_nodes]
    assert "Dequantize" not in kinds


@pytest.mark.parametrize("op", OPERATORS)
def test_a_gpu_gives_the_same_bytes(tmp_path, op):
    path, inputs = write(tmp_path / "model.tflite", [op]), inputs_of([op])
    cpu, gpu = (edgepool.Session(path, backend).run(inputs) for backend in ("neon", "opencl"))
    np.testing.assert_equal(gpu, cpu)


def test_16_bit_activations(tmp_path):
    """They are summed in float32, in each backend's own order, so one may round the other way."""
    x = given((floats(1, 6, 6, 4) * 8000).astype(np.int16), 1e-4)
    w = T((floats(3, 3, 3, 4) * 30).astype(np.int8), scale=np.float32([0.01, 0.02, 0.015]))
    bias, y = T(np.int64([90000, -400000, 0]), scale=w.scale * 1e-4), result(np.int16, 5e-4)
    check(
        tmp_path,
        Op("CONV_2D", [x, w, bias], [y], ("Conv2D", {"strideH": 1, "strideW": 1})),
        tolerance=1,
        steps=1,
    )


def test_dynamic_range_weights(tmp_path):
    x, w = floats(3, 40), (floats(6, 40) * 30).astype(np.int8)
    op = Op("FULLY_CONNECTED", [given(x), T(w, scale=0.01), None], options=("FullyConnected", {}))
    (y,) = check(tmp_path, op, tolerance=0.02).values()
    assert_close(y, x @ w.T * np.float32(0.01))


def test_jobs_take_and_give_real_values(tmp_path):
    stored = np.arange(-128, 128, dtype=np.int8).reshape(8, 32)
    op = Op("TANH", [given(stored[:1], 0.02, 5)], [result(np.int8, 1 / 128)])
    path = write(tmp_path / "model.tflite", [op])
    session, oracle = edgepool.Session(path, "neon"), litert(path)
    own = np.concatenate([session.run({"t0": row[None]})["t1"] for row in stored])
    assert_close(own[3:4], oracle({"t0": stored[3:4]})["t1"], 1)
    for rows in (stored, (stored - 5.0) * 0.02):
        assert_close(session.map({"t0": rows})["t1"], own / np.float32(128), 0)


def integer_lstm(kind, shape, coupled=False, extras=False):
    """With `extras`, it has peepholes and a projection."""
    random = np.random.default_rng(4)

    def matrix(*sides):
        return T(
            random.integers(-127, 128, sides, np.int8),
            scale=np.float32(random.uniform(0.002, 0.004)),
        )

    def gates(make, count=4):
        return [None if coupled and not gate else make(gate) for gate in range(count)]

    x, hidden = given(random.integers(-128, 128, shape, np.int8), 0.02, 3), (1 / 140, -5)
    weights = gates(lambda _: matrix(16, 6))
    biases = gates(
        lambda gate: T(
            random.integers(-9000, 9000, 16, np.int32), scale=weights[gate].scale * x.scale
        )
    )
    peepholes = gates(lambda _: T(random.integers(-9999, 9999, 16, np.int16), scale=3e-5), 3)
    state = [
        T(np.zeros((2, 16), np.int8), "state", *hidden),
        T(np.zeros((2, 16), np.int16), "state", 2**-12),
    ]
    inputs = [x, *weights, *gates(lambda _: matrix(16, 16)), *(peepholes if extras else [None] * 3)]
    inputs += [*biases, matrix(16, 16) if extras else None, None, *state, *[None] * 4]
    table = "LSTM" if kind == "LSTM" else "UnidirectionalSequenceLSTM"
    workings = (*(result(np.int16, 2**-12) for _ in range(4)), result(np.int8, *hidden))
    options = table, {"fusedActivationFunction": 4, "cellClip": 1.5}
    return Op(kind, inputs, [result(np.int8, *hidden)], options, intermediates=workings)


@pytest.mark.parametrize("coupled", [False, True])
def test_integer_lstm(tmp_path, coupled):
    check(tmp_path, integer_lstm("LSTM", (2, 6), coupled), tolerance=1)
    check(tmp_path, integer_lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", (2, 9, 6), coupled), tolerance=1)


def test_integer_lstm_with_peepholes_and_a_projection(tmp_path):
    check(
        tmp_path, integer_lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", (2, 9, 6), extras=True), tolerance=2
    )


def test_the_basic_lstm_cell(tmp_path):
    random = np.random.default_rng(6)
    x, hidden = (given(random.integers(0, 256, (2, n), np.uint8), 1 / 128, 128) for n in (6, 4))
    weights = T(random.integers(0, 256, (16, 10), np.uint8), scale=0.008, zero=120)
    bias = T(random.integers(-9000, 9000, 16, np.int32), scale=0.008 / 128)
    cell = given(random.integers(-4000, 4000, (2, 4), np.int16), 2**-11)
    outputs = [result(np.uint8, 1 / 128, 128), result(np.int16, 2**-11)]
    outputs += [result(np.uint8, 1 / 128, 128), result(np.int16, 2**-12)]
    options = "LSTM", {"fusedActivationFunction": 4, "kernelType": 1}
    op = Op("LSTM", [x, hidden, weights, bias, cell], outputs, options)
    path = write(tmp_path / "cell.tflite", ([op], [x, hidden, cell], outputs[:2]))
    inputs = {f"t{place}": t.values for place, t in enumerate((x, hidden, cell))}
    actual = edgepool.Session(path, "neon").run(inputs)
    for name, expected in litert(path, "BUILTIN_REF")(inputs).items():
        assert_close(actual[name], expected, 1)


def test_a_value_times_its_sigmoid_gives_the_bytes_of_the_two_operators(tmp_path):
    x = given(np.random.default_rng(0).integers(-128, 128, (1, 9, 9, 8), np.int8), 0.06, 5)
    gate = result(np.int8, 1 / 256, -128, x.values.shape)
    product = Op("MUL", [x, gate], [result(np.int8, 0.03, -118)], ("Mul", {}))
    model = [Op("LOGISTIC", [x], [gate]), product]
    (fused,) = check(tmp_path, model, tolerance=1).values()
    (gate.values,) = check(tmp_path, model[:1], tolerance=1).values()
    gate.role = "input"
    np.testing.assert_array_equal(fused, *check(tmp_path, product, tolerance=1).values())


def test_weights_that_are_data_round_as_litert_does(tmp_path):
    """A step of difference in YOLO11's attention grows until it moves boxes."""
    x, w = np.random.default_rng(0).integers(-127, 128, (2, 64, 32), np.int8)
    inputs = [given(x, 0.02, 3), given(w, 0.03), None]
    op = Op("FULLY_CONNECTED", inputs, [result(np.int8, 0.13, -9)], ("FullyConnected", {}))
    check(tmp_path, op, tolerance=0 if platform.machine() == "x86_64" else 1)
