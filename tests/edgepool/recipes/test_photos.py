"""Photos as cameras, editors and archivers save them."""

import json
import os
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.photos import scene

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def small(photo, size=(32, 32)):
    return np.asarray(photo.convert("RGB").resize(size, Image.Resampling.BILINEAR), np.float32)


def test_the_reported_cases(run, cases, lines, backend):
    arguments = cases / "identity_32.onnx", cases / "photos", "--preprocess", "raw"
    run(*arguments, "-o", "out.npz", expect=3, backends=backend)
    out, expected = np.load("out.npz"), np.load(cases / "photos_expected.npz")
    assert out["_ids"].tolist() == sorted(expected)
    for id, pixels in zip(out["_ids"], out["y"], strict=True):
        assert np.abs(pixels - expected[id]).mean() <= 3, id
    assert [error["id"] for error in lines("out.npz.errors.jsonl")] == ["cut_short.jpg"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_every_orientation(seen, suffix):
    upright = np.asarray(scene())
    mirrored = upright[:, ::-1]
    stored = [upright, mirrored, upright[::-1, ::-1], upright[::-1], np.rot90(mirrored)]
    stored += [np.rot90(upright), np.rot90(mirrored, -1), np.rot90(upright, -1)]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        quality = {} if suffix == "tiff" else {"quality": 98}
        Image.fromarray(pixels).save(f"{orientation}.{suffix}", exif=exif, **quality)
    photos = seen(f"*.{suffix}", "--geometry")
    assert len(photos) == 8
    assert np.load("seen.npz")["_geometry"][:, :2].tolist() == [[96, 64]] * 8
    for id, pixels in photos.items():
        assert np.abs(pixels - small(scene())).mean() < 3, id


def test_every_kind_of_pixel(seen):
    colour, grey = scene(), scene().convert("L")
    levels = np.asarray(grey)
    half_clear = colour.copy()
    half_clear.putalpha(128)
    keyed = Image.new("P", (8, 8))
    keyed.info["transparency"] = 0
    photos = {
        "cmyk.tif": (colour.convert("CMYK"), small(colour)),
        "grey.bmp": (grey, small(grey)),
        "palette.png": (colour.quantize(), small(colour.quantize())),
        "deep.tif": (Image.fromarray(levels.astype(np.uint16) * 257), small(grey)),
        "deep_big_endian.tif": (
            Image.fromarray((levels * np.uint16(256)).astype(">u2")),
            small(grey),
        ),
        "dark_deep.png": (Image.fromarray(np.full((8, 8), 200, np.uint16)), 1),
        "real.tif": (Image.fromarray(levels / np.float32(255)), small(grey)),
        "half_clear.png": (half_clear, small(colour) / 2 + 127),
        "clear_grey.png": (Image.new("LA", (8, 8)), 255),
        "clear.webp": (Image.new("RGBA", (8, 8)), 255),
        "clear_palette.png": (keyed, 255),
        "one_pixel.png": (Image.new("RGB", (1, 1), (9, 9, 9)), 9),
    }
    for name, (photo, _) in photos.items():
        photo.save(name)
    colour.save("really_png.jpg", "PNG")
    colour.save("bad_exif.jpg", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff", quality=98)
    got = seen(".")
    for name, (_, expected) in photos.items():
        assert np.abs(got[name] - expected).mean() < 1.5, name
    for name in ("really_png.jpg", "bad_exif.jpg"):
        assert np.abs(got[name] - small(colour)).mean() < 3, name


def test_broken_and_oversized_photos_are_error_rows(seen, lines):
    for suffix in ("png", "webp", "bmp", "tif", "jpg"):
        scene().save(path := Path(f"short.{suffix}"))
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    scene().save("good.png")
    header = b"IHDR" + struct.pack(">IIBBBBB", 40_000, 40_000, 8, 2, 0, 0, 0)
    good = Path("good.png").read_bytes()
    Path("bomb.png").write_bytes(good[:12] + header + zlib.crc32(header).to_bytes(4) + good[33:])
    Path("empty.jpg").touch()
    Path("page.jpg").write_text("<html>Not found</html>")
    Path("link.jpg").symlink_to("nowhere")
    with open("huge.tif", "wb") as file:
        file.truncate(2**29)
    assert list(seen(".", expect=3)) == ["good.png"]
    errors = {error["id"]: error["error"] for error in lines("seen.npz.errors.jsonl")}
    assert len(errors) == 10
    assert "40000 x 40000" in errors["bomb.png"]
    assert "512 MiB" in errors["huge.tif"]
    assert "empty" in errors["empty.jpg"]


@pytest.fixture
def album():
    """Each photo is flat, in a grey that tells its place in the order of paths."""
    names = ["A.PNG", "a b.png", "sub/deep/c.Png", "sub/é.bmp", "z.png"]
    litter = [".hidden.png", "._z.png", ".git/x.png", "__MACOSX/z.png", "@eaDir/x.png"]
    for grey, name in enumerate(names + litter):
        Path("album", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), grey).save(f"album/{name}")
    for name in ("Thumbs.db", "desktop.ini", ".DS_Store", "notes.txt", "sub/clip.mov"):
        Path("album", name).write_text("Taken in May.")
    return {name: grey for grey, name in enumerate(names)}


def greys(photos):
    return [(id, int(pixels.mean())) for id, pixels in photos.items()]


def test_folders_globs_and_lists(seen, run, album):
    Path("album/sub/loop").symlink_to("..")
    assert greys(seen("album")) == list(album.items())
    outcome = run("model.onnx", "album", "--preprocess=raw", "-o", "out.csv")
    assert outcome.summary["skipped"] == 2
    assert greys(seen("album/**/*")) == list(album.items())
    assert greys(seen("album/z.png", "album/Thumbs.db", "album/A.PNG")) == [
        ("z.png", 4),
        ("A.PNG", 0),
    ]
    assert greys(seen("album", "--limit", "1")) == [("A.PNG", 0)]
    Path("album/list.txt").write_bytes(b'\xef\xbb\xbfz.png\r\n\r\n"album/a b.png" \r\ngone.png\r\n')
    assert greys(seen("album/list.txt", expect=3)) == [("z.png", 4), ("album/a b.png", 1)]


def test_ids_stay_apart_and_printable(seen):
    for grey, name in enumerate(["one/x.png", "two/x.png", os.fsdecode(b"two/\xe9.png")]):
        Path(name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), grey).save(name)
    assert dict(greys(seen("one", "two"))) == {"one/x.png": 0, "two/x.png": 1, "two/\\xe9.png": 2}


@pytest.mark.parametrize("name", ["all.zip", "all.tar", "all.tar.gz", "ALL.TGZ", "all.tar.xz"])
def test_archives(seen, refusal, album, name):
    files = sorted((path for path in Path("album").rglob("*") if path.is_file()), key=str)
    packing = {"tar": "w", "xz": "w:xz"}.get(name.rpartition(".")[2], "w:gz")
    is_zip = name.endswith("zip")
    with zipfile.ZipFile(name, "w") if is_zip else tarfile.open(name, packing) as archive:
        for path in files:
            (archive.write if is_zip else archive.add)(path, f"./{path.relative_to('album')}")
    assert greys(seen(name)) == list(album.items())
    Path(name).write_bytes(Path(name).read_bytes()[: 2048 if name == "all.tar" else 200])
    assert "not a whole archive" in refusal("model.onnx", name, "--preprocess=raw")


def test_what_cannot_be_guessed_is_refused(refusal, identity, album):
    assert "--preprocess imagenet" in refusal(identity(3, 32, 32), "album")
    assert "--size" in refusal(identity(3, "h", "w"), "album", "--preprocess=unit")
    assert "32x32 only" in refusal(identity(3, 32, 32), "album", "--preprocess=unit", "--size=64")
    assert "1 or 3 channels" in refusal(identity(10), "album", "--preprocess=unit")
    assert "no scale" in refusal(identity(3, 8, 8, dtype="uint8"), "album", "--preprocess=unit")
    assert "no rows" in refusal(identity(3, 8, 8), "album/*.jpg", "--preprocess=unit")


def centre_crop(photo, short_side, side, resample=Image.Resampling.BILINEAR, whole=round):
    width, height = (whole(n * short_side / min(photo.size)) for n in photo.size)
    left, top = (width - side) // 2, (height - side) // 2
    cropped = photo.resize((width, height), resample).crop((left, top, left + side, top + side))
    return np.asarray(cropped, np.float32)


@pytest.mark.parametrize("size", [(500, 375), (333, 801), (40, 50)])
def test_imagenet_is_a_resize_and_a_crop(seen, size):
    scene(*size).save("photo.png")
    got = seen("photo.png", how=["--preprocess=imagenet"], row=(3, 224, 224))["photo.png"]
    pixels = (got.transpose(1, 2, 0) * STD + MEAN) * 255
    np.testing.assert_allclose(pixels, centre_crop(scene(*size), 256, 224), atol=1.01)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_camera_photo_decoded_small_stays_in_place(seen, orientation):
    """Its sides are no multiples of the reduction, and its fine detail would show any shift."""
    detail = np.random.default_rng(0).integers(0, 256, (100, 130), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(detail).resize((2601, 2097), Image.Resampling.BICUBIC).save("a.jpg", exif=exif)
    got = seen("a.jpg", how=["--preprocess=imagenet"], row=(224, 224, 3))["a.jpg"]
    expected = centre_crop(ImageOps.exif_transpose(Image.open("a.jpg")).convert("RGB"), 256, 224)
    assert np.abs((got * STD + MEAN) * 255 - expected).mean() < 1


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        (["--preprocess=unit"], lambda x: x / 255),
        (["--preprocess=signed"], lambda x: x / 127.5 - 1),
        (["--preprocess=raw", "--bgr"], lambda x: x[..., ::-1]),
        (["--mean=0.1,0.2,0.3", "--std=0.5"], lambda x: (x / 255 - [0.1, 0.2, 0.3]) / 0.5),
        (["--mean=104,117,123", "--bgr"], lambda x: x[..., ::-1] - [104, 117, 123]),
    ],
)
def test_scaling(seen, how, expected):
    scene().save("photo.png")
    np.testing.assert_allclose(seen(".", how=how)["photo.png"], expected(small(scene())), atol=1e-4)


def test_layouts_and_types_follow_the_model(seen):
    scene().save("photo.png")
    pixels = small(scene())
    np.testing.assert_array_equal(seen(".", how=[], dtype="uint8")["photo.png"], pixels)
    np.testing.assert_array_equal(seen(".", how=[], dtype="int8")["photo.png"], pixels - 128)
    np.testing.assert_array_equal(seen(".", dtype="float16")["photo.png"], pixels)
    for row in [(1, 32, 32), (32, 32, 1), (32, 32)]:
        grey = seen(".", row=row)["photo.png"].reshape(32, 32)
        np.testing.assert_allclose(grey, pixels @ [0.299, 0.587, 0.114], atol=1)
    assert seen(".", "--size=20x30", row=(3, "h", "w"))["photo.png"].shape == (3, 20, 30)


def test_letterbox_and_the_way_back(seen):
    scene(128, 64).save("photo.png")
    pixels = seen(".", "--resize=letterbox", "--geometry")["photo.png"]
    np.testing.assert_array_equal(pixels[8:24], small(scene(128, 64), (32, 16)))
    assert (pixels[:8] == 114).all()
    assert (pixels[24:] == 114).all()
    assert np.load("seen.npz")["_geometry"].tolist() == [[128, 64, 4, 4, 0, -32]]


NORMALISED = {"do_normalize": True, "image_mean": MEAN.tolist(), "image_std": STD.tolist()}
TIMM = {"input_size": [3, 32, 32], "mean": MEAN.tolist(), "std": STD.tolist()}
CROPPED = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}


@pytest.mark.parametrize(
    ("name", "config", "short_side"),
    [
        (
            "config.json",
            {"pretrained_cfg": TIMM | {"crop_pct": 0.88, "interpolation": "bicubic"}},
            36,
        ),
        (
            "preprocessor_config.json",
            NORMALISED | {"size": 32, "crop_pct": 0.875, "resample": 3},
            36,
        ),
        (
            "preprocessor_config.json",
            NORMALISED | CROPPED | {"do_center_crop": True, "resample": 3},
            40,
        ),
        ("preprocessor_config.json", NORMALISED | {"size": 32}, None),
    ],
)
def test_the_publishers_config_is_followed(seen, name, config, short_side):
    scene().save("photo.png")
    Path(name).write_text(json.dumps(config))
    got = seen("photo.png", how=[], row=("h", "w", 3))["photo.png"]
    bicubic = Image.Resampling.BICUBIC
    expected = centre_crop(scene(), short_side, 32, bicubic, int) if short_side else small(scene())
    np.testing.assert_allclose((got * STD + MEAN) * 255, expected, atol=1.01)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mobilenet_v1_025_128_uint8", []),
        ("mobilenet_v2_int8", ["--preprocess=raw"]),
        ("mobilenet_v2_int8", ["--preprocess=signed"]),
    ],
)
def test_quantised_models_know_a_parrot(run, data, lines, name, options):
    corpus = data / "corpus"
    top = "--top-k=1", f"--labels={corpus}/labels/imagenet_labels.txt"
    inputs = corpus / f"models/{name}.tflite", corpus / "photos/parrot.jpg"
    run(*inputs, *options, *top, "-o", "out.jsonl", backends=None)
    best = lines("out.jsonl")[0]["top"][0]
    assert best["label"] == "macaw"
    assert 0.3 < best["score"] <= 1


def test_deep_grey_that_is_negative_or_overshoots(seen):
    levels = np.asarray(scene().convert("L"))
    Image.fromarray((255 - levels) * np.uint16(257)).save("scan.tif", tiffinfo={262: 0})
    real = levels / np.float32(255)
    real[0, 0] = 1.05
    Image.fromarray(real).save("sharpened.tif")
    photos = seen(".")
    for name in ("scan.tif", "sharpened.tif"):
        assert np.abs(photos[name] - small(Image.fromarray(levels))).mean() < 1.5, name


def test_a_zip_with_unflagged_utf8_names(seen):
    scene().save("photo.png")
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.write("photo.png", "caf__.png")
    path = Path("photos.zip")
    path.write_bytes(path.read_bytes().replace(b"caf__", "café".encode()))
    assert list(seen(path)) == ["café.png"]


@pytest.mark.parametrize("dims", [(3, 32, 32), (32, 32, 3), (3, "h", "w"), ("h", "w", 3)])
def test_a_model_with_no_batch_axis(run, model, dims):
    for seed in range(3):
        scene(seed=seed).save(f"{seed}.png")
    path = model({"x": ("float32", dims)}, [("Identity", ["x"], "y")])
    run(path, "*.png", "--preprocess=raw", "--size=32", "--geometry", "-o", "out.npz")
    out, expected = np.load("out.npz"), np.stack([small(scene(seed=seed)) for seed in range(3)])
    np.testing.assert_array_equal(np.moveaxis(out["y"], 1 + dims.index(3), 3), expected)
    assert out["_geometry"].tolist() == [[96, 64, 3, 2, 0, 0]] * 3
