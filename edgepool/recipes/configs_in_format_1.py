"""How configs were read for journals of format 1. A job resumes one only if nothing has changed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgepool.ops.rows.framing import Framing
from edgepool.recipes.photo_recipe import FILTERS, Recipe, floats, sides

_BICUBIC = ("clip", "siglip", "bit", "deit", "beit", "blip", "convnext")


def from_timm(now: Recipe) -> Recipe:
    return replace(now, framing=replace(now.framing.with_plain_rounding(), fill=Framing.fill))


def from_transformers(config: Mapping[str, Any]) -> Recipe:
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    kind, normalises = kind.lower(), config.get("do_normalize", "image_mean" in config)
    resample = FILTERS[config.get("resample", 3 if kind.startswith(_BICUBIC) else 2)]
    return Recipe(
        float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1.0,
        floats(config["image_mean"]) if normalises else (0.0,),
        floats(config["image_std"]) if normalises else (1.0,),
        replace(_framing(config, kind), filter=resample),
        bool(config.get("do_flip_channel_order", config.get("do_flip_channels"))),
    )


def _framing(config: Mapping[str, Any], kind: str) -> Framing:
    size = config.get("size") if config.get("do_resize", True) else None
    if size is None or (isinstance(size, dict) and "longest_edge" in size):
        return Framing(0, 0)
    shortest = size.get("shortest_edge") if isinstance(size, dict) else None
    resized = sides(shortest or size)
    crop = sides(config.get("crop_size") or resized)
    if config.get("crop_pct"):
        if kind.startswith("convnext") and resized[0] >= 384:
            return Framing(*resized)
        return Framing(*crop, "crop", int(resized[0] / config["crop_pct"]) / crop[0])
    if not (config.get("do_center_crop", True) and config.get("crop_size")):
        return Framing(*resized, "crop" if shortest else "stretch")
    if shortest or (isinstance(size, int) and not kind.startswith(("deit", "beit"))):
        return Framing(*crop, "crop", resized[0] / crop[0])
    return Framing(*crop, "stretch" if resized[0] == crop[0] else "squash", resized[0] / crop[0])
