"""Photos for tests."""

import struct

import numpy as np
from PIL import Image, ImageCms


def scene(width=96, height=64, seed=0):
    """Smooth, and unlike itself under any turn."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def grainy(width, height, seed=0):
    """With noise, so that its JPEG is as large as a camera's."""
    noise = np.random.default_rng(seed).integers(-12, 13, (height, width, 1), np.int16)
    return Image.fromarray((scene(width, height, seed) + noise).clip(0, 255).astype(np.uint8))


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """An ICC profile under which the first channel is sRGB's blue, and the last its red."""
    profile = bytearray(srgb_profile())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    struct.pack_into("4s", profile, red, b"bXYZ")
    struct.pack_into("4s", profile, blue, b"rXYZ")
    return bytes(profile)
