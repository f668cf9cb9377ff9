"""Video and sound: whole commands beside plain loops on one core, and two workers over one.

    python -m benchmarks.media JOB [--rounds N] [--size N] [-- OPTIONS OF edgepool run]

The loops run on ONNX Runtime or LiteRT. `--size` counts frames, or copies of 50 s of sound.
"""

import argparse
import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import av
import numpy as np

from benchmarks import job_inputs
from benchmarks.commands import RUN, keep_to_one_core, race

SIZES = {"video": 400, "every-third": 1200, "workers": 1000, "clips": 20, "recording": 36}
SAME_BOX_PIXELS, CONFIDENT = 2, 0.5
BARE_MP3 = {"write_xing": "0", "id3v2_version": "0"}


def video(original: Path, frames: int, path: Path) -> Path:
    """The original's packets, over and over."""

    def packets() -> Any:
        for turn in itertools.count():
            with av.open(original) as file:
                for packet in filter(lambda x: x.size, file.demux(video=0)):
                    shift = turn * (packet.stream.duration or 0)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    yield packet

    with av.open(original) as file, av.open(path, "w") as out:
        stream = out.add_stream_from_template(file.streams.video[0])
        for packet in itertools.islice(packets(), frames):
            packet.stream = stream
            out.mux(packet)
    return path


def sounds(originals: list[Path], copies: int, folder: Path, joined: bool) -> Path:
    """A folder of the clips, or of one MP3 file that has them all."""
    folder.mkdir()
    if not joined:
        for number, path in enumerate(originals * copies):
            shutil.copy(path, folder / f"{number:04}.ogg")
        return folder
    with av.open(once := folder.with_name("once.mp3"), "w", options=BARE_MP3) as out:
        stream = out.add_stream("libmp3lame", 44100, layout="mono")
        for path in originals:
            resampler = av.AudioResampler("fltp", "mono", 44100)
            with av.open(path) as file:
                for frame in (x for own in file.decode(audio=0) for x in resampler.resample(own)):
                    frame.pts = None
                    out.mux(stream.encode(frame))
        out.mux(stream.encode())
    (folder / "all.mp3").write_bytes(once.read_bytes() * copies)
    return folder


def agreement(ours: Path, theirs: Path) -> str:
    own, other = (
        [json.loads(x) for x in path.read_bytes().splitlines()] for path in (ours, theirs)
    )
    keys = ("id", "start", "end") if "top" in own[0] else ("id", "frame", "time")
    if [[x[key] for key in keys] for x in own] != [[x[key] for key in keys] for x in other]:
        return f"The records DIFFER in their {', '.join(keys)}."
    pairs = list(zip(own, other, strict=True))
    if "top" in own[0]:
        share = np.mean([a["top"][0]["index"] == b["top"][0]["index"] for a, b in pairs])
        return f"The same {len(own):,} windows, and {share:.1%} of top classes."
    found = [
        any(
            x["index"] == box["index"]
            and np.abs(np.subtract(x["box"], box["box"])).max() < SAME_BOX_PIXELS
            for x in a["objects"]
        )
        for a, b in pairs
        for box in b["objects"]
        if box["score"] >= CONFIDENT
    ]
    return f"The same {len(own):,} frames and times, and {np.mean(found):.1%} of confident boxes."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=SIZES)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--size", type=int)
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_intermixed_args()
    name, data = arguments.job, Path(os.environ["EDGEPOOL_TEST_DATA"], "jobs")
    size = arguments.size or SIZES[name]
    if name != "workers":
        keep_to_one_core()
    with tempfile.TemporaryDirectory() as scratch:
        folder, every = Path(scratch), ["--every", "3"] * (name == "every-third")
        if name in ("clips", "recording"):
            clips = sorted((data / "sounds").iterdir())
            inputs = sounds(clips, size, folder / "in", joined=name == "recording")
            job, verb, flags = [data / "models/yamnet.tflite", inputs], "listen", ["--top-k=1"]
        else:
            inputs = video(data / "videos/one-by-one-person-detection.mp4", size, folder / "in.mp4")
            job, verb, flags = (
                [data / "models/yolo11n.onnx", inputs],
                "detect",
                ["--detect", *every],
            )
        outputs = folder / "ours.jsonl", folder / "peer.jsonl"
        run = [*RUN, *job, *flags, *arguments.options]
        ours = [*run, "-o", outputs[0]]
        peer = [sys.executable, job_inputs.tool("plain_jobs.py"), verb, *job, outputs[1], *every]
        if name == "workers":
            ours += ["--workers=2", "--threads=1"]
            peer = [*run, "-o", outputs[1], "--workers=1", "--threads=1"]
        times = race(ours, peer, arguments.rounds)
        print(
            f"{name:12}{times.ours:6.2f} s, {'one worker' if name == 'workers' else 'loop'} "
            f"{times.peer:6.2f} s: {times.ratio:.2f} x. {agreement(*outputs)}"
        )


if __name__ == "__main__":
    main()
