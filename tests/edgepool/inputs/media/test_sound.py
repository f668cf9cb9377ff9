"""Windows equal those of decoding and resampling the whole file."""

import re
import tracemalloc
import wave
from pathlib import Path

import numpy as np
import pytest

import edgepool
from edgepool.inputs.media import sound
from edgepool.ops.rows.windows import SoundWindows
from tests.support.media import damage, whole_sound, wipe, write_sound, write_video

KINDS = [
    ("a.wav", "pcm_s16le", 44100, "stereo"),
    ("a.wav", "pcm_s24le", 96000, "5.1"),
    ("a.wav", "pcm_f32le", 16000, "mono"),
    ("a.wav", "pcm_u8", 11025, "mono"),
    ("a.wav", "pcm_s16le", 22051, "mono"),
    ("a.wav", "adpcm_ima_wav", 8000, "mono"),
    ("a.flac", "flac", 48000, "stereo"),
    ("a.mp3", "libmp3lame", 44100, "stereo"),
    ("a.mp3", "libmp3lame", 8000, "mono"),
    ("a.ogg", "vorbis", 44100, "stereo"),
    ("a.opus", "libopus", 48000, "mono"),
    ("a.m4a", "aac", 44100, "stereo"),
    ("a.m4a", "alac", 44100, "stereo"),
    ("a.mov", "pcm_s16be", 32000, "stereo"),
    ("a.mkv", "vorbis", 44100, "stereo"),
    ("a.webm", "libopus", 48000, "stereo"),
    ("a.avi", "libmp3lame", 44100, "stereo"),
    ("a.ts", "aac", 48000, "stereo"),
    ("a.ts", "ac3", 48000, "5.1"),
]


@pytest.fixture
def windows(identity):
    def windows(inputs, **options):
        hear = edgepool.Pipeline(identity("samples"), backends="reference", rate=16000, **options)
        return hear(inputs, partial=True)

    return windows


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(sound, "_PIECE_SECONDS", 1)


def assert_whole(results, name, length, hop):
    expected, count = whole_sound(name, length, hop)
    starts = np.arange(0, count, hop)
    assert results.failures == {}
    assert results["start"].tolist() == (starts / 16000).tolist()
    assert results["end"].tolist() == (np.minimum(starts + length, count) / 16000).tolist()
    np.testing.assert_allclose(results["y"], expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("name", "codec", "rate", "layout"), KINDS)
def test_each_codec_and_container(windows, monkeypatch, name, codec, rate, layout):
    write_sound(name, codec, rate=rate, layout=layout)
    assert_whole(windows(name, window=0.975), name, 15600, 15600)
    monkeypatch.setattr(sound, "_PIECE_SECONDS", 1)
    for length, hop in (15600, 15600), (20000, 3001), (800, 7000):
        assert_whole(windows(name, window=length / 16000, hop=hop / 16000), name, length, hop)


@pytest.mark.parametrize("seconds", [0.01, 1, 2])
@pytest.mark.parametrize(("name", "codec"), [("a.flac", "flac"), ("a.mp3", "libmp3lame")])
def test_the_end_of_a_recording(windows, short_pieces, name, codec, seconds):
    assert_whole(windows(write_sound(name, codec, seconds), window=1), name, 16000, 16000)


def test_real_recordings(windows, short_pieces, data):
    for path in (data / "jobs" / "sounds").iterdir():
        assert_whole(windows(path, window=0.25), path, 4000, 4000)


def test_packets_travel_where_they_decode_exactly(short_pieces):
    name = write_sound("a.mp3", "libmp3lame")
    cutter = sound.SoundCutter(SoundWindows("x", 16000, (16000,), 16000), 100)
    pieces = list(cutter.parents(name, cutter.plan(name)))
    assert len(pieces) == 6
    assert max(len(x.sound.packets.content) for x in pieces) < Path(name).stat().st_size / 2


@pytest.mark.parametrize(("name", "codec"), [("a.mov", "libmp3lame"), ("a.m4a", "aac")])
def test_damage_fails_one_piece_and_later_times_hold(windows, short_pieces, name, codec):
    write_sound(name, codec)
    count = whole_sound(name, 16000, 16000)[1]
    damage(name, 96, "audio")
    results = windows(name, window=1)
    assert results.failures == {name: "The sound is damaged between 2.000 s and 3.000 s."}
    assert (results["start"].tolist(), results["end"][-1]) == ([0, 1, 3, 4, 5], count / 16000)


@pytest.mark.parametrize(("name", "codec"), [("a.flac", "flac"), ("a.ogg", "vorbis")])
def test_samples_that_the_container_loses_move_no_later_window(windows, monkeypatch, name, codec):
    expected = whole_sound(write_sound(name, codec, 8), 16000, 16000)[0]
    wipe(name, 0.4, 0.03)
    assert "damaged between 0.000 s and 8.0" in windows(name, window=1).failures[name]
    monkeypatch.setattr(sound, "_PIECE_SECONDS", 1)
    results = windows(name, window=1)
    assert {0, 7} <= set(results["start"]) <= set(range(len(expected))) - {3}
    np.testing.assert_allclose(results["y"], expected[results["start"].astype(int)], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *[("a.wav", "pcm_s16le"), ("a.wav", "adpcm_ima_wav"), ("a.aiff", "pcm_s16be")],
        *[("a.flac", "flac"), ("a.mp3", "libmp3lame"), ("a.ogg", "vorbis")],
        *[("a.opus", "libopus"), ("a.mkv", "vorbis"), ("a.avi", "libmp3lame")],
    ],
)
def test_a_recording_that_is_cut_short_says_where(windows, name, codec):
    expected = whole_sound(write_sound(name, codec, rate=48000), 16000, 16000)[0]
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) * 6 // 10 + 1])
    results = windows(name, window=1)
    end = re.fullmatch(r"The file is damaged or cut short from (.*) s on.", results.failures[name])
    assert 2.5 < float(end[1]) == pytest.approx(results["end"][-1], abs=0.1)
    np.testing.assert_allclose(results["y"][:2], expected[:2], atol=1e-6)


@pytest.mark.parametrize("stated", [0x7FFF_F024, 0x8000_0024, 0xFFFF_FFFF])
def test_a_wav_file_from_a_pipe_is_whole(windows, stated):
    """SoX, arecord and FFmpeg state these sizes when they cannot go back to the header."""
    content = Path(write_sound("a.wav", "pcm_s16le", 1)).read_bytes()
    Path("a.wav").write_bytes(content[:4] + stated.to_bytes(4, "little") + content[8:])
    assert_whole(windows("a.wav", window=1), "a.wav", 16000, 16000)


def test_an_ogg_file_whose_last_page_is_not_marked_is_whole(windows):
    """Telegram's voice messages from Android are such, and so is a recorded broadcast."""
    content = Path(write_sound("a.opus", "libopus", rate=48000)).read_bytes()
    Path("a.opus").write_bytes(content[: content.rindex(b"OggS")])
    assert_whole(windows("a.opus", window=1), "a.opus", 16000, 16000)


@pytest.mark.parametrize("seconds", [2.5, 40])
def test_a_flac_file_that_states_too_many_samples_is_whole(windows, seconds):
    """`flac` copies the count from a WAV in a pipe, and `ffmpeg -c copy` from the uncut file."""
    content = bytearray(Path(write_sound("a.flac", "flac", seconds)).read_bytes())
    content[22:26] = (0x7FFF_F000 // 4).to_bytes(4)
    Path("a.flac").write_bytes(content)
    assert_whole(windows("a.flac", window=1), "a.flac", 16000, 16000)


def test_a_folder_gives_its_recordings_and_names_the_rest(run, identity, lines):
    Path("in").mkdir()
    write_sound("in/a.WAV", "pcm_s16le", 1.5)
    write_video("in/silent.mp4", count=2)
    Path("in/notes.txt").write_text("At dawn.")
    command = identity(16000), "in", "--rate", 16000, "--top-k", 1, "-o", "out.csv"
    message = run(*command, expect=3).message
    assert "Wrote 2 windows of 2 files" in message
    assert "not sound: 1. They are 'in/notes.txt'" in message
    rows = [line.split(",")[:3] for line in Path("out.csv").read_text().splitlines()]
    assert rows == [["id", "start", "end"], ["a.WAV", "0.0", "1.0"], ["a.WAV", "1.0", "1.5"]]
    assert "no sound" in lines("out.csv.errors.jsonl")[0]["error"]


def test_what_cannot_be_known_is_asked_for(refusal, identity):
    name, rate = write_sound("a.wav", "pcm_s16le", 0.1), ("--rate", 16000)
    assert "--rate 16000" in refusal(identity(400), name)
    assert "Give --window" in refusal(identity("samples"), name, *rate)
    assert "0.025 s at 16,000 Hz" in refusal(identity(400), name, *rate, "--window", 1)
    assert "in seconds" in refusal(identity(400), name, *rate, "--hop", 16000)
    assert "mono samples" in refusal(identity(5, 6, 7, 8), name, *rate)


def test_a_long_recording_is_never_held_whole(model, run):
    with wave.open("long.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        for _ in range(40):
            file.writeframes(bytes(60 * 32000))
    mean = model({"x": ("float32", ["n", 16000])}, [("ReduceMean", ["x"], "y", {"axes": [1]})])
    tracemalloc.start()
    summary = run(mean, "long.wav", "--rate", 16000, "-o", "out.csv").summary
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summary["records"] == 2400
    assert peak < Path("long.wav").stat().st_size / 2
