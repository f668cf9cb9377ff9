"""Publishers' configs, held against what their own libraries make of three photos."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgepool.recipes.processors import _CLASSES, from_transformers

OUTPUTS = np.load(Path(__file__).parents[1] / "cases/processor_outputs.npz")
CONFIGS, DEFAULTS = (json.loads(OUTPUTS[key].item()) for key in ("configs", "defaults"))
NAMES = [config.get("image_processor_type", "timm") for config in CONFIGS]


def write(config):
    Path("preprocessor_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("case", range(len(CONFIGS)), ids=NAMES)
def test_the_pixels_are_the_processors_own(run, identity, lines, case):
    for n in range(3):
        Image.fromarray(OUTPUTS[f"photo {n}"]).save(f"{n}.png")
    write(CONFIGS[case])
    run(identity(3, "h", "w"), "*.png", "-o", "out.jsonl")
    for n, line in enumerate(lines("out.jsonl")):
        expected = OUTPUTS[f"{case} {n}"].astype(np.float32)
        a_level = np.ptp(expected) / 200
        np.testing.assert_allclose(line["outputs"]["y"], expected, atol=1.5 * a_level)


@pytest.mark.parametrize("case", range(len(CONFIGS)), ids=NAMES)
def test_the_geometry_leads_back_to_the_photo(run, identity, lines, case):
    """In the photo, red is twice a pixel's x and green is twice its y."""
    y, x = np.mgrid[:80, :120] * 2 + 1
    Image.fromarray(np.dstack([x, y, x]).astype(np.uint8)).save("ramps.png")
    write(CONFIGS[case])
    run(identity(3, "h", "w"), "ramps.png", "--geometry", "--mean=0", "--std=1", "-o", "out.jsonl")
    outputs = lines("out.jsonl")[0]["outputs"]
    width, height, *scale_and_offset = outputs["_geometry"]
    pixels, (scale, offset) = np.array(outputs["y"]), np.reshape(scale_and_offset, (2, 2, 1, 1))
    points = (np.indices(pixels.shape[1:])[::-1] + 0.5) * scale + offset
    inside = ((points > 2 * scale) & (points < [[[width]], [[height]]] - 2 * scale)).all(axis=0)
    assert (width, height) == (120, 80)
    assert inside.sum() > 20
    np.testing.assert_allclose(pixels[:2, inside] * 255 / 2, points[:, inside], atol=0.8)


def test_every_class_has_the_processors_defaults():
    assert {f"{name}ImageProcessor" for name in _CLASSES} == set(NAMES) - {"timm"}
    for config in DEFAULTS:
        bare = from_transformers({"image_processor_type": config["image_processor_type"]})
        spread = {key: (getattr(bare, key) * 3)[:3] for key in ("mean", "std")}
        full = from_transformers(config)
        assert replace(bare, **spread) == replace(
            full, mean=(full.mean * 3)[:3], std=(full.std * 3)[:3]
        )


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("Detr", {}, "'size'"),
        ("DPT", {"keep_aspect_ratio": True}, "'keep_aspect_ratio'"),
        ("DPT", {"do_pad": True, "size_divisor": 32}, "'do_pad'"),
        ("Donut", {"do_align_long_axis": True}, "'do_align_long_axis'"),
        ("ViT", {"do_equalise": True}, "'do_equalise'"),
        ("Nougat", {"do_crop_margin": True}, "'image_processor_type'"),
        (None, {"do_resize": True, "size": 8, "do_pad": True}, "'do_pad'"),
    ],
)
def test_what_is_not_followed_is_refused_by_its_key(refusal, seen, identity, name, keys, named):
    Image.new("L", (9, 5), 255).save("white.png")
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    write({"image_processor_type": name and f"{name}ImageProcessor", **scaling, **keys})
    assert named in refusal(identity(3, 8, 8), "white.png")
    got = seen("white.png", how=["--resize=stretch"], row=(3, 8, 8))["white.png"]
    np.testing.assert_allclose(got, 2, rtol=1e-6)
