"""Follows a preprocessor_config.json as the image processor of `transformers` that it names would.

A processor's class decides as much as its keys do. It has defaults for the keys that it knows, and
ignores the rest. A class or a key that is not listed here is refused.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from edgepool.ops.rows.framing import Framing
from edgepool.recipes.photo_recipe import FILTERS, IMAGENET, Recipe, floats, sides

Config: TypeAlias = Mapping[str, Any]

TELLING_KEYS = frozenset(["image_mean", "do_resize", "do_rescale", "image_processor_type"])
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
_CLASS_ENDING = re.compile("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
_CONVNEXT_STRETCHES_FROM = 384
_FOLLOWS_THE_PHOTO = "{!r} makes the size follow each photo's, but the model or --size fixes it"


class _UnfollowedError(Exception):
    """Names the key of a framing that is not implemented."""


def from_transformers(config: Config) -> Recipe:
    name = next(filter(None, map(config.get, _CLASS_KEYS)), "")
    kind = _CLASS_ENDING.sub("", name)
    rule, defaults = _CLASSES.get(kind) or (_unnamed, _unnamed_defaults(config))
    defaults = _COMMON | (_FAST if name.endswith("Fast") else {}) | defaults
    given = {_OLD_KEYS.get(key, key): value for key, value in config.items() if value is not None}
    known = {key: given.get(key, default) for key, default in defaults.items()}
    if kind == "Donut" and isinstance(known["size"], list):
        known["size"] = known["size"][::-1]
    known["size"] = _spelled_out(known["size"], defaults["size"])
    recipe = _scaling(known)
    unknown = [key for key, value in given.items() if key not in _KNOWN_KEYS and value is not False]
    try:
        if name and kind not in _CLASSES:
            raise _UnfollowedError(f"its 'image_processor_type', {name}, is not implemented")
        if unknown:
            raise _UnfollowedError(f"its key {unknown[0]!r} is not implemented")
        framing, refusal = rule(known, recipe) if known["do_resize"] else _unresized(known), None
        if framing.is_open and known["do_resize"]:
            key = {"GLPN": "size_divisor", "DPT": "keep_aspect_ratio"}.get(kind, "size")
            refusal = _FOLLOWS_THE_PHOTO.format(key)
    except _UnfollowedError as error:
        has_sides = {"height", "width"} <= known["size"].keys()
        framing, refusal = Framing(*sides(known["size"] if has_sides else 0)), str(error)
    framing = replace(framing, filter=FILTERS[known["resample"]])
    return replace(recipe, framing=framing, refusal=refusal)


def _scaling(config: Config) -> Recipe:
    """EfficientNet may subtract 1 before it normalises, and divide by the deviation twice."""
    scale = float(config["rescale_factor"]) if config["do_rescale"] else 1.0
    mean, std = floats(0), floats(1)
    if config["do_normalize"]:
        mean, std = floats(config["image_mean"]), floats(config["image_std"])
    if config.get("rescale_offset") and config["do_rescale"]:
        mean = tuple(value + 1 for value in mean)
    if config.get("include_top"):
        std = tuple(value ** (1 + config["do_normalize"]) for value in floats(config["image_std"]))
    return Recipe(scale, mean, std, bgr=bool(config.get("do_flip_channel_order")))


def _spelled_out(size: Any, default: Config) -> Config:
    """Old configs give a bare number, which means what the class's default size does."""
    if isinstance(size, dict):
        return {key: int(value) for key, value in size.items() if value is not None}
    if isinstance(size, int) and "height" not in default:
        return {**default, next(iter(default), "shortest_edge"): size}
    return dict(zip(("height", "width"), sides(size), strict=True))


def _refuse(config: Config, *keys: str) -> None:
    for key in filter(config.get, keys):
        raise _UnfollowedError(f"its {key!r} is not implemented for this class and these sizes")


def _unresized(config: Config) -> Framing:
    if config.get("do_pad") and "max_size" not in config:  # DETR alone pads only within a batch.
        _refuse(config, "do_pad")
    _refuse(config, "do_thumbnail", "pad_size")
    if config.get("do_center_crop"):
        return _on_black(Framing(*sides(config["crop_size"]), "edges"))
    return Framing(0, 0, "edges", is_open=True)


def _resize_and_crop(config: Config, recipe: Recipe) -> Framing:
    """Most classes: to a size or to a short side, and then perhaps a crop of the centre."""
    size = config["size"]
    crop = sides(config["crop_size"]) if config.get("do_center_crop") else None
    if size.keys() == {"height", "width"}:
        resized = sides(size)
        if crop is None or crop == resized:
            return Framing(*resized)
        framing = Framing(*crop, "squash", resized[0] / crop[0])
        if round(crop[1] * framing.zoom) != resized[1]:
            _refuse(config, "crop_size")
    elif not size:
        return Framing(*crop or (0, 0))
    elif not size.keys() <= {"shortest_edge", "longest_edge"}:
        raise _UnfollowedError(f"its 'size', {size}, is not implemented")
    elif crop and crop[0] == crop[1] and "longest_edge" not in size:
        framing = Framing(*crop, "crop", size["shortest_edge"] / crop[0], rounding="down")
    else:
        shortest, longest = size["shortest_edge"], size.get("longest_edge", 0)
        height, width = crop or (shortest, shortest)
        edges = _on_black(Framing(height, width, "edges", is_open=not crop))
        return replace(edges, shortest=shortest, longest=longest)
    return _on_black(framing) if framing.zoom < 1 else framing


def _on_black(framing: Framing) -> Framing:
    """A crop that is larger than the photo pads it."""
    return replace(framing, fill=(0,), anchor="late_centre")


def _by_crop_pct(config: Config, recipe: Recipe) -> Framing:
    """The photo is resized to 1 / `crop_pct` times the stated size, for a crop to follow."""
    size = config["size"]
    if size.get("height") != size.get("width"):
        _refuse(config, "crop_pct")
    shortest = size.get("shortest_edge") or size["height"]
    larger = {"size": {"shortest_edge": int(shortest / config["crop_pct"])}}
    crop = {"crop_size": config["crop_size"] or shortest}
    return _resize_and_crop({**config, **larger, **crop}, recipe)


def _convnext(config: Config, recipe: Recipe) -> Framing:
    side = config["size"].get("shortest_edge") or config["size"]["height"]
    if side >= _CONVNEXT_STRETCHES_FROM:
        return Framing(side, side)
    return _by_crop_pct({**config, "do_center_crop": True, "crop_size": side}, recipe)


def _levit(config: Config, recipe: Recipe) -> Framing:
    if shortest := config["size"].get("shortest_edge"):
        config = {**config, "size": {"shortest_edge": int(256 / 224 * shortest)}}
    return _resize_and_crop(config, recipe)


def _perceiver(config: Config, recipe: Recipe) -> Framing:
    (height, width), crop = sides(config["size"]), sides(config["crop_size"])
    if not config["do_center_crop"]:
        return Framing(height, width)
    if crop[0] * width != crop[1] * height or crop[0] < height:
        _refuse(config, "crop_size")
    return Framing(height, width, "cutout", crop[0] / height)


def _owlv2(config: Config, recipe: Recipe) -> Framing:
    if not config["do_pad"] or not config["do_rescale"]:
        raise _UnfollowedError("OWLv2 without 'do_pad' and 'do_rescale' is not implemented")
    return Framing(*sides(config["size"]), "square", fill=(round(0.5 / recipe.scale),))


def _sam(config: Config, recipe: Recipe) -> Framing:
    longest, (height, width) = config["size"]["longest_edge"], sides(config["pad_size"])
    framing = Framing(longest, longest, "letterbox", rounding="half_up")
    if not config["do_pad"]:
        return replace(framing, is_open=True)
    if height != width or height < longest:
        _refuse(config, "pad_size")
    return _padded(replace(framing, zoom=longest / height), config, recipe)


def _padded(framing: Framing, config: Config, recipe: Recipe) -> Framing:
    """Below and to the right, with what is zero once it is normalised."""
    height, width = sides(config["pad_size"])
    framing = replace(framing, height=height, width=width, is_open=False)
    return replace(framing, anchor="corner", fill=recipe.mean_colour)


def _detr(config: Config, recipe: Recipe) -> Framing:
    """Without a `pad_size` it pads only to the largest photo in a batch, and each row is alone."""
    size = dict(config["size"])
    if config["max_size"] and "shortest_edge" in size:
        size["longest_edge"] = config["max_size"]
    if "max_height" in size:
        framing = Framing(size["max_height"], size["max_width"], "letterbox", rounding="down")
        framing = replace(framing, is_open=True)
    else:
        framing = _resize_and_crop({"size": size}, recipe)
    if not (config["do_pad"] and config["pad_size"]):
        return framing
    padded = sides(config["pad_size"])
    if framing.resize != "edges" and padded != (framing.height, framing.width):
        _refuse(config, "pad_size")
    if framing.resize == "edges" and not 0 < framing.longest <= min(padded):
        _refuse(config, "pad_size")
    return framing if framing.resize == "stretch" else _padded(framing, config, recipe)


def _yolos(config: Config, recipe: Recipe) -> Framing:
    framing = _detr(config, recipe)
    return replace(framing, multiple=16, rounding="down") if framing.resize == "edges" else framing


def _maskformer(config: Config, recipe: Recipe) -> Framing:
    _refuse(config, "pad_size")
    if "height" not in config["size"]:
        _refuse(config, "size_divisor")
        return _resize_and_crop(config, recipe)
    multiple = config["size_divisor"] or 1
    height, width = (side + -side % multiple for side in sides(config["size"]))
    return Framing(height, width)


def _donut(config: Config, recipe: Recipe) -> Framing:
    _refuse(config, "do_align_long_axis")
    height, width = sides(config["size"])
    if not (config["do_thumbnail"] and config["do_pad"]):
        raise _UnfollowedError("Donut without 'do_thumbnail' and 'do_pad' is not implemented")
    return Framing(height, width, "thumbnail", rounding="down", fill=(0,))


def _dpt(config: Config, recipe: Recipe) -> Framing:
    if config["size_divisor"]:
        _refuse(config, "do_pad")
    multiple, size = int(config["ensure_multiple_of"]), sides(config["size"])
    if config["keep_aspect_ratio"]:
        return Framing(*size, "nearer", multiple=multiple, is_open=True)
    height, width = (round(side / multiple) * multiple for side in size)
    return Framing(height, width)


def _glpn(config: Config, recipe: Recipe) -> Framing:
    multiple = int(config["size_divisor"])
    return Framing(0, 0, "edges", rounding="down", multiple=multiple, is_open=True)


def _unnamed(config: Config, recipe: Recipe) -> Framing:
    """A config that names no class means what its keys mean in most."""
    _refuse(config, *_NEEDS_A_CLASS)
    return (_by_crop_pct if config["crop_pct"] else _resize_and_crop)(config, recipe)


def _unnamed_defaults(config: Config) -> dict[str, Any]:
    crops = bool(config.get("crop_size") or config.get("crop_pct"))
    is_short_side = crops and isinstance(config.get("size"), int)
    return dict.fromkeys([*_NEEDS_A_CLASS, *_OPTIONAL_WITHOUT_A_CLASS]) | {
        "size": _short(0) if is_short_side else _square(0) if config.get("size") else {},
        "do_center_crop": crops,
        "crop_size": None,
        "do_normalize": "image_mean" in config,
    }


def _square(side: int) -> Config:
    return {"height": side, "width": side}


def _short(side: int) -> Config:
    return {"shortest_edge": side}


def _cropping(size: Config, crop: int, is_on: bool = True) -> dict[str, Any]:
    return {"size": size, "do_center_crop": is_on, "crop_size": crop}


_COMMON: dict[str, Any] = {
    "do_resize": True,
    "size": _square(224),
    "resample": 2,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_FAST = {"do_center_crop": False, "crop_size": None}
_BICUBIC: dict[str, Any] = {"resample": 3}
_IMAGENET: dict[str, Any] = {"image_mean": IMAGENET[0], "image_std": IMAGENET[1]}
_OPENAI = _BICUBIC | {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_CLIP = _OPENAI | _cropping(_short(224), 224)
_DEIT = _BICUBIC | _cropping(_square(256), 224)
_DETR = _IMAGENET | {"size": {"shortest_edge": 800, "longest_edge": 1333}, "max_size": None}
_DETR |= {"do_pad": True, "pad_size": None}
_DONUT = {"size": {"height": 2560, "width": 1920}, "do_thumbnail": True, "do_pad": True}
_DONUT |= {"do_align_long_axis": False}
_DPT = _BICUBIC | {"size": _square(384), "keep_aspect_ratio": False, "ensure_multiple_of": 1}
_EFFICIENTNET = {"resample": 0, "rescale_offset": False, "include_top": True}
_MOBILEVIT = {"do_normalize": False, "do_flip_channel_order": True}

_CLASSES: dict[str, tuple[Callable[[Config, Recipe], Framing], dict[str, Any]]] = {
    "Beit": (_resize_and_crop, _DEIT),
    "Bit": (_resize_and_crop, _CLIP),
    "Blip": (_resize_and_crop, _OPENAI | {"size": _square(384)}),
    "ChineseCLIP": (_resize_and_crop, _CLIP),
    "CLIP": (_resize_and_crop, _CLIP),
    "ConditionalDetr": (_detr, _DETR),
    "ConvNext": (_convnext, {"size": _short(384), "crop_pct": 0.875}),
    "DeformableDetr": (_detr, _DETR),
    "DeiT": (_resize_and_crop, _DEIT),
    "Detr": (_detr, _DETR),
    "Donut": (_donut, _DONUT),
    "DPT": (_dpt, _DPT | {"do_pad": False, "size_divisor": None}),
    "EfficientNet": (_resize_and_crop, _EFFICIENTNET | _cropping(_square(346), 289, False)),
    "GLPN": (_glpn, {"size_divisor": 32, "do_normalize": False}),
    "GroundingDino": (_detr, _DETR),
    "Levit": (_levit, _CLIP | _IMAGENET),
    "Mask2Former": (_maskformer, _DETR | {"size_divisor": 32}),
    "MaskFormer": (_maskformer, _DETR | {"size_divisor": 32}),
    "MobileNetV1": (_resize_and_crop, _cropping(_short(256), 224)),
    "MobileNetV2": (_resize_and_crop, _cropping(_short(256), 224)),
    "MobileViT": (_resize_and_crop, _MOBILEVIT | _cropping(_short(224), 256)),
    "Owlv2": (_owlv2, _OPENAI | {"resample": 2, "size": _square(960), "do_pad": True}),
    "OwlViT": (_resize_and_crop, _OPENAI | _cropping(_square(768), 768, False)),
    "Perceiver": (_perceiver, _BICUBIC | _IMAGENET | _cropping(_square(224), 256)),
    "PoolFormer": (_by_crop_pct, _CLIP | _IMAGENET | {"crop_pct": 0.9}),
    "Pvt": (_resize_and_crop, _IMAGENET),
    "RTDetr": (_detr, _DETR | {"size": _square(640), "do_normalize": False, "do_pad": False}),
    "Sam": (_sam, _IMAGENET | {"size": {"longest_edge": 1024}, "do_pad": True, "pad_size": 1024}),
    "Segformer": (_resize_and_crop, _IMAGENET | {"size": _square(512)}),
    "Siglip": (_resize_and_crop, _BICUBIC),
    "ViT": (_resize_and_crop, {}),
    "Yolos": (_yolos, _DETR),
}
_OLD_KEYS = {
    "do_flip_channels": "do_flip_channel_order",
    "pad_and_return_pixel_mask": "do_pad",
    "rescale": "do_rescale",
    "size_divisibility": "size_divisor",
}
_NEEDS_A_CLASS = (
    *("do_pad", "pad_size", "max_size", "size_divisor", "keep_aspect_ratio", "do_thumbnail"),
    *("ensure_multiple_of", "do_align_long_axis"),
)
_OPTIONAL_WITHOUT_A_CLASS = ("crop_pct", "do_flip_channel_order", "rescale_offset", "include_top")
_NOT_ABOUT_PIXELS = (
    *("processor_class", "_processor_class", "_valid_processor_keys", "transformers_version"),
    *("data_format", "input_data_format", "device", "return_tensors", "disable_grouping"),
    *("default_to_square", "do_convert_rgb", "format", "do_convert_annotations", "num_labels"),
    *("do_reduce_labels", "reduce_labels", "ignore_index", "mask_size", "mask_pad_size"),
    *("_max_size", "return_segmentation_masks"),
)
_KNOWN_KEYS = frozenset(_CLASS_KEYS).union(
    _NOT_ABOUT_PIXELS, _COMMON, *(defaults for _, defaults in _CLASSES.values())
)
