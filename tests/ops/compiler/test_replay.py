"""A replayed plan is the plan that planning would make, and the common layers can be replayed."""

import copy
import functools
import itertools
import warnings

import numpy as np
import pytest
from onnx.backend.test.loader import load_model_tests

from benchmarks.runtimes import onnx_runtime
from edgepool import onnx_backend
from edgepool.ops import layers
from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.narrowing import narrowed
from edgepool.ops.compiler.replay.replayer import Replayer
from edgepool.ops.compiler.replay.structure import are_alike
from edgepool.ops.compiler.replay.tape import Diverged, Tape, opaque
from edgepool.ops.compiler.tensor import Tensor, TensorInfo
from edgepool.ops.errors import Error
from edgepool.ops.graph.passes import optimise
from edgepool.ops.graph.specialise import specialise
from edgepool.ops.runtime import planner
from edgepool.ops.runtime.registry import Backends
from edgepool.scheduler.importers.onnx.model import convert
from tests.support.onnx_text import assert_close, build, floats, ints
from tests.support.random_graphs import SIZES, Bytes, Images, Tokens


def test_arithmetic_is_replayed_while_the_comparisons_hold():
    def function(n):
        return {"sides": (n * 3 // n, -(-n // 4), min(n, 10) % 3)}

    tape = Tape(function, 5, 6)
    assert [tape.replay(n) for n in range(1, 11)] == [function(n) for n in range(1, 11)]
    with pytest.raises(Diverged):
        tape.replay(11)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: len(range(n)),
        lambda n: n / 2,
        lambda n: n * 0.5,
        lambda n: float(np.sqrt(n)),
        lambda n: np.array([n, 2]).tolist(),
        lambda n: int(np.float32(n)),
        lambda n: "abcdefgh"[n],
        lambda n: (0,) * n,
        lambda n: n in {1, 6},
        lambda n: int(opaque(np.arange)(n).sum()),
        lambda n: int(Tensor.of([n, 2]).array.sum()),
    ],
)
def test_any_other_use_of_a_size_pins_it(function):
    tape = Tape(function, 5, 6)
    assert tape.replay(5) == function(5)
    with pytest.raises(Diverged):
        tape.replay(6)


def test_a_wrong_guess_about_an_opaque_result_is_guarded():
    tape = Tape(opaque(lambda n: (min(n, 7), n // 100)), 5, 6)
    assert tape.replay(7) == (7, 0)
    for n in (8, 100):
        with pytest.raises(Diverged):
            tape.replay(n)


@pytest.mark.parametrize("function", [lambda n: isinstance(n, int), lambda n: n.bit_length()])
def test_code_that_tells_a_size_from_an_integer_still_gives_its_own_results(function):
    replayer = Replayer(function)
    assert [replayer(n) for n in (1, 2, 3, 4, 9)] == [function(n) for n in (1, 2, 3, 4, 9)]


def test_a_slice_takes_what_pythons_does():
    x = Tensor.of(np.arange(4))
    for first, last, step in itertools.product(range(-6, 7), range(-6, 7), (-3, -1, 1, 2)):
        bounds = [Tensor.of([n]) for n in (first, last, 0, step)]
        taken = layers.Slice().lower(Lowering(), x, *bounds).array.tolist()
        assert taken == list(range(4)[max(first, -4) : last : step])


TRANSFORMER = """
    shape = Shape(ids)
    length = Gather(shape, one)
    lengths = Unsqueeze(length, zeros)
    places = Range(zero, length, one)
    words = Gather(table, ids)
    learned = Slice(table, zeros, lengths)
    counted = Gather(table, places)
    some = Add(words, learned)
    summed = Add(some, counted)
    x = LayerNormalization(summed, bias, bias)
    heads = Concat<axis = 0>(ones, lengths, head_sides)
    product = MatMul(x, square)
    biased = Add(product, bias)
    split = Reshape(biased, heads)
    q = Transpose<perm = [0, 2, 1, 3]>(split)
    k = Transpose<perm = [0, 2, 3, 1]>(split)
    scores = MatMul(q, k)
    weights = Softmax(scores)
    mixed = MatMul(weights, q)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Reshape(back, flat)
    y = ReduceMean(joined, ones)
"""
PYRAMID = """
    a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, kernel)
    b = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(a)
    c = Concat<axis = 1>(a, b)
    d, e = Split<axis = 1, num_outputs = 2>(c)
    f = Resize(d, , double)
    g = Resize<mode = "linear">(e, , double)
    h = ConvTranspose<strides = [2, 2]>(e, upwards)
    i = Sum(f, g, h)
    y = Pad(i, margins)
"""
DETECTOR = """
    sure = Greater(scores, half)
    places = NonZero(sure)
    tuples = Transpose(places)
    chosen = GatherND(boxes, tuples)
    merits = GatherND(scores, tuples)
    some_boxes = Unsqueeze(chosen, zeros)
    some_merits = Unsqueeze(merits, both)
    kept = NonMaxSuppression(some_boxes, some_merits, many, half)
    column = Gather<axis = 1>(kept, two)
    found = Gather(chosen, column)
    y = Concat<axis = 0>(found, chosen)
"""
CONSTANTS = {
    **{name: np.int64(n) for n, name in enumerate(["zero", "one", "two"])},
    "zeros": ints(0),
    "ones": ints(1),
    "both": ints(0, 1),
    "many": ints(300),
    "table": floats(64, 16),
    "bias": floats(16),
    "square": floats(16, 16) / 4,
    "head_sides": ints(2, 8),
    "flat": ints(1, -1, 16),
    "half": np.float32([0.5]),
    "kernel": floats(8, 5, 3, 3),
    "upwards": floats(8, 8, 2, 2),
    "double": np.float32([1, 1, 2, 2]),
    "margins": ints(0, 0, 1, -1, 0, 0, 2, 0),
}


def boxes(n):
    corners = np.abs(floats(64, 4)).cumsum(1)
    return {"boxes": corners, "scores": np.float32(np.arange(64) < n) - floats(64) ** 2 % 0.4}


@pytest.mark.parametrize(
    ("nodes", "row", "most_plans"),
    [
        (TRANSFORMER, lambda n: {"ids": np.arange(n)[np.newaxis]}, 6),
        (PYRAMID, lambda n: {"x": floats(1, 5, 3 * n, 70 - n)}, 12),
        (DETECTOR, boxes, 24),
    ],
    ids=["transformer", "pyramid", "detector"],
)
def test_most_new_shapes_lower_nothing_and_give_the_right_results(
    nodes, row, most_plans, monkeypatch
):
    """Without replays there would be 30 plans, and 61 for the detector."""
    model = build(nodes, row(20), CONSTANTS)
    for port in model.graph.input:
        port.type.tensor_type.ClearField("shape")
    lowered = []
    monkeypatch.setattr(planner, "specialise", lambda *x: lowered.append(x) or specialise(*x))
    session = onnx_backend.prepare(model, backends="neon", threads=1).session
    oracle = onnx_runtime(model.SerializeToString(), False)
    for n in range(48, 18, -1):
        assert_close(session.run(inputs := row(n))["y"], oracle(inputs)["y"])
    assert 0 < len(lowered) <= most_plans
    for n in (1, 2, 8, 16):
        assert_close(session.run(inputs := row(n))["y"], oracle(inputs)["y"])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", [Images, Tokens])
def test_random_graphs_agree_with_onnx_runtime_on_changing_shapes(kind, seed):
    writer = kind(seed)
    session = onnx_backend.prepare(writer.model, backends="reference").session
    oracle = onnx_runtime(writer.model.SerializeToString(), False)
    for sizes in SIZES:
        actual = session.run(row := writer.row(*sizes))
        for name, expected in oracle(row).items():
            assert_close(actual[name], expected, 2e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [Images, Tokens, Bytes])
@pytest.mark.parametrize("mode", ["float16", "budget"])
def test_plans_in_float16_and_within_a_workers_budget_are_replayed(mode, kind, seed):
    """Unless the budget refuses other layers at the new size, which depends on the CPU."""
    writer, asked = kind(seed), {}
    graph = optimise(convert(writer.model))
    backend = Backends(1, may_grow=lambda *x: asked.setdefault(x, len(x[0][0]) % 2 == 0))["neon"]

    def plan(inputs):
        plain = specialise(graph, inputs).plan
        return backend.fuse(plain) if mode == "budget" else narrowed(plain, backend.takes_float16)

    own, other, new = (
        {name: TensorInfo.of(x) for name, x in writer.row(*sizes).items()}
        for sizes in [(20, 22), (17, 26), (21, 25)]
    )

    def observed(planner, inputs):
        asked.clear()
        planned = planner(inputs)
        return planned, set(asked), {key[0] for (key, _), may in asked.items() if not may}

    *_, refused_before = observed(plan, own)
    tape = Tape(plan, own, other)
    expected, questions, refused = observed(plan, new)
    if refused != refused_before:
        with pytest.raises(Diverged):
            tape.replay(new)
    else:
        replayed, by_replay, _ = observed(tape.replay, new)
        assert are_alike(replayed, expected)
        assert by_replay == questions


def variants(arrays):
    """For each size or small integer in the inputs, the inputs with others in its place."""
    steering = {n for n, x in arrays.items() if x.dtype == np.int64 and x.size <= 8}
    sides = {side for n, x in arrays.items() if n not in steering for side in x.shape}

    def changed(old, new):
        return {
            name: np.where(x == old, new, x)
            if name in steering
            else TensorInfo(x.dtype, tuple(new if side == old else side for side in x.shape))
            for name, x in arrays.items()
        }

    for old in sorted(sides):
        yield [changed(old, new) for new in (old, old + 6, old + 1, 2 * old, old - 1, 2, 1, 0)]


@pytest.mark.slow
def test_no_replay_differs_from_planning_on_onnxs_own_cases():
    replays, backends = 0, Backends(1)
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    for case in cases:
        values = case.data_sets[0][0]
        if len(case.model.graph.node) > 20 or not all(type(x) is np.ndarray for x in values):
            continue
        try:
            graph = optimise(convert(copy.copy(case.model)))  # Other tests get the same cases.
        except Error:
            continue
        plan = functools.partial(planner.planned, graph, backends)
        for given in variants({p.name: x for p, x in zip(graph.inputs, values, strict=False)}):
            own, other, *requests = (
                planner.PlanRequest(inputs, ("neon", "reference"), ()) for inputs in given
            )
            try:
                expected, tape = plan(own), Tape(plan, own, other)
            except Exception:  # The size cannot be open.
                continue
            for request in [other, *requests] if are_alike(tape.replay(own), expected) else ():
                try:
                    replayed = tape.replay(request)
                except (Diverged, Error):
                    continue
                assert are_alike(replayed, plan(request)), (case.name, own, request)
                replays += 1
    assert replays > 3000
