"""A backend that resizes photos gives the very pixels that Pillow does."""

import io

import numpy as np
import pytest
from PIL import Image

from edgepool.ops.neon.backend import NeonBackend
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.decode import Decode, with_resizer
from edgepool.ops.rows.framing import Framing
from tests.support.photos import swapped_profile


def noisy_photos(count):
    """Frames, turned frames, and files with and without a colour profile."""
    random = np.random.default_rng(0)
    for number in range(count):
        sides = np.exp(random.uniform(0, 6, 2)).astype(int)
        pixels = random.integers(0, 256, (*sides, 3), np.uint8)
        profile = swapped_profile() if number % 4 == 3 else None
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", icc_profile=profile)
        yield [pixels, np.rot90(pixels), file.getvalue(), file.getvalue()][number % 4]


@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    ("resize", "zoom", "channels"),
    [("stretch", 1, "RGB"), ("crop", 1.15, "BGR"), ("letterbox", 1, "RGB"), ("crop", 1, "L")],
)
def test_neon_resizes_as_pillow_does(filter, resize, zoom, channels):
    resizer, calls = NeonBackend(1).resizer, []

    def counted(*arguments):
        calls.append(1)
        return resizer(*arguments)

    batch = Batch(np.arange(80), {"x": list(noisy_photos(80))})
    decode = Decode("x", Framing(29, 43, resize, zoom, filter), channels, to_srgb=True)
    (quick,) = with_resizer([decode], counted)
    np.testing.assert_array_equal(quick.apply(batch).columns["x"], decode.apply(batch).columns["x"])
    assert len(calls) > len(batch) / 2
