"""Writes processor_outputs.npz: what `transformers` and `timm` make of three photos.

Run it where these are installed: transformers 4.57, timm, torchvision and scipy.
"""

import json
from pathlib import Path

import numpy as np
import transformers
from PIL import Image


def square(side):
    return {"height": side, "width": side}


def short(side):
    return {"shortest_edge": side}


TALL = {"height": 20, "width": 14}
EDGES = {"shortest_edge": 16, "longest_edge": 24}
SKEWED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}
TRANSFORMERS = [
    ("Beit", {"size": 18, "crop_size": 14}),
    ("Beit", {"size": TALL, "crop_size": 14, "do_center_crop": False}),
    ("Bit", {"size": short(19), "crop_size": square(16)}),
    ("Blip", {"size": 16}),
    ("ChineseCLIP", {"size": square(18), "crop_size": 16}),
    ("CLIP", {"size": 16, "crop_size": 16}),
    ("CLIP", {"size": 21, "crop_size": TALL}),
    ("CLIP", {"size": 13, "do_center_crop": False}),
    ("CLIP", {"size": 13, "crop_size": 16}),
    ("CLIP", {"do_resize": False, "crop_size": 14}),
    ("ConditionalDetr", {"size": EDGES}),
    ("ConvNext", {"size": 16, "crop_size": 12}),
    ("DeformableDetr", {"size": square(16)}),
    ("DeiT", {"size": 19, "crop_size": 16}),
    ("Detr", {"size": 16, "max_size": 24}),
    ("Detr", {"size": EDGES, "pad_size": square(24)}),
    ("Detr", {"size": {"max_height": 20, "max_width": 14}, "pad_size": TALL}),
    ("Donut", {"size": [14, 20]}),
    ("Donut", {"size": square(16)}),
    ("DPT", {"size": 17, "ensure_multiple_of": 4}),
    ("DPT", {"size": 16, "ensure_multiple_of": 7, "keep_aspect_ratio": True}),
    ("EfficientNet", {"size": 16, **SKEWED}),
    ("EfficientNet", {"size": 16, "rescale_offset": True, "include_top": False}),
    ("GLPN", {"size_divisor": 16}),
    ("GroundingDino", {"size": EDGES}),
    ("Levit", {"size": 16, "crop_size": 16}),
    ("Mask2Former", {"size": square(14), "size_divisor": 8}),
    ("MaskFormer", {"size": square(16), "size_divisor": 8}),
    ("MobileNetV1", {"size": 18, "crop_size": 16}),
    ("MobileNetV2", {"size": 18, "crop_size": 16}),
    ("MobileViT", {"size": 18, "crop_size": 16}),
    ("Owlv2", {"size": square(16), **SKEWED}),
    ("Owlv2", {"size": square(28)}),
    ("OwlViT", {"size": [16, 16], "crop_size": 12}),
    ("Perceiver", {"size": 14, "crop_size": 16}),
    ("PoolFormer", {"size": 16, "crop_size": 16}),
    ("Pvt", {"size": square(16)}),
    ("RTDetr", {"size": square(16)}),
    ("Sam", {"size": {"longest_edge": 16}, "pad_size": square(16)}),
    ("Segformer", {"size": 16}),
    ("Siglip", {"size": TALL}),
    ("ViT", {"size": 16, "do_center_crop": True, "crop_size": 12}),
    ("Yolos", {"size": {"shortest_edge": 20, "longest_edge": 36}}),
]
TIMM = [
    {"input_size": [3, 16, 16], "crop_pct": 0.85, "crop_mode": mode, "interpolation": "bicubic"}
    | {"mean": SKEWED["image_mean"], "std": SKEWED["image_std"]}
    for mode in ("center", "squash", "border")
]


def photos():
    for seed, size in enumerate([(61, 37), (33, 47), (22, 19)]):
        coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
        yield Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def main():
    import timm.data

    arrays = {f"photo {n}": np.asarray(photo) for n, photo in enumerate(photos())}
    cases, defaults = [], []
    for name, keys in TRANSFORMERS:
        kind = getattr(transformers, f"{name}ImageProcessor")
        processor = kind.from_dict(keys)
        outputs = [processor(photo)["pixel_values"][0] for photo in photos()]
        cases.append(({"image_processor_type": kind.__name__, **keys}, outputs))
        defaults.append(json.loads(kind().to_json_string()))
    for config in TIMM:
        transform = timm.data.create_transform(**config)
        cases.append(({"pretrained_cfg": config}, [transform(photo) for photo in photos()]))
    for case, (_, outputs) in enumerate(cases):
        arrays |= {f"{case} {n}": np.asarray(x).astype(np.float16) for n, x in enumerate(outputs)}
    arrays["configs"] = json.dumps([config for config, _ in cases]).encode()
    arrays["defaults"] = json.dumps(defaults).encode()
    np.savez_compressed(Path(__file__).with_name("processor_outputs.npz"), **arrays)


if __name__ == "__main__":
    main()
