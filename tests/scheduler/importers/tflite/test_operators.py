"""TFLite's operators on floats and plain integers, against LiteRT."""

import itertools
import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import edgepool
from benchmarks.runtimes import litert
from tests.support.onnx_text import floats
from tests.support.tflite_file import Op, T, check, given, i32, inputs_of, result, write

X, Y = given(floats(2, 6, 8, 4)), given(floats(8, 1))
POSITIVE = given(np.abs(floats(3, 5)) + 0.1)
WHOLE, DIVISORS = given(np.int32([7, -7, 7, -7, 0])), given(np.int32([2, 2, -2, -2, 3]))
MASK = given(floats(2, 6) > 0)
SAME, VALID, RELU6 = 0, 1, 3


def scalar(value, dtype=np.int32):
    return T(np.array(value, dtype))


def gives(dtype, count=1):
    return [result(dtype) for _ in range(count)]


def window(padding, **others):
    return {
        "padding": padding,
        "strideH": 2,
        "strideW": 3,
        "fusedActivationFunction": RELU6,
        **others,
    }


CURVES = (
    "ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1"
)
CURVES += " RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE"
OPERATORS = [
    *(Op(kind, [X]) for kind in CURVES.split()),
    *(Op(kind, [POSITIVE]) for kind in ("LOG", "SQRT", "RSQRT")),
    *(
        Op(kind, [X, Y])
        for kind in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU", "FLOOR_DIV")
    ),
    *(
        Op(k.upper(), [X, Y], options=(k, {"fusedActivationFunction": 2}))
        for k in ("Add", "Sub", "Mul", "Div")
    ),
    *(
        Op(kind, [WHOLE, DIVISORS], gives(np.int32))
        for kind in ("FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR")
    ),
    *(Op(kind, [WHOLE, DIVISORS], gives(bool)) for kind in ("NOT_EQUAL", "LESS", "GREATER_EQUAL")),
    *(
        Op(kind, [X, i32(1, -2)], options=("Reducer", {"keepDims": kind == "SUM"}))
        for kind in ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
    ),
    *(
        Op(kind, [MASK, i32(0)], gives(bool), ("Reducer", {}))
        for kind in ("REDUCE_ANY", "REDUCE_ALL")
    ),
    Op("POW", [POSITIVE, given(floats(5))]),
    Op("ATAN2", [X, given(floats(2, 6, 8, 4))]),
    Op("ADD_N", [X, X, X]),
    Op("GELU", [X], options=("Gelu", {"approximate": True})),
    Op("LEAKY_RELU", [X], options=("LeakyRelu", {"alpha": 0.3})),
    Op("SOFTMAX", [X], options=("Softmax", {"beta": 0.4})),
    Op("L2_NORMALIZATION", [X], options=("L2Norm", {})),
    Op(
        "LOCAL_RESPONSE_NORMALIZATION",
        [X],
        options=(
            "LocalResponseNormalization",
            {"radius": 1, "bias": 2.0, "alpha": 0.5, "beta": 0.7},
        ),
    ),
    Op("ARG_MIN", [X, i32(-2)], gives(np.int32), ("ArgMin", {"outputType": 2})),
    Op("CAST", [X], gives(np.int32)),
    Op("CUMSUM", [X, scalar(1)], options=("Cumsum", {"exclusive": True, "reverse": True})),
    Op("SELECT", [given([True, False]), X, given(floats(2, 6, 8, 4))]),
    Op("SELECT_V2", [given(floats(4) > 0), X, Y]),
    Op("TOPK_V2", [X, scalar(3)], [result(), result(np.int32)]),
    Op("WHERE", [MASK], gives(np.int64)),
    Op("SHAPE", [X], gives(np.int32), ("Shape", {"outType": 2})),
    Op("RANK", [X], gives(np.int32)),
    Op("FILL", [i32(2, 3), given(np.float32(4))]),
    Op("RANGE", [given(np.int32(9)), scalar(-2), scalar(-3)], gives(np.int32)),
    Op("BROADCAST_TO", [Y, i32(2, 8, 3)]),
    Op("BROADCAST_ARGS", [given(np.int32([4, 1])), i32(2, 1, 3)], gives(np.int32)),
    Op(
        "ONE_HOT",
        [WHOLE, scalar(8), scalar(2, "f4"), scalar(-1, "f4")],
        options=("OneHot", {"axis": 0}),
    ),
    Op("RESHAPE", [X], options=("Reshape", {"newShape": [-1, 16]})),
    Op("SQUEEZE", [Y], options=("Squeeze", {"squeezeDims": [-1]})),
    Op("EXPAND_DIMS", [X, scalar(-2)]),
    Op("TRANSPOSE", [X, i32(2, 0, 3, 1)]),
    Op("TILE", [Y, i32(2, 3)]),
    Op("REVERSE_V2", [X, i32(2)]),
    Op(
        "REVERSE_SEQUENCE", [X, given(np.int32([3, 8]))], options=("ReverseSequence", {"seqDim": 2})
    ),
    Op("SLICE", [X, i32(1, 0, 2, 1), i32(1, -1, 3, 2)]),
    Op(
        "STRIDED_SLICE",
        [X, i32(0, -1, 5, 0), i32(0, 0, 1, 9), i32(1, 1, -2, 3)],
        options=("StridedSlice", {"endMask": 1, "shrinkAxisMask": 2}),
    ),
    Op(
        "STRIDED_SLICE",
        [X, i32(0, 0, 1), i32(0, 0, 3), i32(1, 1, 1)],
        options=("StridedSlice", {"newAxisMask": 1, "ellipsisMask": 2}),
    ),
    Op(
        "STRIDED_SLICE",
        [Y, i32(0), i32(0), i32(-1)],
        options=("StridedSlice", {"beginMask": 1, "endMask": 1}),
    ),
    Op("DYNAMIC_UPDATE_SLICE", [X, given(floats(1, 2, 3, 4)), given(np.int32([1, 5, 2, 0]))]),
    Op("CONCATENATION", [X, X], options=("Concatenation", {"axis": -2})),
    Op("PACK", [X, X], options=("Pack", {"axis": -2, "valuesCount": 2})),
    Op("UNPACK", [X], gives("f4", 4), ("Unpack", {"axis": -1, "num": 4})),
    Op("SPLIT", [scalar(1), X], gives("f4", 3), ("Split", {"numSplits": 3})),
    Op("SPLIT_V", [X, i32(1, -1, 2), scalar(2)], gives("f4", 3), ("SplitV", {"numSplits": 3})),
    Op("PADV2", [Y, i32([1, 2], [0, 3]), scalar(5, "f4")]),
    *(
        Op("MIRROR_PAD", [POSITIVE, i32([1, 2], [0, 3])], options=("MirrorPad", {"mode": m}))
        for m in (0, 1)
    ),
    Op(
        "GATHER",
        [X, given(np.int32([[7, 0], [1, 1]]))],
        options=("Gather", {"axis": 2, "batchDims": 1}),
    ),
    Op("GATHER_ND", [X, given(np.int32([[1, 5], [0, 2]]))]),
    Op("SCATTER_ND", [given(np.int32([[1], [3], [1]])), POSITIVE, i32(4, 5)]),
    Op("EMBEDDING_LOOKUP", [given(np.int32([2, 0])), T(floats(3, 4))]),
    Op("DEPTH_TO_SPACE", [X], options=("DepthToSpace", {"blockSize": 2})),
    Op("SPACE_TO_DEPTH", [X], options=("SpaceToDepth", {"blockSize": 2})),
    Op("SPACE_TO_BATCH_ND", [X, i32(2, 3), i32([1, 1], [0, 1])]),
    Op("BATCH_TO_SPACE_ND", [given(floats(12, 3, 2, 2)), i32(2, 3), i32([1, 0], [0, 2])]),
    Op(
        "BATCH_MATMUL",
        [X, given(floats(6, 5, 8))],
        options=("BatchMatMul", {"adjX": True, "adjY": True}),
    ),
    Op("FULLY_CONNECTED", [X, T(floats(5, 12)), None], options=("FullyConnected", {})),
    Op(
        "FULLY_CONNECTED",
        [X, T(floats(5, 4)), T(floats(5))],
        options=("FullyConnected", {"keepNumDims": True}),
    ),
    Op(
        "CONV_3D",
        [given(floats(1, 5, 6, 7, 2)), T(floats(2, 3, 2, 2, 3)), T(floats(3))],
        options=("Conv3D", window(SAME, strideD=2)),
    ),
    Op(
        "CONV_3D_TRANSPOSE",
        [i32(1, 4, 6, 6, 3), T(floats(2, 3, 2, 3, 2)), given(floats(1, 2, 3, 2, 2))],
        options=("Conv3D", window(SAME, strideD=2)),
    ),
]
for padding in (SAME, VALID):
    OPERATORS += [
        Op(
            "CONV_2D",
            [X, T(floats(6, 2, 3, 2)), T(floats(6))],
            options=("Conv2D", window(padding, dilationHFactor=2)),
        ),
        Op(
            "DEPTHWISE_CONV_2D",
            [X, T(floats(1, 3, 2, 8)), T(floats(8))],
            options=("DepthwiseConv2D", window(padding, depthMultiplier=2)),
        ),
        Op(
            "TRANSPOSE_CONV",
            [i32(2, 12 + padding, 23 + 2 * padding, 5), T(floats(5, 3, 4, 4)), X, T(floats(5))],
            options=("TransposeConv", window(padding)),
        ),
        *(
            Op(
                f"{pool}_POOL_2D",
                [X],
                options=("Pool2D", window(padding, filterHeight=3, filterWidth=4)),
            )
            for pool in ("MAX", "AVERAGE", "L2")
        ),
    ]


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.kind)
def test_operator(tmp_path, op):
    check(tmp_path, op)


@pytest.mark.parametrize("mode", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
def test_resize(tmp_path, mode):
    x = given(floats(1, 7, 14, 2))
    kinds = {
        "RESIZE_BILINEAR": "ResizeBilinear",
        "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighbor",
    }
    for kind, size in itertools.product(kinds, [(14, 28), (3, 5), (1, 41), (23, 46), (49, 6)]):
        check(tmp_path, Op(kind, [x, i32(*size)], options=(kinds[kind], mode)))


def test_mediapipes_transposed_convolution(tmp_path):
    inputs, y = [X, T(floats(3, 2, 2, 4)), T(floats(3))], result(shape=(2, 12, 16, 3))
    op = Op("Convolution2DTransposeBias", inputs, [y], custom=struct.pack("3i", 1, 2, 2))
    check(tmp_path, op, kernels="AUTO")


def test_a_spectrum(tmp_path):
    spectrum, flat = result(np.complex64), result(np.complex64)
    transform = Op("RFFT2D", [given(floats(3, 2, 13)), i32(2, 16)], [spectrum])
    check(
        tmp_path,
        [transform, Op("RESHAPE", [spectrum, i32(6, 9)], [flat]), Op("COMPLEX_ABS", [flat])],
    )


def test_a_cast_of_a_spectrum_keeps_its_real_part(tmp_path):
    spectrum = result(np.complex64)
    transform = Op("RFFT2D", [given(floats(3, 1, 2048)), i32(1, 2048)], [spectrum])
    check(tmp_path, [transform, Op("CAST", [spectrum])])


def test_sparse_weights(tmp_path):
    """Two rows of blocks of 1 by 2, of which the first has two and the second one."""
    sparsity, level = schema.SparsityParametersT([0, 1, 2], [1]), schema.DimensionMetadataT
    listed = level(1, 0, 1, schema.Int32VectorT([0, 2, 3]), 3, schema.Uint8VectorT([0, 2, 1]))
    sparsity.dimMetadata, sparsity.stored = [level(0, 2), listed, level(0, 2)], floats(6)
    dense = result(shape=(2, 6))
    weights = T(floats(2, 6), sparsity=sparsity)
    check(tmp_path, [Op("DENSIFY", [weights], [dense]), Op("ADD", [dense, given(floats(2, 6))])])


def lstm_weights(features, width, coupled=False, peepholes=False, outputs=None):
    def gates(*shape, count=4):
        return [None if coupled and not gate else T(floats(*shape) / 2) for gate in range(count)]

    return [
        *gates(width, features),
        *gates(width, outputs or width),
        *(gates(width, count=3) if peepholes else [None] * 3),
        *gates(width),
        *((T(floats(outputs, width)), T(floats(outputs))) if outputs else (None, None)),
    ]


def state(*sides):
    return [T(np.zeros((2, side), np.float32), "state") for side in sides]


@pytest.mark.parametrize(
    "form", [{}, {"coupled": True, "peepholes": True}, {"outputs": 3}, {"norm": True}]
)
def test_lstm(tmp_path, form):
    form = dict(form)
    norm = [T(floats(5)) for _ in range(4)] if form.pop("norm", False) else [None] * 4
    rest = [*lstm_weights(4, 5, **form), *state(form.get("outputs", 5), 5), *norm]
    options = {"fusedActivationFunction": 4, "cellClip": 0.8, "projClip": 0.9}
    for shape, time_major in (((2, 7, 4), False), ((7, 2, 4), True)):
        table = "UnidirectionalSequenceLSTM", {**options, "timeMajor": time_major}
        check(
            tmp_path,
            Op("UNIDIRECTIONAL_SEQUENCE_LSTM", [given(floats(*shape)), *rest], options=table),
        )
    check(tmp_path, Op("LSTM", [given(floats(2, 4)), *rest], options=("LSTM", options)))


def test_bidirectional_lstm(tmp_path):
    inputs = [
        given(floats(7, 2, 4)),
        *lstm_weights(4, 5),
        *lstm_weights(4, 5),
        *state(5, 5, 5, 5),
        *[None] * 9,
    ]
    options = "BidirectionalSequenceLSTM", {"fusedActivationFunction": 4, "mergeOutputs": True}
    check(tmp_path, Op("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, options=options))


def test_rnn(tmp_path):
    inputs = [given(floats(2, 7, 4)), T(floats(5, 4)), T(floats(5, 5) / 3), T(floats(5)), *state(5)]
    check(
        tmp_path,
        Op(
            "UNIDIRECTIONAL_SEQUENCE_RNN",
            inputs,
            options=("SequenceRNN", {"fusedActivationFunction": 4}),
        ),
    )


def test_while(tmp_path):
    count, x, more = given(np.int32(0)), given(floats(3)), result(bool)
    condition = [Op("LESS", [count, scalar(5)], [more])], [count, x], [more]
    after = result(np.int32), result(shape=(3,))
    steps = [Op("ADD", [count, scalar(1)], after[:1]), Op("MUL", [x, T(floats(3))], after[1:])]
    options = "While", {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    loop = Op("WHILE", [count, x], [result(np.int32), result(shape=(3,))], options)
    assert check(tmp_path, loop, condition, (steps, [count, x], after))["t2"] == 5


@pytest.mark.parametrize("condition", [True, False])
def test_if(tmp_path, condition):
    options = "If", {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2}
    check(
        tmp_path,
        Op("IF", [given([condition]), X], options=options),
        [Op("NEG", [X])],
        [Op("EXP", [X])],
    )


@pytest.mark.parametrize("version", [4, 5])
def test_non_maximum_suppression(tmp_path, version):
    settings = [scalar(40), scalar(0.2, "f4"), scalar(0.1, "f4"), scalar(0, "f4")][: version - 1]
    outputs = [result(np.int32), *gives("f4", version - 4), result(np.int32)]
    inputs = [given(floats(30, 4)), given(floats(30)), *settings]
    check(tmp_path, Op(f"NON_MAX_SUPPRESSION_V{version}", inputs, outputs))


@pytest.mark.parametrize("within_classes", [False, True])
@pytest.mark.parametrize("threshold", [0.0, 0.97])
def test_detection_post_process(tmp_path, within_classes, threshold):
    random = np.random.default_rng(2)
    options = {
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
        "num_classes": 4,
        "max_detections": 20,
        "max_classes_per_detection": 1,
        "detections_per_class": 7,
        "nms_score_threshold": threshold,
        "nms_iou_threshold": 0.4,
        "use_regular_nms": within_classes,
    }
    codes = given(random.integers(0, 256, (1, 60, 4), np.uint8), 0.03, 120)
    scores = given(random.integers(0, 256, (1, 60, 5), np.uint8), 1 / 256)
    anchors = T(random.integers(30, 256, (60, 4), np.uint8), scale=1 / 256)
    op = Op(
        "TFLite_Detection_PostProcess",
        [codes, scores, anchors],
        gives("f4", 4),
        custom=bytes(flexbuffers.Dumps(options)),
    )
    path, inputs = write(tmp_path / "ssd.tflite", [op]), inputs_of([op])
    *actual, count = edgepool.Session(path, "neon").run(inputs).values()
    *expected, wanted = litert(path)(inputs).values()
    assert 0 < count[0] == wanted[0] <= (19 if threshold else 20)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours[0, : int(count[0])], theirs[0, : int(count[0])], atol=1e-5)
        assert not ours[0, int(count[0]) :].any()
