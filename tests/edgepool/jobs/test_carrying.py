"""A model's state goes through each recording, and media jobs run on a pool as they do here."""

from pathlib import Path

import numpy as np
import pytest

import edgepool
from edgepool.inputs.media import sound
from edgepool.ops import wire
from edgepool.ops.errors import RowError
from edgepool.ops.rows.windows import SoundWindows
from edgepool.outputs.sink import FileSink
from tests.support.media import SIDE, whole_sound, whole_video, write_sound, write_video

NAMES = "a.flac", "b.m4a", "c.wav"


@pytest.fixture(scope="module")
def pool():
    with edgepool.Pool.local(2, backends=["reference"]) as pool:
        yield pool


@pytest.fixture
def recordings(monkeypatch):
    monkeypatch.setattr(sound, "_PIECE_SECONDS", 1)
    Path("in").mkdir()
    for name, codec, seconds in zip(
        NAMES, ("flac", "aac", "pcm_s16le"), (4.2, 3, 0.6), strict=True
    ):
        write_sound(f"in/{name}", codec, seconds)
    return "in"


@pytest.fixture
def loudness(model):
    """Gives the energy of the recording so far."""
    nodes = [
        ("ReduceSumSquare", ["x"], "own", {"axes": [1]}),
        ("Add", ["own", "sum"], "next"),
        ("ReduceMean", ["next"], "y", {"axes": [0], "keepdims": 0}),
    ]
    inputs = {"sum": ("float32", [2, "n", 1]), "x": ("float32", ["n", 4000])}
    return model(inputs, nodes, ("y", "next"))


def assert_carried(values):
    sums = [(whole_sound(f"in/{x}", 4000, 4000)[0] ** 2).sum(1).cumsum() for x in NAMES]
    np.testing.assert_allclose(np.ravel(values), np.concatenate(sums), rtol=1e-5)


def test_state_is_carried_here_on_a_pool_and_when_submitted(loudness, recordings, pool):
    here = edgepool.Pipeline(loudness, rate=16000, backends="reference", split="workload")
    results = here(recordings)
    assert list(results) == ["start", "end", "y"]
    assert_carried(results["y"])
    assert_carried([record["outputs"]["y"] for record in here.stream(recordings)])
    assert_carried(pool.run(loudness, recordings, rate=16000, outputs="y")["y"])
    assert_carried(pool.submit(loudness, recordings, rate=16000).result()["y"])
    with edgepool.Pipeline(loudness, pool, rate=16000) as warm:
        assert_carried(warm(recordings)["y"])


def test_state_is_carried_across_a_resume(run, loudness, recordings, monkeypatch):
    keep, command = FileSink.keep, (loudness, recordings, "--rate", 16000, "-o", "out.npz")

    def interrupted(sink, batch):
        if np.count_nonzero(sink.journal.state) >= 5:
            raise KeyboardInterrupt
        return keep(sink, batch)

    monkeypatch.setattr(FileSink, "keep", interrupted)
    run(*command, "--batch-size", 1, expect=130)
    monkeypatch.setattr(FileSink, "keep", keep)
    assert run(*command).summary["resumed"] == 5
    with np.load("out.npz") as out:
        assert sorted(out) == ["_ids", "end", "start", "y"]
        assert_carried(out["y"])


def test_a_retry_carries_state_into_the_pieces_after_a_failure(
    run, loudness, recordings, monkeypatch
):
    children, command = (
        SoundWindows.children,
        (loudness, recordings, "--rate", 16000, "-o", "o.npz"),
    )

    def failing(splitter, parent):
        if wire.unpack(parent["_media"]).first == 12:
            raise RowError("Not now.")
        return children(splitter, parent)

    monkeypatch.setattr(SoundWindows, "children", failing)
    run(*command, expect=3)
    monkeypatch.setattr(SoundWindows, "children", children)
    assert run(*command, "--retry-failed").summary["resumed"] == 7
    with np.load("o.npz") as out:
        assert_carried(out["y"])


def test_silero_equals_a_loop_that_carries_its_state(data, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr(sound, "_PIECE_SECONDS", 1)
    path, name = data / "corpus/models/silero_vad.onnx", data / "jobs/sounds/baby_cry.ogg"
    session, state = onnxruntime.InferenceSession(path), np.zeros((2, 1, 128), np.float32)
    expected = []
    for window in whole_sound(name, 576, 512)[0]:
        given = {"input": window[None], "state": state, "sr": np.array(16000)}
        output, state = session.run(None, given)
        expected.append(output[0])
    results = edgepool.Pipeline(path, rate=16000, window=0.036, hop=0.032)(name)
    np.testing.assert_allclose(results["output"], expected, atol=1e-4)


def test_a_video_runs_on_a_pool_in_stages(model, pool):
    nodes = [("Neg", ["x"], "minus"), ("Abs", ["minus"], "y")]
    path, name = model({"x": ("float32", [1, SIDE, SIDE, 3])}, nodes), write_video("clip.mp4")
    times, pixels = whole_video(name)
    options = {"preprocess": "raw", "every": 3, "split": "workload"}
    for results in pool.run(path, name, **options), pool.submit(path, name, **options).result():
        assert (results.ids, results["time"].tolist()) == ([name] * 30, times[::3].tolist())
        np.testing.assert_array_equal(results["y"], pixels[::3])
