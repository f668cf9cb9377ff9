"""Files of unusual kinds give the pixels of the plain ones."""

import io
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from edgepool.ops.errors import RowError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.colours import in_srgb
from edgepool.ops.rows.decode import Decode
from edgepool.ops.rows.framing import Framing
from edgepool.ops.rows.upright import read_upright
from tests.support.photos import scene, srgb_profile, swapped_profile

COLOUR, GREY = np.asarray(scene()), np.asarray(scene().convert("L"))
GREY = np.where(GREY.max() == GREY, 255, GREY).astype(np.uint8)


def saved(pixels, format, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def decoded(content, to_srgb=True):
    step = Decode("x", Framing(64, 96), to_srgb=to_srgb)
    batch = step.apply(Batch(np.array([0]), {"x": [content]}))
    assert not batch.failures
    return batch.columns["x"][0].astype(int)


def assert_shows(content, expected, tolerance=1):
    assert np.abs(decoded(content) - np.atleast_3d(expected)).max() <= tolerance


def test_heic_and_avif_are_turned_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    avif = saved(np.rot90(COLOUR), "AVIF", exif=exif, quality=90, speed=10)
    for content in avif, Path(__file__).with_name("sideways.heic").read_bytes():
        assert read_upright(content).size == (96, 64)
        assert np.abs(decoded(content) - COLOUR).mean() < 6
        with pytest.raises(RowError, match="damaged"):
            read_upright(content[:-300])


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_colour_profiles(format):
    def with_profile(profile):
        return saved(COLOUR, format, icc_profile=profile, lossless=True)

    assert_shows(with_profile(swapped_profile()), COLOUR[..., ::-1])
    assert_shows(with_profile(b"no profile at all"), COLOUR, 0)
    assert read_upright(with_profile(srgb_profile())).profile is None
    assert (decoded(with_profile(swapped_profile()), to_srgb=False) == COLOUR).all()


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}]
)
def test_a_jpeg_may_lack_its_end_and_nothing_more(options):
    whole = saved(COLOUR, "JPEG", **options)
    assert_shows(whole[:-2], decoded(whole), 0)
    video = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(9000)
    assert_shows(whole[:-2] + video, decoded(whole), 0)
    markers = whole.rfind(b"\xff\xd2"), whole.rfind(b"\xff\xc4"), whole.rfind(b"\xff\xda")
    for end in (len(whole) - 20, len(whole) * 2 // 3, *(at for at in markers if at > 0)):
        with pytest.raises(RowError, match="damaged"):
            read_upright(whole[:end])


def test_a_png_with_a_long_history():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 20 * 2**20, zip=True)
    assert_shows(saved(COLOUR, "PNG", pnginfo=text), COLOUR, 0)


@pytest.mark.parametrize("order", "<>")
def test_twelve_packed_bits(order):
    values = np.round(GREY / 255 * 4095).astype(">u2")
    bits = np.unpackbits(values.view(np.uint8).reshape(-1, 2), axis=1)[:, 4:]
    tags = {256: 96, 257: 64, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 64, 279: 96 * 96}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, x, 0) for tag, x in tags.items())
    head = {"<": b"II*\0", ">": b"MM\0*"}[order] + struct.pack(f"{order}I", 8 + 96 * 96)
    directory = struct.pack(f"{order}H", len(tags)) + entries + bytes(4)
    assert_shows(head + np.packbits(bits).tobytes() + directory, GREY)


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
def test_deep_tiffs(pixels):
    unit = pixels / 255
    for dtype in ("f2", "f4", "f8", ">f4"):
        for white in (1, 5, 255, 4095):
            kind = "rgb" if pixels.ndim == 3 else "minisblack"
            assert_shows(tiff((unit * white).astype(dtype), photometric=kind), pixels)
    twelve = np.round(unit * 4095).astype("u2")
    assert_shows(tiff(twelve, extratags=[(281, "H", 1, 4095)]), pixels)


@pytest.mark.parametrize(
    ("gap", "is_tagged"),
    [(np.nan, False), (np.inf, False), (3.4e38, False), (-3.4e38, True), (9999, True)],
)
def test_gaps_in_a_map_darken_nothing(gap, is_tagged):
    values, expected = (GREY / 255).astype(np.float32), GREY.copy()
    values[:20], expected[:20] = gap, 255 * (gap > 0)
    assert_shows(tiff(values, extratags=[(42113, "s", 0, str(gap))] * is_tagged), expected)


def test_a_hot_pixel_darkens_nothing():
    values, expected = (GREY / 255).astype(np.float32), GREY.copy()
    values[3, 3], expected[3, 3] = 900, 255
    assert_shows(tiff(values), expected)


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("layout", [{}, {"compression": "zlib", "predictor": 2, "tile": (32, 32)}])
def test_the_first_three_bands_are_the_colours(planes, layout):
    bands = np.dstack([COLOUR, GREY, GREY])
    for values in bands[..., :3], bands, bands * np.uint16(257):
        stored = np.moveaxis(values, 2, 0) if planes == "separate" else values
        assert_shows(tiff(stored, photometric="minisblack", planarconfig=planes, **layout), COLOUR)


def test_bands_are_turned_and_put_on_white():
    values = np.dstack([COLOUR / 255, np.arange(64 * 96).reshape(64, 96) % 2]).astype("f4")
    options = {"extrasamples": [2], "extratags": [(274, "H", 1, 6)], "photometric": "rgb"}
    assert_shows(tiff(np.rot90(values), **options), np.where(values[..., 3:], COLOUR, 255))


SHORT_OF_MEMORY = """
import resource, sys, psutil
from edgepool.ops.rows.upright import read_upright
content = sys.stdin.buffer.read()
read_upright(content)
room = psutil.Process().memory_info().vms + int(sys.argv[1]) * 2**20
resource.setrlimit(resource.RLIMIT_AS, (room, room))
read_upright(content)
"""


@pytest.mark.parametrize(
    ("format", "options", "megabytes"),
    [("PNG", {}, 20), ("JPEG", {"progressive": True}, 80), ("WEBP", {"method": 0}, 20)],
)
def test_a_lack_of_memory_is_not_damage(format, options, megabytes):
    content = saved(np.zeros((4000, 4000, 3), np.uint8), format, **options)
    command = [sys.executable, "-c", SHORT_OF_MEMORY, str(megabytes)]
    last_line = subprocess.run(command, input=content, capture_output=True).stderr.splitlines()[-1]
    assert b"MemoryError" in last_line


def avif_with_codes(colour, primaries, transfer):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(file, "AVIF", quality=100, subsampling="4:4:4")
    start, box, rest = file.getvalue().partition(b"colrnclx")
    return start + box + bytes([0, primaries, 0, transfer]) + rest[4:]


@pytest.mark.parametrize(
    ("primaries", "stored"), [(1, (200, 100, 50)), (12, (187, 105, 62)), (9, (171, 111, 64))]
)
def test_wide_colour_that_is_named_by_codes_becomes_srgb(primaries, stored):
    photo = read_upright(avif_with_codes(stored, primaries, 13))
    shown = in_srgb(photo.image, photo.profile).getpixel((4, 4))
    np.testing.assert_allclose(shown, (200, 100, 50), atol=3)


def test_hdr_with_the_pq_curve_is_an_error_row():
    with pytest.raises(RowError, match="PQ"):
        read_upright(avif_with_codes((9, 9, 9), 9, 16))


@pytest.mark.parametrize(
    ("values", "dtype"), [([0, 2**31, 2**32 - 1], "uint32"), ([-(2**30), 0, 2**30], "int32")]
)
def test_integers_of_32_bits_keep_their_sign(values, dtype):
    tifffile.imwrite(file := io.BytesIO(), np.array([values * 4], dtype), photometric="minisblack")
    assert np.asarray(read_upright(file.getvalue()).image)[0, :3].tolist() == [0, 128, 255]
