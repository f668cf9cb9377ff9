"""Makes a model take photos. They enter as uint8 NHWC, and the backend normalises them."""

from dataclasses import replace
from typing import Literal

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.graph.real_values import with_real_values
from edgepool.ops.rows.decode import GEOMETRY, Decode, Framing
from edgepool.options import JobOptions
from edgepool.recipes.configs import NAMED, Recipe, chosen_recipe
from edgepool.recipes.intake import Intake

PHOTO = "_photo"
MAX_SIDE = 8192
_CHANNEL_COUNTS = (1, 3)

Layout = Literal["NCHW", "NHWC", "NHW"]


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
    port = graph.inputs[0]
    dims = dict(zip(layout, port.dims or (None,) * 4, strict=True))
    recipe = _recipe(port, model, options)
    height, width = _size(dims["H"], dims["W"], recipe, options)
    framing = Framing(height, width, recipe.resize, recipe.zoom, recipe.filter)
    is_grey = dims.get("C", 1) == 1
    decode = Decode(PHOTO, framing, "L" if is_grey else "BGR" if recipe.bgr else "RGB")
    pixels = Port(PHOTO, "uint8", (dims["N"], height, width, len(decode.channels)))
    graph = _on_pixels(graph, pixels, layout, recipe, has_recipe=_is_chosen(recipe, options))
    rows = {PHOTO: TensorInfo(np.dtype(np.uint8), (height, width, len(decode.channels)))}
    if options.geometry:
        passing = Port(GEOMETRY, "float32", (dims["N"], 6))
        graph = replace(graph, inputs=(*graph.inputs, passing), outputs=(*graph.outputs, passing))
        rows[GEOMETRY] = TensorInfo(np.dtype(np.float32), (6,))
    return Intake(graph, rows, (replace(decode, geometry=options.geometry),))


def _layout(port: Port) -> Layout | None:
    dims = (None,) * 4 if port.dims is None else port.dims
    if len(dims) == 3:
        return "NHW" if all(isinstance(n, int) and n > 3 for n in dims[1:]) else None
    if len(dims) != 4:
        return None
    first, last = dims[1] in _CHANNEL_COUNTS, dims[3] in _CHANNEL_COUNTS
    if last and (not first or (dims[1], dims[3]) == (1, 3)):
        return "NHWC"
    return "NCHW" if first or not isinstance(dims[1], int) else None


def _recipe(port: Port, model: str | None, options: JobOptions) -> Recipe:
    recipe = chosen_recipe(options.preprocess, model)
    if recipe is None and (options.mean or options.std):
        recipe = NAMED["unit"]
    if recipe is None and port.dtype not in ("uint8", "int8"):
        raise InputError(
            f"The model takes {port}, and does not say how pixels are scaled. A guess would give "
            "wrong answers, so give --preprocess imagenet, unit (0 to 1), signed (-1 to 1) or raw "
            "(0 to 255), or put the publisher's preprocessor_config.json beside the model."
        )
    return _with_options(recipe or NAMED["raw"], options)


def _is_chosen(recipe: Recipe, options: JobOptions) -> bool:
    return options.preprocess is not None or not recipe.is_raw


def _with_options(recipe: Recipe, options: JobOptions) -> Recipe:
    if options.bgr and not recipe.bgr:
        recipe = replace(recipe, bgr=True, mean=recipe.mean[::-1], std=recipe.std[::-1])
    if options.resize not in (None, recipe.resize):
        recipe = replace(recipe, resize=options.resize, zoom=1.0)
    given = (options.mean or ()) + (options.std or ())
    if given and max(given) > 1:  # Only grey levels are so large.
        recipe = replace(recipe, scale=1.0, mean=(0.0,), std=(1.0,))
    recipe = replace(recipe, mean=options.mean or recipe.mean, std=options.std or recipe.std)
    if not (np.isfinite(recipe.mean + recipe.std).all() and min(recipe.std) > 0):
        raise InputError("The mean must be finite, and the deviation above 0.")
    return recipe


def _size(height: object, width: object, recipe: Recipe, options: JobOptions) -> tuple[int, int]:
    usual = (224,) if options.preprocess == "imagenet" else ()
    wanted = (options.size or recipe.size or usual) * 2
    sides = []
    for own, asked in zip((height, width), wanted or (0, 0), strict=False):
        if isinstance(own, int) and options.size and own != asked:
            raise InputError(f"The model takes photos of {height}x{width} only. Leave out --size.")
        sides.append(own if isinstance(own, int) else asked)
    if not 0 < min(sides) <= max(sides) <= MAX_SIDE:
        raise InputError(
            f"The model leaves the photo's size open. Give --size HEIGHTxWIDTH, up to {MAX_SIDE}."
        )
    return sides[0], sides[1]


def _on_pixels(
    graph: FrozenGraph, pixels: Port, layout: Layout, recipe: Recipe, has_recipe: bool
) -> FrozenGraph:
    """An 8-bit model takes pixels as they are, unless a recipe gives them real values."""
    own = graph.inputs[0]
    as_stored = recipe.is_raw and (own.dtype == "uint8" or (own.dtype == "int8" and not has_recipe))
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
    if layout == "NCHW":
        (x,) = builder.add(layers.Transpose((0, 3, 1, 2)), [x], "photo.layout")
    elif layout == "NHW":
        (x,) = builder.add(layers.Squeeze(), [x, np.array([3])], "photo.layout")
    builder.rename(x, port.name, fresh=True)
    before = builder.graph([])
    constants = {**before.constants, **graph.constants}
    return FrozenGraph((pixels,), graph.outputs, before.nodes + graph.nodes, constants)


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
