"""How photos become a model's input, and the notation that config files share for it."""

from typing import Any

from edgepool.ops.immutable import immutable
from edgepool.ops.rows.framing import Framing

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_UNSIZED = Framing(0, 0)


@immutable
class Recipe:
    """A model sees `(pixel * scale - mean) / std`. The framing's size is used if its own is open.

    `refusal` says why a config's framing cannot be followed. With an open framing, that holds only
    for a model of a fixed size. `in_format_1` is how that config was read for such journals.
    """

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    framing: Framing = _UNSIZED
    bgr: bool = False
    refusal: str | None = None
    in_format_1: "Recipe | None" = None

    @property
    def is_raw(self) -> bool:
        return self.scale == 1 and not any(self.mean) and set(self.std) == {1}

    @property
    def mean_colour(self) -> tuple[int, ...]:
        """The pixel that comes nearest to zero."""
        return tuple(min(max(round(mean / self.scale), 0), 255) for mean in self.mean)


def sides(size: Any) -> tuple[int, int]:
    """Height and width."""
    if isinstance(size, dict):
        return int(size["height"]), int(size["width"])
    height, width = size if isinstance(size, list | tuple) else (size, size)
    return int(height), int(width)


def floats(values: Any) -> tuple[float, ...]:
    return tuple(map(float, values if isinstance(values, list | tuple) else [values]))
