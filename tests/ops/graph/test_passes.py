"""Each rewrite happens where it should, changes no result, and leaves near misses alone."""

import numpy as np
import pytest

from tests.support.onnx_text import agree, build, floats, ints, kinds

INPUTS = {"x": floats(2, 4, 5, 6), "z": floats(2, 4, 5, 6)}
NUMBERS = {
    "half": 0.5,
    "zero": 0,
    "one": 1,
    "two": 2,
    "three": 3,
    "six": 6,
    "root": 2**0.5,
    "eps": 1e-5,
}
CONSTANTS = {
    **{name: np.float32(value) for name, value in NUMBERS.items()},
    "first": ints(1),
    "last": ints(-1),
    "w": floats(4, 4, 3, 3),
    "c": np.abs(floats(4)) + 0.1,
    "by_channel": floats(4, 1, 1),
    "by_column": floats(6),
}
CONVOLVED = "v = Conv<pads=[1,1,1,1]>(x, w, c)"
POWERS = "m = ReduceMax(x, last) s = Sub(x, m) e = Exp(s)"
CENTRED = "m = ReduceMean(x, last) d = Sub(x, m) p = Pow(d, two) v = ReduceMean(p, last)"


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("d = Sub(x, z) y = Mul(d, d)", "ElementwiseBinary"),
        ("d = Sub(x, z) y = Pow(d, two)", "ElementwiseBinary"),
        ("d = Add(x, z) y = Clip(d, zero, six)", "ElementwiseBinary"),
        ("s = Sigmoid(x) y = Mul(s, x)", "Activation"),
        ("s = Sigmoid(x) y = Mul(s, z)", "Activation ElementwiseBinary"),
        ("a = Add(x, three) k = Clip(a, zero, six) m = Mul(x, k) y = Div(m, six)", "Activation"),
        (
            "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
            "Activation",
        ),
        (
            "n = ReduceL2(x, first) k = Clip(n, eps) s = Shape(x) e = Expand(k, s) y = Div(x, e)",
            "L2Normalization",
        ),
        (
            f"{CENTRED} a = Add(v, eps) r = Sqrt(a) n = Div(d, r) "
            "s = Mul(n, by_column) y = Add(s, by_column)",
            "LayerNormalization",
        ),
        (f"{POWERS} t = ReduceSum(e, last) y = Div(e, t)", "Softmax"),
        (f"{POWERS} t = ReduceSum(e, last) l = Log(t) y = Sub(s, l)", "Softmax"),
        (
            f"{POWERS} t = ReduceSum(e, first) y = Div(e, t)",
            "Reduce ElementwiseBinary ElementwiseUnary Reduce ElementwiseBinary",
        ),
        (f"{CONVOLVED} n = BatchNormalization(v, c, c, c, c) y = Relu(n)", "Convolution"),
        (f"{CONVOLVED} m = Mul(v, by_channel) y = Add(by_channel, m)", "Convolution"),
        (f"{CONVOLVED} y = Mul(v, by_column)", "Convolution ElementwiseBinary"),
        (f"{CONVOLVED} r = Relu(v) y = Mul(r, by_channel)", "Convolution ElementwiseBinary"),
        (f"{CONVOLVED} r = Relu(v) y = Add(r, v)", "Convolution Activation ElementwiseBinary"),
        ("t = ConvTranspose(x, w) y = BatchNormalization(t, c, c, c, c)", "TransposeConvolution"),
        ("i = Identity(x) r = Relu(i) j = Identity(r) y = Dropout(j)", "Activation"),
    ],
)
def test_rewrite(nodes, expected):
    model = build(nodes, INPUTS, CONSTANTS)
    assert kinds(model) == expected.split()
    agree(model, INPUTS)


def test_an_output_that_a_rewrite_could_swallow_is_kept():
    model = build(
        f"{CONVOLVED} y = Relu(v) u = Identity(v) t = Identity(v)",
        INPUTS,
        CONSTANTS,
        outputs="y, u, t",
    )
    agree(model, INPUTS)
