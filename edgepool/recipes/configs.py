"""How a model wants its photos: the named recipes, and the publishers' config files."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgepool.hub import beside
from edgepool.inputs.text_files import read_json
from edgepool.ops.errors import InputError
from edgepool.ops.rows.framing import Framing
from edgepool.recipes import configs_in_format_1, processors
from edgepool.recipes.photo_recipe import FILTERS, IMAGENET, Recipe, floats, sides

CONFIG_NAMES = ("preprocessor_config.json", "config.json")
NAMED = {
    "imagenet": Recipe(1 / 255, *IMAGENET, Framing(0, 0, "crop", 256 / 224)),
    "unit": Recipe(1 / 255),
    "signed": Recipe(1 / 255, (0.5,), (0.5,)),
    "raw": Recipe(),
}
_MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError, ArithmeticError)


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
    config, old = read_json(path), Recipe(math.nan)  # It equals no recipe.
    try:
        timm = config.get("pretrained_cfg", config)
        if "input_size" in timm and "mean" in timm:
            recipe = _from_timm(timm)
            old = configs_in_format_1.from_timm(recipe)
        elif config.keys() & processors.TELLING_KEYS:
            recipe = processors.from_transformers(config)
            with contextlib.suppress(*_MALFORMED):
                old = configs_in_format_1.from_transformers(config)
        else:
            return None
        _check(recipe)
    except _MALFORMED as error:
        raise InputError(
            f"Cannot follow {path}: {error!r}. Give --preprocess, with --size, --mean and --std."
        ) from None
    refusal = recipe.refusal and f"Cannot follow {path}: {recipe.refusal}."
    return replace(recipe, refusal=refusal, in_format_1=old)


def _check(recipe: Recipe) -> None:
    framing = recipe.framing
    if framing.filter not in FILTERS.values() or not 0 < framing.zoom < 16:
        raise ValueError(f"the resize is {framing.filter}, to {framing.zoom:g} times the crop")
    if min(framing.shortest, framing.longest, framing.multiple - 1) < 0:
        raise ValueError("a size is negative")
    if {len(recipe.mean), len(recipe.std)} - {1, 3}:
        raise ValueError("the mean and the deviation have one value or three")
    if not all(map(math.isfinite, (recipe.scale, *recipe.mean, *recipe.std))):
        raise ValueError("the scale, mean or deviation is not finite")


def _from_timm(config: Mapping[str, Any]) -> Recipe:
    """timm's transform for evaluation. Its other keys describe the model, or its training."""
    height, width = sides(config["input_size"][1:])
    zoom = int(height / (config.get("crop_pct") or 0.875)) / height
    framing = Framing(height, width, "crop", zoom, config.get("interpolation", "bicubic"))
    framing = replace(framing, anchor="even_centre")
    recipe = Recipe(1 / 255, floats(config["mean"]), floats(config["std"]), framing)
    match config.get("crop_mode") or "center":
        case "center":
            framing = replace(framing, rounding="down" if height == width else "nearest")
        case "squash":
            framing = replace(framing, resize="squash")
        case "border":
            framing = replace(framing, resize="letterbox", fill=recipe.mean_colour)
        case mode:
            return replace(recipe, refusal=f"'crop_mode' is {mode!r}")
    return replace(recipe, framing=framing)
