"""Makes a model take photos. They enter as uint8 NHWC, and the backend normalises them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.graph.real_values import with_real_values
from edgepool.ops.rows.decode import GEOMETRY, Decode
from edgepool.ops.rows.framing import MAX_SIDE, Framing
from edgepool.ops.runtime.survey import survey
from edgepool.options import JobOptions
from edgepool.recipes import detectors
from edgepool.recipes.configs import NAMED, chosen_recipe
from edgepool.recipes.description import Description
from edgepool.recipes.intake import Intake
from edgepool.recipes.photo_recipe import Recipe

PHOTO = "_photo"
_SAMPLE_PHOTO = 640, 480
_CHANNEL_COUNTS = (1, 3)

Layout = Literal["NCHW", "NHWC", "NHW", "CHW", "HWC"]


def takes_photos(graph: FrozenGraph) -> bool:
    return len(graph.inputs) == 1 and _layout(graph.inputs[0]) is not None


def for_photos(graph: FrozenGraph, model: str | None, options: JobOptions) -> Intake:
    """The graph on pixels, the step that makes them, and what one decoded row is."""
    if len(graph.inputs) != 1 or (layout := _layout(graph.inputs[0])) is None:
        inputs = ", ".join(f"{port.name!r} ({port})" for port in graph.inputs)
        raise InputError(
            f"Photos need a model with one input of 1 or 3 channels, but this one takes {inputs}. "
            "Fix other inputs with --constant NAME=VALUE, or give arrays in a .npz."
        )
    dims = dict(zip(layout, graph.inputs[0].dims or (None,) * 4, strict=True))
    recipe, is_own = _recipe(graph, dims, model, options)
    framing = _framing(dims["H"], dims["W"], recipe, options)
    is_grey = dims.get("C", 1) == 1
    decode = Decode(PHOTO, framing, "L" if is_grey else "BGR" if recipe.bgr else "RGB")
    width, height = framing.frame(*_SAMPLE_PHOTO)
    batch = (dims["N"],) if "N" in dims else ()
    sides = (dims["H"], dims["W"]) if framing.is_open else (height, width)
    pixels = Port(PHOTO, "uint8", (*batch, *sides, len(decode.channels)))
    graph = _on_pixels(graph, pixels, layout, recipe, is_named=options.preprocess is not None)
    rows = {PHOTO: TensorInfo(np.dtype(np.uint8), (height, width, len(decode.channels)))}
    if options.geometry:
        passing = Port(GEOMETRY, "float32", (*batch, 6))
        graph = replace(graph, inputs=(*graph.inputs, passing), outputs=(*graph.outputs, passing))
        rows[GEOMETRY] = TensorInfo(np.dtype(np.float32), (6,))
    steps = (replace(decode, geometry=options.geometry, to_srgb=True),)
    is_revised = "N" not in dims or _is_revised(dims, recipe, framing, options)
    revisions: tuple[str, ...] = ("photo framing",) if is_revised else ()
    if is_own and not recipe.is_raw:
        revisions += ("scaling from metadata",)
    return Intake(graph, rows, steps, revisions=revisions)


def _layout(port: Port) -> Layout | None:
    dims = (None,) * 4 if port.dims is None else port.dims
    if len(dims) == 3:
        return _layout_of_three(dims)
    if len(dims) != 4:
        return None
    first, last = dims[1] in _CHANNEL_COUNTS, dims[3] in _CHANNEL_COUNTS
    if last and (not first or (dims[1], dims[3]) == (1, 3)):
        return "NHWC"
    return "NCHW" if first or not isinstance(dims[1], int) else None


def _layout_of_three(dims: Sequence[object]) -> Layout | None:
    """A grey photo with a batch axis, or any photo without one."""
    first, middle, last = (n if isinstance(n, int) else 0 for n in dims)
    if min(middle, last) > 3:
        return "CHW" if first == 3 else "NHW"
    if last in _CHANNEL_COUNTS and (min(first, middle) > 3 or (first, middle, last) == (0, 0, 3)):
        return "HWC"
    return "CHW" if (first, middle, last) == (3, 0, 0) else None


def _recipe(
    graph: FrozenGraph, dims: Mapping[str, object], model: str | None, options: JobOptions
) -> tuple[Recipe, bool]:
    """The recipe with the options applied, and whether it comes from the model's own file."""
    port, description = graph.inputs[0], Description(model)
    family = _family_recipe(graph, dims, description, options) if options.detect else None
    # A config beside a detector that needs none is another model's, such as that of --then.
    needs_none = options.detect and (family or description.scaling or port.dtype == "uint8")
    chosen = chosen_recipe(options.preprocess, None if needs_none else model)
    if chosen is None and (options.mean or options.std):
        chosen = NAMED["unit"]
    recipe = chosen or _own_recipe(port, description, family)
    is_from_config = recipe.in_format_1 is not None
    if (options.detect or options.masks) and not is_from_config:
        usual = family or NAMED["raw"]  # Neither crops any of the photo.
        recipe = replace(recipe, framing=usual.framing, bgr=usual.bgr and recipe.is_raw)
    recipe = _with_options(recipe, options)
    if not (isinstance(dims["H"], int) or recipe.framing.height) and (size := description.size):
        recipe = replace(recipe, framing=replace(recipe.framing, height=size[0], width=size[1]))
    return recipe, chosen is None


def _family_recipe(
    graph: FrozenGraph, dims: Mapping[str, object], description: Description, options: JobOptions
) -> Recipe | None:
    """How every detector with such outputs takes photos, if they agree."""
    if description.ultralytics:
        return detectors.ultralytics_recipe(description)
    port = graph.inputs[0]
    usual = {"N": 1, "C": 3, **dict(zip("HW", (options.size or _SAMPLE_PHOTO) * 2, strict=False))}
    sizes = {axis: n if isinstance(n, int) else usual[axis] for axis, n in dims.items()}
    given = TensorInfo(np.dtype(port.dtype or "float32"), tuple(sizes.values()))
    tensors, frame = survey(graph, {port.name: given}).tensors, (sizes["W"], sizes["H"])
    return detectors.recognised(graph, tensors, frame, description, options).recipe


def _own_recipe(port: Port, description: Description, family: Recipe | None) -> Recipe:
    """By the model's metadata. As in TFLite's task library, a uint8 model takes plain pixels."""
    if port.dtype == "uint8" or (port.dtype == "int8" and _is_offset(port, description)):
        return NAMED["raw"]
    if not description.scaling:
        if family:
            return family
        raise InputError(
            f"The model takes {port}, and does not say how pixels are scaled. A guess would give "
            "wrong answers, so give --preprocess imagenet, unit (0 to 1), signed (-1 to 1) or raw "
            "(0 to 255), or put the publisher's preprocessor_config.json beside the model."
        )
    mean, std = (tuple(x / 255 for x in part) for part in description.scaling)
    recipe = Recipe(1 / 255, mean, std)
    if not description.ultralytics:
        return recipe
    classifies = description.ultralytics.get("task") == "classify"
    return replace(recipe, framing=Framing(0, 0, "crop" if classifies else "letterbox"))


def _is_offset(port: Port, description: Description) -> bool:
    """Whether an int8 input is the pixel less 128, to within a level, for all that is known."""
    if not (description.scaling and port.quantisation):
        return True
    (mean, std), (scale, zero) = description.scaling, port.quantisation.arrays()
    ends = np.array([[0], [255]])
    return bool(np.abs((ends - mean) / std / scale + zero - (ends - 128)).max() < 1.5)


def _with_options(recipe: Recipe, options: JobOptions) -> Recipe:
    if options.bgr and not recipe.bgr:
        recipe = replace(recipe, bgr=True, mean=recipe.mean[::-1], std=recipe.std[::-1])
    if options.resize:
        own = recipe.framing
        if (options.resize, own.resize) != ("crop", "crop"):
            zoom = own.zoom if options.resize == own.resize and own.anchor != "corner" else 1.0
            own = Framing(own.height, own.width, options.resize, zoom, own.filter)
        recipe = replace(recipe, framing=own, refusal=None)
    given = (options.mean or ()) + (options.std or ())
    if given and max(given) > 1:  # Only grey levels are so large.
        recipe = replace(recipe, scale=1.0, mean=(0.0,), std=(1.0,))
    recipe = replace(recipe, mean=options.mean or recipe.mean, std=options.std or recipe.std)
    if not (np.isfinite(recipe.mean + recipe.std).all() and min(recipe.std) > 0):
        raise InputError("The mean must be finite, and the deviation above 0.")
    return recipe


def _framing(height: object, width: object, recipe: Recipe, options: JobOptions) -> Framing:
    """The recipe's framing, at the size that the model or `--size` fixes."""
    framing = recipe.framing
    is_fixed = isinstance(height, int) or isinstance(width, int) or options.size
    if recipe.refusal and (is_fixed or not framing.is_open):
        raise InputError(
            f"{recipe.refusal} To frame photos yourself and keep its mean and deviation, "
            "give --resize stretch, crop or letterbox."
        )
    if framing.is_open:
        if not is_fixed:
            return framing
        framing = Framing(0, 0, filter=framing.filter)
    usual = (224, 224) if options.preprocess == "imagenet" else (framing.height, framing.width)
    sides = []
    for own, asked in zip((height, width), (options.size or usual) * 2, strict=False):
        if isinstance(own, int) and options.size and own != asked:
            raise InputError(f"The model takes photos of {height}x{width} only. Leave out --size.")
        sides.append(own if isinstance(own, int) else asked)
    if not 0 < min(sides) <= max(sides) <= MAX_SIDE:
        raise InputError(
            f"The model leaves the photo's size open. Give --size HEIGHTxWIDTH, up to {MAX_SIDE}."
        )
    return replace(framing, height=sides[0], width=sides[1])


def _is_revised(
    dims: Mapping[str, object], recipe: Recipe, framing: Framing, options: JobOptions
) -> bool:
    """Whether the config now gives other pixels than a journal of format 1 was made from.

    Rounding is left out. It moves only photos of some sizes, and the source picks those.
    """
    if recipe.in_format_1 is None:
        return False
    old = _with_options(recipe.in_format_1, options)
    try:
        old_framing = _framing(dims["H"], dims["W"], old, options)
    except InputError:
        return True
    is_same_scale = replace(recipe, framing=old.framing, refusal=None, in_format_1=None) == old
    return not is_same_scale or old_framing != framing.with_plain_rounding()


def _on_pixels(
    graph: FrozenGraph, pixels: Port, layout: Layout, recipe: Recipe, is_named: bool
) -> FrozenGraph:
    """An 8-bit model takes pixels as they are, unless a recipe gives them real values.

    For int8, so does a raw one that the user named.
    """
    own = graph.inputs[0]
    as_stored = recipe.is_raw and (own.dtype == "uint8" or (own.dtype == "int8" and not is_named))
    given = np.dtype(own.dtype if as_stored else np.float32)
    graph = with_real_values(graph, {own.name: given})
    port = graph.inputs[0]
    dtype = np.dtype(port.dtype or given)
    if dtype.kind != "f" and not (recipe.is_raw and (as_stored or dtype.itemsize > 1)):
        raise InputError(
            f"The model takes {port} with no scale of its own. Leave out --preprocess, --mean "
            "and --std, and it gets the pixels as they are."
        )
    builder = GraphBuilder([*graph.constants, *(x for node in graph.nodes for x in node.outputs)])
    x = builder.input(pixels)
    if as_stored and dtype == np.int8:
        recipe = replace(recipe, mean=(128.0,))
    if not recipe.is_raw:
        x = _normalised(builder, x, recipe, is_grey=(pixels.dims or ())[-1] == 1)
    (x,) = builder.add(layers.Cast(dtype.name), [x], "photo.type")
    if layout.endswith("CHW"):
        order = (0, 3, 1, 2) if layout == "NCHW" else (2, 0, 1)
        (x,) = builder.add(layers.Transpose(order), [x], "photo.layout")
    elif layout == "NHW":
        (x,) = builder.add(layers.Squeeze(), [x, np.array([3])], "photo.layout")
    builder.rename(x, port.name, fresh=True)
    before = builder.graph([])
    constants = {**before.constants, **graph.constants}
    return replace(graph, inputs=(pixels,), nodes=before.nodes + graph.nodes, constants=constants)


def _normalised(builder: GraphBuilder, x: str, recipe: Recipe, is_grey: bool) -> str:
    mean, std = np.array(recipe.mean), np.array(recipe.std)
    if is_grey:
        mean, std = mean.mean(keepdims=True), std.mean(keepdims=True)
    (x,) = builder.add(layers.Cast("float32"), [x], "photo.real")
    factor, term = (recipe.scale / std).astype(np.float32), (-mean / std).astype(np.float32)
    (x,) = builder.add(layers.ElementwiseBinary("Mul"), [x, factor], "photo.scale")
    if term.any():
        (x,) = builder.add(layers.ElementwiseBinary("Add"), [x, term], "photo.shift")
    return x
