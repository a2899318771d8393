"""Decodes an image file into the picture that a viewer would show. The server and the worker decode it alike."""

import io
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps

from engine.records.base import Array

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")

# These EXIF orientations swap height and width.
_TURNED = (5, 6, 7, 8)

# The API limits the size of images itself.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_file(content: bytes) -> Image.Image:
    """Opens an image, and reads only its header."""
    return Image.open(io.BytesIO(content), formats=FORMATS)


def checked_size(image: Image.Image) -> tuple[int, int]:
    """Returns the upright height and width.

    It decodes the whole file to find any damage, though a JPEG only at an eighth of its size.
    """
    width, height = image.size
    is_turned = image.getexif().get(ExifTags.Base.Orientation) in _TURNED
    image.draft(None, (1, 1))
    _as_shown(image)
    return (width, height) if is_turned else (height, width)


def pixels(content: bytes, height: int, width: int) -> Array:
    """Returns the picture, resized, as uint8 of shape [height, width, 3]."""
    return np.array(_as_shown(open_file(content)).resize((width, height), Image.Resampling.BICUBIC))


def _as_shown(image: Image.Image) -> Image.Image:
    """Returns the image upright, in RGB, and on white where it is transparent."""
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    # PIL's own conversion would clip 16-bit values instead of scaling them.
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
