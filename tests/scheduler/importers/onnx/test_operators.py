"""Forms that ONNX's own tests leave out: earlier opsets, constant weights, and many rows."""

import numpy as np
import pytest

import edgepool
from benchmarks.runtimes import onnx_runtime
from edgepool import onnx_backend
from tests.support.onnx_text import assert_close, build, check, floats, ints

IMAGE = floats(2, 6, 7, 9)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, "Softmax(x)"),
        (11, "LogSoftmax<axis=2>(x)"),
        (11, "Hardmax<axis=1>(x)"),
        (13, "Softmax<axis=1>(x)"),
        (7, "Clip<min=-0.5>(x)"),
        (7, "Pad<pads=[0,0,1,2,0,0,2,-1], value=1.5>(x)"),
        (7, 'Pad<pads=[0,0,3,2,0,0,2,1], mode="reflect">(x)'),
        (7, "Slice<starts=[1,-3], ends=[99,-1], axes=[1,3]>(x)"),
        (7, "Upsample<scales=[1.0,1.0,2.0,3.0]>(x)"),
        (7, 'Upsample<scales=[1.0,1.0,2.0,1.5], mode="linear">(x)'),
        (7, "ReduceLogSumExp<axes=[1,3], keepdims=0>(x)"),
        (7, "Selu(x)"),
        (7, "Softsign(x)"),
        (7, "Dropout<ratio=0.5>(x)"),
        (7, "LRN<size=3, alpha=0.3, bias=2.0>(x)"),
        (7, "LRN<size=13, alpha=13.0, beta=0.5, bias=1e-30>(x)"),
        (7, "LpNormalization<axis=1>(x)"),
        (7, "LpNormalization<axis=2, p=1>(x)"),
        (7, "LpPool<kernel_shape=[2,3], pads=[1,1,0,1]>(x)"),
        (18, "LpPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, p=3>(x)"),
        (18, "LpPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)"),
        (7, "GlobalLpPool(x)"),
        (10, "AveragePool<kernel_shape=[3,3], strides=[3,3], pads=[1,1,1,1], ceil_mode=1>(x)"),
        (19, "AveragePool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)"),
        (7, 'MaxPool<kernel_shape=[2,4], strides=[2,2], auto_pad="SAME_LOWER">(x)'),
        (12, "ArgMin<axis=-2, keepdims=0, select_last_index=1>(x)"),
        (9, "MeanVarianceNormalization(x)"),
        (9, "Shrink<lambd=0.4, bias=0.1>(x)"),
        (12, "Celu<alpha=2.0>(x)"),
        (12, 'Einsum<equation="...w,...v->...wv">(x, x)'),
        (12, 'Einsum<equation="nchw,mcgw,nchv">(x, x, x)'),
    ],
)
def test_each_opset_has_its_own_meaning(opset, node):
    check(f"y = {node}", {"x": IMAGE}, opset=opset, tolerance=2e-5)


def test_an_opset_before_7_is_converted():
    model = build("y = Reshape<shape=[2, -1]>(x)", {"x": IMAGE}, opset=4)
    (y,) = edgepool.onnx_backend.run_model(model, [IMAGE])
    assert_close(y, IMAGE.reshape(2, -1))


@pytest.mark.parametrize(
    ("attributes", "x", "weights"),
    [
        ("strides=[2,2]", (1, 6, 5, 4), (6, 5, 2, 2)),
        ("strides=[2,3], pads=[1,0,2,1], output_padding=[1,2]", (2, 6, 5, 4), (6, 5, 3, 4)),
        ("strides=[2,2], group=3, dilations=[2,3]", (1, 6, 5, 4), (6, 2, 3, 2)),
        ("strides=[2,2], group=6, pads=[1,1,1,1]", (1, 6, 5, 4), (6, 1, 4, 4)),
        ("strides=[3,3]", (1, 6, 2, 2), (6, 5, 1, 2)),
        ('strides=[2,2], auto_pad="SAME_UPPER"', (1, 6, 5, 4), (6, 5, 3, 3)),
        ('strides=[2,2], auto_pad="SAME_LOWER"', (1, 6, 5, 4), (6, 5, 3, 3)),
        ("strides=[2,2], output_shape=[10,9]", (1, 6, 5, 4), (6, 5, 3, 4)),
        ("strides=[8], pads=[4,4]", (1, 6, 11), (6, 5, 16)),
        ("strides=[2,1,2], group=2", (2, 6, 3, 4, 3), (6, 3, 3, 2, 2)),
    ],
)
def test_transposed_convolution(attributes, x, weights):
    channels = weights[1] * int(attributes.partition("group=")[2][:1] or 1)
    constants = {
        "w": floats(*weights),
        "b": floats(channels),
        "k": floats(channels, *[1] * (len(x) - 2)),
    }
    check(f"t = ConvTranspose<{attributes}>(x, w, b) y = Mul(t, k)", {"x": floats(*x)}, constants)


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_three_spatial_axes(groups):
    window = "strides=[2,1,2], pads=[1,0,1,2,1,0], dilations=[2,1,1]"
    nodes = f"""c = Conv<{window}, group={groups}>(x, w, b)
        p = MaxPool<kernel_shape=[2,2,2]>(c)
        y = AveragePool<kernel_shape=[2,3,2], pads=[1,1,0,0,1,1]>(p)"""
    check(
        nodes, {"x": floats(2, 4, 8, 6, 7)}, {"w": floats(8, 4 // groups, 3, 2, 3), "b": floats(8)}
    )


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize(
    "mode",
    [
        *(
            f'nearest_mode="{m}"'
            for m in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        ),
        'mode="linear"',
        'mode="cubic"',
    ],
)
def test_resize(mode, coordinates):
    node = f'Resize<{mode}, coordinate_transformation_mode="{coordinates}">'
    for sides in [(14, 18), (3, 4), (1, 20), (10, 6), (21, 5)]:
        check(f'y = {node}(x, "", "", s)', {"x": IMAGE}, {"s": ints(2, 6, *sides)})
    for scales in [(2, 3), (0.6, 0.5), (1.7, 1)]:
        check(f'y = {node}(x, "", s)', {"x": IMAGE}, {"s": np.float32([1, 1, *scales])})


@pytest.mark.parametrize("scale", [0.6, 2.5])
def test_resize_at_opset_10(scale):
    check("y = Resize(x, s)", {"x": IMAGE}, {"s": np.float32([1, 1, scale, scale])}, opset=10)


@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        ("RNN", 1, 'activations=["Relu", "LeakyRelu"], activation_alpha=[0.2]'),
        ("GRU", 3, "linear_before_reset=1"),
        ("GRU", 3, "clip=0.7"),
        ("LSTM", 4, "input_forget=1"),
        ("LSTM", 4, "clip=0.7"),
    ],
)
def test_recurrent_layers_stop_at_each_sequences_end(kind, gates, attributes):
    weights = {
        "w": floats(2, 5 * gates, 3),
        "r": floats(2, 5 * gates, 5) / 3,
        "b": floats(2, 10 * gates),
    }
    inputs = {"x": floats(6, 3, 3), "n": np.int32([6, 2, 4]), "h": floats(2, 3, 5)}
    node = (
        f'y, z = {kind}<hidden_size=5, direction="bidirectional", {attributes}>(x, w, r, b, n, h)'
    )
    check(node, inputs, weights, outputs="y, z")


def test_pooling_indices_lead_back():
    nodes = """p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)"""
    check(nodes, {"x": floats(2, 3, 6, 8)}, outputs="y, i")


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample(padding, aligned):
    node = f'y = GridSample<padding_mode="{padding}", align_corners={aligned}>(x, g)'
    check(node, {"x": IMAGE, "g": floats(2, 4, 5, 2) * 2})


def test_roi_align():
    boxes = np.sort(np.abs(floats(5, 2, 2)) * 9, axis=1).reshape(5, 4)
    for samples in (0, 2):
        node = f"y = RoiAlign<output_height=3, output_width=2, sampling_ratio={samples}>(x, b, i)"
        check(node, {"x": IMAGE, "b": boxes, "i": ints(0, 1, 1, 0, 1)})


def rows_agree(model, rows, backend="neon"):
    """`map` gives for each row what ONNX Runtime gives for it alone."""
    mapped = edgepool.onnx_backend.prepare(model, backends=backend).session.map(rows)["y"]
    oracle = onnx_runtime(model.SerializeToString())
    for index, y in enumerate(mapped):
        expected = oracle({name: x[index : index + 1] for name, x in rows.items()})["y"]
        assert_close(np.asarray(y).reshape(expected.shape), expected)
    return mapped


def test_each_row_keeps_its_own_number_of_boxes(backend):
    rows = {"b": np.abs(floats(6, 40, 4)), "s": floats(6, 3, 40)}
    rows["s"][2] = -1
    settings = {"n": ints(2**63 - 1), "o": np.float32([0.3]), "t": np.float32([0.8])}
    model = build("y = NonMaxSuppression(b, s, n, o, t)", rows, settings)
    counts = [len(y) for y in rows_agree(model, rows, backend)]
    assert counts[2] == 0
    assert len(set(counts)) > 3


BRANCH = """total = ReduceSum<keepdims=0>(x)
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = up () => (float[?, ?] a) { a = MatMul(x, w) },
        else_branch = down () => (float[?, ?] b) { b = Neg(x) }>"""

HALVING = """y, trail = Loop("", go, x) <body = step (int64 i, bool c, float[?, ?] v)
        => (bool more, float[?, ?] next, float size) {
        next = Mul(v, factor)
        size = ReduceL2<keepdims=0>(next)
        more = Greater(size, one) }>"""


def test_each_row_takes_its_own_branch(backend):
    rows = {"x": floats(9, 4)}
    rows_agree(build(BRANCH, rows, {"zero": np.float32(0), "w": floats(4, 2)}), rows, backend)


def test_each_row_loops_as_often_as_it_needs():
    rows = {"x": floats(5, 3) * np.float32([[1], [10], [1e3], [1e4], [0]])}
    constants = {"go": np.array(True), "factor": np.float32(0.5), "one": np.float32(1)}
    rows_agree(build(HALVING, rows, constants), rows)


def test_a_long_loop_on_data_does_not_overflow_the_stack():
    inputs = {"x": np.float32([[1e5]])}
    constants = {"go": np.array(True), "factor": np.float32(0.99), "one": np.float32(1)}
    session = check(HALVING, inputs, constants, outputs="y, trail", backend="reference")
    assert len(session.run(inputs)["trail"]) > 1100


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr("edgepool.ops.graph.control.MAX_ITERATIONS", 1000)
    nodes = """y = Loop("", go, x) <body = step (int64 i, bool c, float[?] v)
        => (bool c, float[?] v) {}>"""
    model = build(nodes, {"x": floats(2)}, {"go": np.array(True)})
    with pytest.raises(edgepool.Error, match="has not ended after 1,000 iterations"):
        edgepool.onnx_backend.run_model(model, [floats(2)])


def test_scan_along_other_axes_and_backwards():
    nodes = """y, z = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
        scan_output_axes=[-1], scan_output_directions=[1], body = step (float[?] s, float[?] e)
        => (float[?] t, float[?] o) { t = Add(s, e) o = Mul(t, k) }>(start, x)"""
    check(nodes, {"start": floats(3), "x": floats(3, 5)}, {"k": floats(3)}, outputs="y, z")


def test_a_models_own_functions():
    functions = """<domain: "local", opset_import: ["" : 18]>
        Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Twice (a) => (c) { b = local.Leak<slope=0.5>(a) c = local.Leak<slope=0.1>(b) }"""
    check("y = local.Twice(x)", {"x": IMAGE}, functions=functions)


@pytest.mark.parametrize(
    ("node", "indices"),
    [
        ("Gather<axis=1>(x, i)", [[0, 4]]),
        ("GatherElements<axis=1>(x, i)", [[[-5]]]),
        ("GatherND(x, i)", [[0, 0, 3]]),
        ("GatherND(x, i)", [[0, 1, -4]]),
        ("ScatterND(x, i, u)", [[0, 0, 3]]),
    ],
)
def test_an_index_outside_its_own_axis_is_an_error(backend, node, indices):
    inputs = {"x": floats(1, 4, 3), "i": np.array(indices)}
    model = build(f"y = {node}", inputs, {"u": floats(1)})
    with pytest.raises(edgepool.ops.errors.RowError, match="index is outside"):
        edgepool.onnx_backend.run_model(model, inputs, backends=backend)


def test_an_operator_across_the_batch_sees_one_row_at_a_time():
    rows = {"x": floats(5, 4)}
    for node in ("Softmax<axis=0>(x)", "CumSum(x, zero)", "ReduceMax<keepdims=1>(x)"):
        rows_agree(build(f"y = {node}", rows, {"zero": np.int64(0)}), rows)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.BiasGelu(x, b)",
        "y = com.microsoft.FastGelu(x)",
        "y = com.microsoft.QuickGelu(x)",
        "y = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, x)",
        "y = com.microsoft.SkipLayerNormalization(x, x, b, b, b)",
        'y = com.microsoft.FusedConv<activation="Clip", activation_params=[-1.0, 2.0]>(x, w)',
        'f = Flatten<axis=2>(x) y = com.microsoft.FusedGemm<transB=1, activation="Relu">(f, f)',
    ],
)
def test_the_fusions_of_onnx_runtime(nodes):
    check(nodes, {"x": floats(2, 3, 8)}, {"b": floats(8), "w": floats(4, 3, 2)})


@pytest.mark.parametrize(
    "split", ["<axis=1, keepdims=0>(x)", "<axis=-1>(x, four)", "<axis=2>(x, sizes)"]
)
def test_sequences_that_stand_for_splitting_and_stacking(split):
    nodes = f"""pieces = SplitToSequence{split}
        a = SequenceAt(pieces, last)
        b = Neg(a)
        one = SequenceConstruct(a)
        two = SequenceInsert(one, b, zero)
        y = ConcatFromSequence<axis=1, new_axis=1>(two)"""
    constants = {
        "four": np.int64(4),
        "sizes": ints(2, 5),
        "last": np.int64(-1),
        "zero": np.int64(0),
    }
    check(nodes, {"x": IMAGE}, constants)


def test_noise_is_normal_and_the_same_on_every_backend():
    nodes = "y = RandomNormalLike<mean=3.0, scale=2.0>(x) z = RandomNormal<shape=[1, 9999]>()"
    inputs = {"x": floats(1, 9999)}
    model = build(nodes, inputs, outputs="y, z")
    fast, plain = (
        onnx_backend.prepare(model, backends=backend).session.run(inputs)
        for backend in ("neon", "reference")
    )
    y, z = fast["y"][0], fast["z"][0]
    moments = [y.mean(), y.std(), z.mean(), z.std(), np.corrcoef(y, z)[0, 1]]
    np.testing.assert_allclose(moments, [3, 2, 0, 1, 0], atol=0.06)
    np.testing.assert_array_equal(fast["y"], plain["y"])


@pytest.mark.parametrize(
    ("side", "parts", "length", "form"),
    [
        (2048, 1, 2048, "onesided"),
        (700, 1, 1200, "onesided"),
        (1100, 2, 1025, "inverse"),
        (1024, 2, 1024, ""),
        (1031, 1, 1031, ""),
        (16000, 1, 16000, "onesided"),
    ],
)
def test_long_fourier_transforms(side, parts, length, form, backend):
    x = floats(3, 2, side, parts)
    nodes = f"y = DFT<axis=2{form and f', {form}=1'}>(x, n)"
    model = build(nodes, {"x": x}, {"n": np.int64(length)})
    y = onnx_backend.prepare(model, backends=backend, threads=1).session.map({"x": x})["y"]
    transform = {"onesided": np.fft.rfft, "inverse": np.fft.ifft, "": np.fft.fft}[form]
    expected = transform(x @ np.array([1, 1j if parts == 2 else 0][:parts]), length)
    assert_close(y, np.stack([expected.real, expected.imag], -1).astype(np.float32))
