"""Small videos and recordings, and what decoding the whole of each gives."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

SIDE = 64
X264, X265 = "libx264", "libx265"


def write_video(name, codec=X264, params="", count=90, stamps=None, turn=None, **options):
    """A texture that slides, at 25 frames a second or at the `stamps` in milliseconds."""
    texture = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    texture = texture.repeat(8, 0).repeat(8, 1)
    common = "keyint=24:min-keyint=24:scenecut=0:b-adapt=0:"
    own = {
        # Its AVX-512 code would give other bytes for the same frames in each run.
        X264: {"x264-params": f"cpu-independent=1:{common}{params}"},
        X265: {"x265-params": f"log-level=none:pools=none:{common}{params}"},
    }.get(codec, {"g": "24", **({"bf": params} if params else {})})
    with av.open(name, "w", options=options) as file:
        stream = file.add_stream(codec, 25, own, width=SIDE, height=SIDE)
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if stamps is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(*turn)
        for number in range(count):
            pixels = np.roll(texture, (number, 2 * number), (0, 1))[:SIDE, :SIDE]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts = number if stamps is None else int(stamps[number])
            frame.time_base = Fraction(1, 25 if stamps is None else 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return name


def whole_video(name):
    """The time and the pixels of every frame."""
    with av.open(name) as file:
        frames = list(file.decode(video=0))
    return np.array([x.time for x in frames]), np.stack([np.asarray(x.to_image()) for x in frames])


def write_sound(name, codec, seconds=5.3, rate=44100, layout="stereo"):
    """A sweep in noise."""
    time = np.arange(int(seconds * rate)) / rate
    channels = av.AudioLayout(layout).nb_channels
    noise = np.random.default_rng(0).normal(0, 0.05, (channels, len(time)))
    samples = (noise + 0.4 * np.sin(900 * time * (1 + time))).astype(np.float32)
    with av.open(name, "w") as file:
        stream = file.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        for start in range(0, len(time), 4096):
            part = np.ascontiguousarray(samples[:, start : start + 4096])
            frame = av.AudioFrame.from_ndarray(part, "fltp", layout)
            frame.sample_rate, frame.pts = rate, start
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return name


def whole_sound(name, length, hop, rate=16000):
    """The padded windows of a recording, and its number of samples."""
    resampler = av.AudioResampler("flt", "mono", rate)
    with av.open(name) as file:
        frames = [x for frame in (*file.decode(audio=0), None) for x in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    padded = np.pad(samples, (0, length))
    return np.stack([padded[at : at + length] for at in range(0, len(samples), hop)]), len(samples)


def wipe(name, start, length):
    """Zeroes a share of a file, as a failing card does."""
    content = bytearray(Path(name).read_bytes())
    at, size = int(len(content) * start), int(len(content) * length)
    content[at : at + size] = bytes(size)
    Path(name).write_bytes(content)


def damage(name, number, kind="video", kept=0):
    """Overwrites one packet, but for its first bytes."""
    with av.open(name) as file:
        packet = bytes(list(file.demux(**{kind: 0}))[number])
    content, noise = Path(name).read_bytes(), b"\x55" * (len(packet) - kept)
    assert content.count(packet) == 1
    Path(name).write_bytes(content.replace(packet, packet[:kept] + noise))
