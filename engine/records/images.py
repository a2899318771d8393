"""The images of a request, and what the server and the worker agree on about a model that takes them."""

import math
from typing import NamedTuple

from pydantic import BaseModel

from engine.records.base import Record


class Image(Record, frozen=True):
    """A file, at the size that it was accepted with. Its tokens run through the grid row by row."""

    sha256: str
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class ImageSpan(Record, frozen=True):
    start: int  # among the request's tokens, which have the model's image token here
    image: Image

    @property
    def end(self) -> int:
        return self.start + self.image.tokens


class Images(Record, frozen=True):
    spans: tuple[ImageSpan, ...]  # in order
    files: dict[str, bytes]  # by hash, as they were sent; the journal keeps them apart


class Grid(NamedTuple):
    rows: int
    columns: int


class VisionInfo(BaseModel, frozen=True):
    token_id: int  # stands in for each token of an image
    token_side: int  # pixels
    min_pixels: int
    max_pixels: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def grid(self, height: int, width: int) -> Grid:
        """Qwen's rule: the nearest whole tokens, or else the image is scaled to just within the bounds."""
        side = self.token_side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            return Grid(*(max(1, math.floor(length / shrink / side)) for length in (height, width)))
        if rows * columns * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            return Grid(*(math.ceil(length * growth / side) for length in (height, width)))
        return Grid(rows, columns)


def files_bytes(images: Images | None) -> int:
    return sum(map(len, images.files.values())) if images else 0
