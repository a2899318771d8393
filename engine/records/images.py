"""These records describe a request's images, and how a model turns an image into tokens."""

import math
from typing import NamedTuple

from pydantic import BaseModel

from engine.records.base import Record


class AcceptedImage(Record, frozen=True, tag="Image"):
    """An image file, with the grid of tokens that it was accepted with. Its tokens run through the grid row by row.

    Journals and rollouts store it under the tag `Image`.
    """

    sha256: str
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class ImageSpan(Record, frozen=True):
    """The place of an image among a request's tokens, which hold the model's image token from `start` to `end`."""

    start: int
    image: AcceptedImage

    @property
    def end(self) -> int:
        return self.start + self.image.tokens


class Images(Record, frozen=True):
    """A request's image spans in order, and their files by hash, as they were sent.

    The journal keeps the files apart.
    """

    spans: tuple[ImageSpan, ...]
    files: dict[str, bytes]


class Grid(NamedTuple):
    rows: int
    columns: int


class VisionInfo(BaseModel, frozen=True):
    # This token stands in for each token of an image.
    token_id: int
    # One token covers a square of this many pixels a side.
    token_side: int
    min_pixels: int
    max_pixels: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def grid(self, height: int, width: int) -> Grid:
        """Returns an image's grid by Qwen's rule: the nearest whole tokens, or else a scale just within the bounds."""
        side = self.token_side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            return Grid(max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side)))
        if rows * columns * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            return Grid(math.ceil(height * growth / side), math.ceil(width * growth / side))
        return Grid(rows, columns)


def files_bytes(images: Images | None) -> int:
    return sum(map(len, images.files.values())) if images else 0
