"""The pass keeps a graph's meaning, whatever its shape and whichever products are chosen."""

import itertools

import numpy as np
import pytest

from edgepool import Session
from edgepool.ops.graph.passes import optimise
from edgepool.ops.quantiser.applying import narrowed_graph
from edgepool.ops.quantiser.fitting import Calibration
from edgepool.ops.quantiser.rounding import rounded
from edgepool.ops.quantiser.scheme import Scheme
from edgepool.ops.quantiser.statistics import gathered, observing
from edgepool.ops.quantiser.structure import structure
from edgepool.ops.runtime.survey import survey_assuming
from edgepool.scheduler.importers.onnx.model import convert
from tests.support.draws import RANDOM
from tests.support.onnx_text import build, ints

ROWS = RANDOM.standard_normal((24, 8, 12, 12), np.float32)
SAME = "<pads = [1, 1, 1, 1]>"
UNEVEN = np.geomspace(0.02, 1, 8, dtype=np.float32)


def weights(*shape):
    return (RANDOM.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


CONSTANTS = {
    "w": weights(8, 8, 3, 3),
    "v": weights(8, 8, 1, 1),
    "wide": weights(8, 16, 1, 1),
    "narrow": weights(8, 4, 1, 1),
    "each": weights(8, 1, 3, 3),
    "loud": weights(8, 8, 1, 1) * UNEVEN[:, None, None, None] * 8,
    "quiet": weights(8, 1, 3, 3) / UNEVEN[:, None, None, None],
    "dead": weights(8, 8, 1, 1) * (np.arange(8) > 1)[:, None, None, None],
    "b": weights(8, 1)[:, 0],
    "low": np.float32(0),
    "high": np.float32(1.5),
    "halves": ints(4, 4),
    "sides": ints(0, 0, 1, 0, 0, 0, 0, 1),
    "channels": ints(0, 0, 0, 0, 0, 8, 0, 0),
    "twice": np.float32([1, 1, 2, 2]),
}
GRAPHS = {
    "residual": f"a = Conv{SAME}(x, w, b) r = Relu(a) c = Conv(r, v) s = Add(c, r) t = Relu(s)"
    " y = Conv(t, v)",
    "uneven channels": "a = Conv(x, loud) r = Relu(a) c = Conv<group = 8>(r, quiet) y = Conv(c, v)",
    "clamped": "a = Conv(x, loud) r = Clip(a, low, high) y = Conv<group = 8>(r, quiet)",
    "clamped sum": "a = Conv(x, loud) r = Clip(a, low, high) c = Conv(r, v) s = Add(c, r)"
    " t = Clip(s, low, high) y = Conv(t, v)",
    "swish": "a = Conv(x, v, b) g = Sigmoid(a) r = Mul(a, g) y = Conv(r, w)",
    "joined": "a = Conv(x, loud) r = Relu(a) c = Conv(x, v) j = Concat<axis = 1>(r, c)"
    " p = MaxPool<kernel_shape = [2, 2]>(j) y = Conv(p, wide)",
    "joined and cut": "a = Conv(x, loud) c = Conv(x, v) j = Concat<axis = 1>(a, c)"
    " k, l = Split<axis = 1, num_outputs = 2>(j) m = Conv(k, v) n = Conv(l, v) y = Add(m, n)",
    "cut": "a = Conv(x, v) k, l = Split<axis = 1>(a, halves) m = Conv(k, narrow) s = Add(k, l)"
    " n = Conv(s, narrow) y = Add(m, n)",
    "padded": "a = Conv(x, loud, b) p = Pad(a, sides) c = Conv(p, w) q = Pad(c, channels)"
    " y = Conv(q, wide)",
    "enlarged": 'a = Conv(x, loud) e = Resize<mode = "nearest">(a, "", twice) y = Conv(e, w)',
    "gated": "a = Conv(x, v) m = GlobalAveragePool(a) g = Sigmoid(m) r = Mul(a, g) c = Conv(a, v)"
    " s = Add(r, c) y = Conv(s, v)",
    "dead channels": "a = Conv(x, dead, b) r = Relu(a) y = Conv(r, v)",
    "grouped": "a = Conv(x, loud) c = Conv<group = 2>(a, narrow) y = Conv(c, v)",
}


def calibrated(nodes):
    graph = optimise(convert(build(nodes, {"x": ROWS}, CONSTANTS)))
    found = structure(graph, survey_assuming(graph, {}))
    seen = Session(observing(graph, found), "reference").map({"x": ROWS[:20]})
    return Calibration(graph, found, gathered(seen))


def error(graph, scheme, backend="reference"):
    exact, narrow = (
        Session(own, backend).map({"x": ROWS[20:]})["y"]
        for own in (graph, narrowed_graph(graph, scheme))
    )
    return np.linalg.norm(narrow - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("name", GRAPHS)
def test_every_mix_of_products_is_close_to_float32(name):
    calibration = calibrated(GRAPHS[name])
    ids = list(calibration.structure.work)
    assert len(ids) == GRAPHS[name].count("Conv")
    for count in range(1, len(ids) + 1):
        for products in itertools.combinations(ids, count):
            assert 0 < error(calibration.graph, calibration.scheme(products)) < 0.04, products


@pytest.mark.parametrize("name", ["residual", "swish", "joined", "padded"])
def test_tensors_stay_in_8_bits_between_convolutions(name, fast_backend):
    calibration = calibrated(GRAPHS[name])
    scheme = Scheme.from_bytes(calibration.scheme(calibration.structure.work).to_bytes())
    kinds = [node.kind for node in narrowed_graph(calibration.graph, scheme).nodes]
    assert (kinds.count("Quantize"), kinds.count("Dequantize")) == (1, 0)
    assert error(calibration.graph, scheme, fast_backend) < 0.04


def test_a_spectrogram_stays_in_float():
    nodes = "a = Conv(x, v) p = Mul(a, a) l = Log(p) y = Conv(l, w)"
    assert [node.inputs[0] for node in calibrated(nodes).structure.convolutions] == ["l"]


def test_rounding_errors_cancel_within_each_window():
    real = weights(16, 9, 32)
    whole, scale = rounded(real, 7)
    errors = real / scale[:, None, None] - whole
    assert np.abs(whole).max() == 63
    assert np.abs(errors).max() < 1
    assert np.quantile(np.abs(errors.sum(axis=1)), 0.98) <= 0.501
