"""Turns an image file into the picture that a viewer shows. The server's check decodes as the worker does."""

import io
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps

from engine.records.base import Array

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")

_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap height and width

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # the API has a limit of its own


def open_file(content: bytes) -> Image.Image:
    """Reads only the header."""
    return Image.open(io.BytesIO(content), formats=FORMATS)


def checked_size(image: Image.Image) -> tuple[int, int]:
    """Upright height and width. Decodes the whole file, a JPEG at an eighth of its size, to find any damage."""
    width, height = image.size
    is_turned = image.getexif().get(ExifTags.Base.Orientation) in _TURNED
    image.draft(None, (1, 1))
    _as_shown(image)
    return (width, height) if is_turned else (height, width)


def pixels(content: bytes, height: int, width: int) -> Array:
    """uint8 [height, width, 3]"""
    return np.array(_as_shown(open_file(content)).resize((width, height), Image.Resampling.BICUBIC))


def _as_shown(image: Image.Image) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent."""
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I;16":  # converting would clip it, not scale it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
