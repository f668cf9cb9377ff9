"""The reference backend runs the same rewritten plans, so these are held against NumPy."""

import numpy as np
import pytest

from edgepool.ops import layers
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import Port
from edgepool.ops.runtime.executor import Executor
from tests.ops.kernels.harness import assert_close, normal, opened
from tests.support.onnx_text import check, floats


class Network:
    def __init__(self, **inputs):
        self.builder, self.inputs = GraphBuilder(), inputs
        for name in inputs:
            self.builder.input(Port(name))

    def add(self, layer, *sources):
        names = [
            x if x is None or isinstance(x, str) else self.builder.constant(np.asarray(x))
            for x in sources
        ]
        return self.builder.add(layer, names, "layer")[0]

    def sliced(self, x, axis, start, stop):
        return self.add(layers.Slice(), x, [start], [stop], [axis])

    def check(self, backend, result, expected):
        """Runs it once, and on three rows. Gives the events of the single run."""
        executor = Executor(self.builder.graph([Port(result)]), [backend], opened(2))
        events = []
        assert_close(executor.run(self.inputs, events.append)[result], expected.astype("f4"))
        rows = {name: np.stack([x * 2, -x, x]) for name, x in self.inputs.items()}
        assert_close(executor.map(rows, 3)[result][2], expected.astype("f4"))
        return events


def mixed(x, weights, bias):
    return np.einsum("nchw,oc->nohw", x, weights[:, :, 0, 0]) + bias[:, None, None]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
@pytest.mark.parametrize("axes", [(0, 0), (0, 2), (2, 1)])
def test_joined_pieces_go_straight_to_their_last_place(backend, order, axes):
    rng = np.random.default_rng(0)
    a, b = normal(rng, 9, 10, 11), normal(rng, 9, 10, 11)
    c = normal(rng, *np.concatenate([a, b], axes[0]).shape)
    net = Network(a=a, b=b, c=c)
    y = net.add(layers.Concat(axes[1]), "c", net.add(layers.Concat(axes[0]), "a", "b"))
    expected = np.concatenate([c, np.concatenate([a, b], axes[0])], axes[1]).transpose(order)
    assert len(net.check(backend, net.add(layers.Transpose(order), y), expected)) == 1


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("scales", [(2, 2), (3, 2)])
def test_a_coarse_map_is_mixed_before_it_is_upsampled(backend, place, scales):
    """Unless it is joined between other maps."""
    rng, sides = np.random.default_rng(1), (5 * scales[0], 7 * scales[1])
    images = normal(rng, 2, 5, 7, 48), normal(rng, 2, *sides, 16), normal(rng, 2, *sides, 5)
    net = Network(coarse=images[0], fine=images[1], other=images[2])
    coarse, *maps = (net.add(layers.Transpose((0, 3, 1, 2)), name) for name in net.inputs)
    maps.insert(place, net.add(layers.Resize(), coarse, None, np.float32([1, 1, *scales])))
    small, *values = (x.transpose(0, 3, 1, 2) for x in images)
    values.insert(place, small.repeat(scales[0], 2).repeat(scales[1], 3))
    weights, bias = normal(rng, 20, 69, 1, 1), normal(rng, 20)
    layer = layers.Convolution(activation=layers.Activation("ReLu"))
    y = net.add(layer, net.add(layers.Concat(1), *maps), weights, bias)
    events = net.check(backend, y, mixed(np.concatenate(values, 1), weights, bias).clip(0))
    done = sum(event.multiplications for event in events if event.kind != "Copy")
    coarse_pixels = 2 * 5 * 7 * (np.prod(scales) if place == 1 else 1)
    assert done == 20 * (48 * coarse_pixels + 21 * 2 * np.prod(sides))


@pytest.mark.parametrize(
    ("pieces", "copies"),
    [
        ([(16, 48)], 0),
        ([(32, 64), (0, 16), (0, 64)], 0),
        ([(3, 35), (0, 64)], 0),
        ([(0, 5), (9, 20)], 1),
    ],
)
def test_a_pointwise_convolution_reads_pieces_where_they_lie(backend, pieces, copies):
    rng = np.random.default_rng(2)
    x = normal(rng, 2, 9, 13, 64)
    net = Network(x=x)
    image = net.add(layers.Transpose((0, 3, 1, 2)), "x")
    joined = net.add(layers.Concat(1), *[net.sliced(image, 1, *piece) for piece in pieces])
    values = np.concatenate([x[..., slice(*piece)] for piece in pieces], 3).transpose(0, 3, 1, 2)
    weights, bias = normal(rng, 21, values.shape[1], 1, 1), normal(rng, 21)
    y = net.add(
        layers.Transpose((0, 2, 3, 1)), net.add(layers.Convolution(), joined, weights, bias)
    )
    events = net.check(backend, y, mixed(values, weights, bias).transpose(0, 2, 3, 1))
    assert len(events) == 1 + (copies if backend == "neon" else 1)


@pytest.mark.parametrize(
    ("start", "stop", "computed"), [(0, 1, 1), (19, 20, 1), (4, 9, 5), (2, 19, 20)]
)
def test_only_the_tokens_that_are_read_are_computed(backend, start, stop, computed):
    rng = np.random.default_rng(3)
    x, weights = normal(rng, 1, 20, 24), normal(rng, 24, 24)
    net = Network(x=x)
    product = net.add(layers.MatMul(), net.add(layers.ElementwiseUnary("Exp"), "x"), weights)
    y = net.add(layers.Softmax(-1), net.add(layers.ElementwiseBinary("Add"), product, "x"))
    powers = np.exp(np.exp(x.astype(float)) @ weights + x)
    expected = (powers / powers.sum(-1, keepdims=True))[:, start:stop]
    events = net.check(backend, net.sliced(y, 1, start, stop), expected)
    assert [e.multiplications for e in events if e.kind == "MatMul"] == [computed * 24 * 24]


@pytest.mark.parametrize(
    ("start", "stop", "computed"), [(0, 1, 1), (19, 20, 1), (4, 9, 5), (2, 19, 20)]
)
def test_attention_has_queries_only_for_the_tokens_that_are_read(start, stop, computed):
    rng = np.random.default_rng(5)
    x, mask, weights = normal(rng, 1, 20, 24), normal(rng, 20, 20), normal(rng, 4, 24, 24) / 4
    net = Network(x=x, mask=mask)
    split = (net.add(layers.MatMul(), "x", w) for w in weights[:3])
    split = (net.add(layers.Reshape(), y, [1, 20, 3, 8]) for y in split)
    q, k, v = (net.add(layers.Transpose((0, 2, 1, 3)), y) for y in split)
    scores = net.add(layers.MatMul(transpose_b=True), q, k)
    scores = net.add(layers.ElementwiseBinary("Add"), scores, "mask")
    y = net.add(layers.MatMul(), net.add(layers.Softmax(), scores), v)
    y = net.add(layers.Reshape(), net.add(layers.Transpose((0, 2, 1, 3)), y), [1, 20, 24])
    y = net.sliced(net.add(layers.MatMul(), y, weights[3]), 1, start, stop)
    q, k, v = (x.astype(float) @ weights[:3]).reshape(3, 20, 3, 8).swapaxes(1, 2)
    powers = np.exp(q @ k.swapaxes(1, 2) + mask)
    mixed = (powers / powers.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(1, 20, 24)
    events = net.check("neon", y, (mixed @ weights[3])[:, start:stop])
    work = [e.multiplications for e in events if e.kind in ("MatMul", "Attention")]
    assert sum(work) == 2 * (20 + computed) * 24 * 24 + computed * 20 * 2 * 24


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(
    ("length", "one_sided"), [(400, True), (512, True), (258, False), (1, False)]
)
def test_a_factored_fourier_transform(backend, parts, length, one_sided):
    x = normal(np.random.default_rng(4), 3, 400, parts)
    net = Network(x=x)
    y = net.add(layers.Fourier(one_sided=one_sided), "x", 1, length)
    spectrum = np.fft.fft(x @ [1, 1j][:parts], length)[:, : length // 2 + 1 if one_sided else None]
    net.check(backend, y, np.stack([spectrum.real, spectrum.imag], -1))


def test_attention_takes_a_bias_and_then_a_mask():
    rng = np.random.default_rng(0)
    x, bias = normal(rng, 2, 5, 8), normal(rng, 2, 5, 5)
    mask = np.float32([0, 0, -1e30, 0.5, -1e30])
    net, result, expected = Network(x=x, mask=mask), "x", x
    for _ in range(2):
        scores = net.add(layers.MatMul(transpose_b=True), result, result)
        for operation, term in (("Div", np.float32(8)), ("Add", bias), ("Add", "mask")):
            scores = net.add(layers.ElementwiseBinary(operation), scores, term)
        result = net.add(layers.MatMul(), net.add(layers.Softmax(), scores), result)
        weights = np.exp(expected @ expected.swapaxes(1, 2) / 8 + bias + mask)
        expected = weights / weights.sum(-1, keepdims=True) @ expected
    kinds = [event.kind for event in net.check("neon", result, expected)]
    assert kinds.count("Attention") == 2
    assert "Softmax" not in kinds


@pytest.mark.parametrize(
    "scores",
    [
        "a = Add(i, i) b = Cast<to = 1>(a) scores = Add(b, m)",
        "a = Add(i, j) b = Cast<to = 1>(a) scores = Add(b, m)",
        "s = MatMul(m, m) a = Div(s, c) b = Cast<to = 6>(a) d = Add(b, i) scores = Cast<to = 1>(d)",
    ],
)
def test_attention_does_not_overlook_a_cast(scores):
    whole = np.arange(36, dtype=np.int32).reshape(6, 6) % 3
    inputs = {"i": whole, "j": whole.T.copy(), "m": floats(6, 6)}
    check(f"{scores} p = Softmax(scores) y = MatMul(p, m)", inputs, {"c": np.float32(1.5)})


def test_an_infinite_scale_is_not_folded_into_a_normalisation():
    constants = {"w": floats(8), "z": np.float32([np.inf, 2] * 4)}
    check("n = LayerNormalization(x, w, w) y = Mul(n, z)", {"x": floats(6, 8)}, constants)
