"""How a model wants its photos: the named recipes, and the publishers' config files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from edgepool.hub import beside
from edgepool.inputs.text_files import read_json
from edgepool.ops.errors import InputError

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_CONVNEXT_STRETCHES_FROM = 384
_BICUBIC_BY_DEFAULT = ("clip", "siglip", "bit", "deit", "beit", "blip", "convnext")


@dataclass(frozen=True)
class Recipe:
    """A model sees `(pixel * scale - mean) / std`. `size` is used where the model's is open."""

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    size: tuple[int, ...] | None = None
    resize: Literal["stretch", "crop", "squash", "letterbox"] = "stretch"
    zoom: float = 1.0
    filter: str = "bilinear"
    bgr: bool = False

    @property
    def is_raw(self) -> bool:
        return self.scale == 1 and not any(self.mean) and set(self.std) == {1}


CONFIG_NAMES = ("preprocessor_config.json", "config.json")
NAMED = {
    "imagenet": Recipe(1 / 255, *_IMAGENET, resize="crop", zoom=256 / 224),
    "unit": Recipe(1 / 255),
    "signed": Recipe(1 / 255, (0.5,), (0.5,)),
    "raw": Recipe(),
}


def chosen_recipe(preprocess: str | None, model: str | None) -> Recipe | None:
    """The recipe that the user named, or else the one beside the model."""
    if preprocess in NAMED:
        return NAMED[preprocess]
    if preprocess is not None:
        if not Path(preprocess).is_file():
            names = ", ".join(NAMED)
            raise InputError(f"--preprocess is {names} or a JSON config file, not {preprocess!r}.")
        if (recipe := _read_config(Path(preprocess))) is None:
            raise InputError(f"{preprocess} is no preprocessor_config.json or timm config.json.")
        return recipe
    paths = (beside(model, name) for name in CONFIG_NAMES)
    return next(filter(None, (_read_config(path) for path in paths if path)), None)


def _read_config(path: Path) -> Recipe | None:
    config = read_json(path)
    try:
        timm = config.get("pretrained_cfg", config)
        if "input_size" in timm and "mean" in timm:
            return _checked(_from_timm(timm))
        if config.keys() & {"image_mean", "do_resize", "do_rescale", "image_processor_type"}:
            return _checked(_from_transformers(config))
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"Cannot follow {path}: {error!r}. Give --preprocess, with --size, --mean and --std."
        ) from None
    return None


def _checked(recipe: Recipe) -> Recipe:
    if recipe.filter not in _FILTERS.values() or not 0 < recipe.zoom < 16:
        raise ValueError(f"the resize is {recipe.filter}, to {recipe.zoom:g} times the crop")
    if {len(recipe.mean), len(recipe.std)} - {1, 3}:
        raise ValueError("the mean and the deviation have one value or three")
    if not all(map(math.isfinite, (recipe.scale, *recipe.mean, *recipe.std))):
        raise ValueError("the scale, mean or deviation is not finite")
    return recipe


def _from_timm(config: Mapping[str, Any]) -> Recipe:
    modes: dict[str, Any] = {"center": "crop", "squash": "squash", "border": "letterbox"}
    size = _sides(config["input_size"][1:])
    return Recipe(
        1 / 255,
        _floats(config["mean"]),
        _floats(config["std"]),
        size,
        modes[config.get("crop_mode") or "center"],
        int(size[0] / (config.get("crop_pct") or 0.875)) / size[0],
        config.get("interpolation", "bicubic"),
    )


def _from_transformers(config: Mapping[str, Any]) -> Recipe:
    """Old configs leave out what their processor's class does by default."""
    kind = (
        config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    ).lower()
    normalises = config.get("do_normalize", "image_mean" in config)
    recipe = Recipe(
        float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1.0,
        _floats(config["image_mean"]) if normalises else (0.0,),
        _floats(config["image_std"]) if normalises else (1.0,),
        filter=_FILTERS[config.get("resample", 3 if kind.startswith(_BICUBIC_BY_DEFAULT) else 2)],
        bgr=bool(config.get("do_flip_channel_order", config.get("do_flip_channels"))),
    )
    if config.get("rescale_offset") or config.get("include_top"):
        raise ValueError("it normalises twice")
    return _with_geometry(recipe, config, kind) if config.get("do_resize", True) else recipe


def _with_geometry(recipe: Recipe, config: Mapping[str, Any], kind: str) -> Recipe:
    size = config.get("size")
    shortest = size.get("shortest_edge") if isinstance(size, dict) else None
    if size is None or (isinstance(size, dict) and "longest_edge" in size):
        return recipe  # The size follows the photo, so the model or --size has to fix one.
    sides = _sides(shortest or size)
    if config.get("crop_pct"):
        crop = _sides(config.get("crop_size") or sides)
        if kind.startswith("convnext") and sides[0] >= _CONVNEXT_STRETCHES_FROM:
            return replace(recipe, size=sides)
        zoom = int(sides[0] / config["crop_pct"]) / crop[0]
        return replace(recipe, size=crop, resize="crop", zoom=zoom)
    if not (config.get("do_center_crop", "crop_size" in config) and config.get("crop_size")):
        return replace(recipe, size=sides, resize="crop" if shortest else "stretch")
    crop = _sides(config["crop_size"])
    keeps_shape = shortest or (isinstance(size, int) and not kind.startswith(("deit", "beit")))
    resize: Any = "crop" if keeps_shape else "squash"
    return replace(recipe, size=crop, resize=resize, zoom=sides[0] / crop[0])


def _sides(size: Any) -> tuple[int, ...]:
    if isinstance(size, dict):
        return int(size["height"]), int(size["width"])
    height, width = size if isinstance(size, list | tuple) else (size, size)
    return int(height), int(width)


def _floats(values: Any) -> tuple[float, ...]:
    return tuple(map(float, values if isinstance(values, list) else [values]))
