"""Frames and times equal those of decoding the whole file."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import edgepool
from edgepool.inputs.media import video
from edgepool.inputs.media.video import VideoCutter
from tests.support.media import SIDE, X264, X265, damage, whole_video, wipe, write_video

OPEN_GOP = "bframes=4:open-gop=1"
KINDS = [
    *((X264, "bframes=3", x) for x in ("mp4", "mov", "mkv", "avi", "ts")),
    *((X264, OPEN_GOP, x) for x in ("mp4", "mkv", "avi", "ts")),
    *((X264, x, "mp4") for x in ("bframes=3:interlaced=1", "bframes=0:intra-refresh=1:ref=1")),
    (X264, "bframes=0", "avi"),
    (X264, "bframes=3:keyint=1000:colormatrix=bt709:fullrange=on", "mp4"),
    *((X265, OPEN_GOP, x) for x in ("mp4", "mov", "mkv", "ts")),
    *((X265, x, "mkv") for x in ("bframes=3:temporal-layers=3", "open-gop=0:bframes=3:radl=2")),
    *(("libvpx-vp9", "", x) for x in ("mp4", "webm", "avi")),
    *(("mjpeg", "", x) for x in ("mp4", "mov", "mkv", "avi")),
    ("mpeg4", "2", "avi"),
    ("mpeg2video", "2", "ts"),
    ("libvpx", "", "webm"),
]


@pytest.fixture
def same(identity):
    return identity(SIDE, SIDE, 3, dtype="uint8")


@pytest.fixture
def frames(same):
    def frames(inputs, **options):
        return edgepool.Pipeline(same, backends="reference", **options)(inputs, partial=True)

    return frames


def assert_whole(results, name, taken=slice(None)):
    times, pixels = whole_video(name)
    if str(name).endswith(".avi"):  # It has no times of showing, and FFmpeg's guesses are unsorted.
        times.sort()
    assert results.failures == {}
    assert results["frame"].tolist() == np.arange(len(times))[taken].tolist()
    assert results["time"].tolist() == times[taken].tolist()
    np.testing.assert_array_equal(results["y"], pixels[taken])


@pytest.mark.parametrize(("codec", "params", "suffix"), KINDS)
def test_each_codec_and_container(frames, monkeypatch, codec, params, suffix):
    name = write_video(f"clip.{suffix}", codec, params)
    monkeypatch.setattr(video, "_MOST_FRAMES", 17)
    for every in (1, 3, 23):
        assert_whole(frames(name, every=every), name, slice(None, None, every))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_fps_takes_the_first_frame_of_each_period_at_a_variable_rate(frames, suffix):
    stamps = np.cumsum(np.random.default_rng(0).choice([10, 40, 130, 700], 90))
    name = write_video(f"clip.{suffix}", params="bframes=3", stamps=stamps)
    assert_whole(frames(name), name)
    taken = np.unique((stamps - stamps[0]) // 500, return_index=True)[1]
    assert_whole(frames(name, fps=2), name, taken)


@pytest.mark.parametrize("turn", [(90,), (180,), (-90,), (0, True), (90, True), (-90, False, True)])
def test_frames_are_upright(frames, turn):
    name = write_video("phone.mov", count=30, turn=turn)
    expected = np.rot90(whole_video(name)[1], turn[0] // 90, (1, 2))
    for axis, flips in zip((2, 1), turn[1:], strict=False):
        expected = np.flip(expected, axis) if flips else expected
    np.testing.assert_array_equal(frames(name)["y"], expected)


@pytest.mark.parametrize("codec", [X264, X265])
def test_a_stream_that_was_joined_late_or_restarts_its_clock(frames, codec):
    content = Path(write_video("all.ts", codec, OPEN_GOP)).read_bytes()
    Path("late.ts").write_bytes(content[len(content) // 188 // 6 * 188 :])
    assert_whole(frames("late.ts"), "late.ts")
    content = Path(write_video("all.ts", codec, "open-gop=0")).read_bytes()
    Path("twice.ts").write_bytes(content * 2)
    assert_whole(frames("twice.ts"), "twice.ts")


def test_a_trimmed_clip_hides_what_its_edit_list_does(frames):
    name = write_video("trimmed.mp4", params="bframes=3", stamps=np.arange(-7, 83) * 40)
    assert len(whole_video(name)[0]) == 83
    assert_whole(frames(name, every=2), name, slice(None, None, 2))


def test_only_the_packets_that_are_needed_travel():
    plan = VideoCutter(48, None, 100).plan(write_video("clip.mp4", params="bframes=3"))
    assert [cut.span[:2] for cut in plan] == [(0, 1), (48, 49)]


@pytest.mark.parametrize(
    ("codec", "kept"), [(X264, 0), (X264, 200), (X265, 0), ("mjpeg", 0), ("libvpx-vp9", 0)]
)
def test_a_damaged_stretch_is_one_error_with_its_times(frames, codec, kept):
    name = write_video("clip.mp4", codec, "open-gop=0" * (codec == X265))
    pixels = whole_video(name)[1]
    damage(name, 24 if kept else 25, kept=kept)
    results = frames(name)
    first, last = (16, 31) if codec == "mjpeg" else (24, 47)
    assert results.failures == {
        name: f"The video is damaged between {first / 25:.3f} s and {last / 25:.3f} s. "
        f"Frames {first} to {last} have no results."
    }
    assert results["frame"].tolist() == [*range(first), *range(last + 1, 90)]
    np.testing.assert_array_equal(results["y"], pixels[results["frame"]])


@pytest.mark.parametrize(("codec", "suffix"), [(X264, "ts"), (X264, "mkv"), ("libvpx-vp9", "webm")])
def test_frames_that_the_container_loses_are_one_error(frames, codec, suffix):
    times, pixels = whole_video(name := write_video(f"clip.{suffix}", codec))
    wipe(name, 0.4, 0.03)
    results = frames(name)
    start, end = map(float, re.findall(r"([\d.]+) s", results.failures[name]))
    kept = np.isin(times, results["time"])
    assert 40 < kept.sum() < 90
    assert start - 1e-3 < times[~kept].min() <= times[~kept].max() < end + 1e-3
    np.testing.assert_array_equal(results["y"], pixels[kept])


@pytest.mark.parametrize(("name", "header"), [("short.mp4", 0), ("short.avi", 8)])
def test_a_file_that_is_cut_short_says_where(frames, name, header):
    content = Path(write_video(name, "mjpeg", movflags="faststart")).read_bytes()
    with av.open(name) as file:
        end = list(file.demux())[50].pos - header
    Path(name).write_bytes(content[:end])
    results = frames(name)
    assert results["frame"].tolist() == list(range(50))
    assert results.failures == {name: "The file is damaged or cut short from 1.960 s on."}


@pytest.mark.parametrize("share", [0.5, 0.95])
def test_a_matroska_file_that_is_cut_short_says_so(frames, share):
    content = Path(write_video("clip.mkv")).read_bytes()
    Path("short.mkv").write_bytes(content[: int(len(content) * share)])
    assert "cut short" in frames("short.mkv").failures["short.mkv"]


def test_a_file_never_leads_to_another_and_bad_files_fail_alone(frames):
    Path("in").mkdir()
    write_video("in/good.ts", count=5)
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\ngood.ts\n#EXT-X-ENDLIST\n"
    bad = {"concat.mp4": "ffconcat version 1.0\nfile good.ts\n", "hls.ts": playlist, "none.mov": ""}
    for name, text in bad.items():
        Path("in", name).write_text(text)
    results = frames("in")
    assert (results.ids, list(results.failures)) == (["good.ts"] * 5, list(bad))


def test_videos_among_photos_are_run_or_named(run, same, lines, caplog):
    Path("in").mkdir()
    write_video("in/b.MP4", count=4)
    for name in "ac":
        Image.new("RGB", (9, 9), "red").save(f"in/{name}.png")
    assert run(same, "in", "-o", "photos.jsonl").summary["first_skipped"] == ["in/b.MP4"]
    assert "skipped: 1. Add --every" in caplog.text
    expected = [("a.png", 0, 0), ("b.MP4", 0, 0), ("b.MP4", 2, 0.08), ("c.png", 0, 0)]
    outcome = run(same, "in", "--every", 2, "-o", "both.jsonl")
    assert [(x["id"], x["frame"], x["time"]) for x in lines("both.jsonl")] == expected
    assert "Wrote 4 frames of 3 files" in outcome.message
    Path("list.txt").write_text("in/a.png\nin/b.MP4\n")
    for inputs in (["in/a.png", "in/b.MP4"], ["list.txt"], ["in/*.MP4", "--limit", 9]):
        records = run(same, *inputs, "-o", "x.csv", "--overwrite").summary["records"]
        assert records == (4 if "--limit" in inputs else 5)
    assert run(same, "in/b.MP4", "--limit", 3, "-o", "three.npz").summary["records"] == 3


@pytest.mark.parametrize("count", [30, 130])
def test_an_update_replaces_all_of_a_changed_file_and_keeps_those_gone(run, same, count):
    Path("in").mkdir()
    for name in "abcd":
        write_video(f"in/{name}.mp4")
    command = same, "in", "--update", "-o", "out.npz"
    run(*command)
    before = whole_video("in/a.mp4")[1]
    write_video("in/a.mp4", "mjpeg", count=count)
    os.remove("in/b.mp4")
    Path("in/c.mp4").write_text("It is being copied again.")
    for _ in range(2):
        run(*command, expect=3)
        with np.load("out.npz") as out:
            ids = [name for name in "abcd" for _ in range(count if name == "a" else 90)]
            assert [id[0] for id in out["_ids"]] == ids
            expected = [whole_video("in/a.mp4")[1], before, before, before]
            np.testing.assert_array_equal(out["y"], np.concatenate(expected))


def test_an_update_does_not_read_the_files_that_it_has_seen(run, same, monkeypatch):
    Path("in").mkdir()
    write_video("in/a.mp4")
    run(same, "in", "--update", "-o", "out.npz")
    shutil.copy("in/a.mp4", "in/b.mp4")
    opened, real = [], av.open
    monkeypatch.setattr(av, "open", lambda x, *a, **k: opened.append(x.name) or real(x, *a, **k))
    assert run(same, "in", "--update", "-o", "out.npz").summary["records"] == 180
    assert set(opened) == {"in/b.mp4"}


def test_a_retry_mends_a_damaged_file(run, same, lines):
    damage(write_video("clip.mp4"), 25)
    run(same, "clip.mp4", "-o", "out.npz", expect=3)
    (error,) = lines("out.npz.errors.jsonl")
    assert re.search("0.960 s and 1.880 s", error["error"])
    write_video("clip.mp4", count=40)
    run(same, "clip.mp4", "-o", "out.npz", "--retry-failed")
    with np.load("out.npz") as out:
        np.testing.assert_array_equal(out["y"], whole_video("clip.mp4")[1])


def test_a_client_without_pyav_is_told_what_to_install(same):
    script = "import sys; sys.modules['av'] = None; from edgepool.cli import main; main()"
    command = "run", same, write_video("clip.mp4", count=2), "-o", "out.npz"
    done = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
    assert (done.returncode, "pip install '.[video]'" in done.stderr) == (2, True)


def test_options_that_cannot_hold_are_refused(refusal, same):
    name = write_video("clip.mp4", count=2)
    assert "Give one of them" in refusal(same, name, "--every", 2, "--fps", 1)
    assert "above 0" in refusal(same, name, "--fps", 0)
    assert "--rate does not apply" in refusal(same, name, "--rate", 8000)
