"""What images change about a sequence: which prefixes are equal, and its rotary positions.

In M-RoPE an image's tokens share one position in time, and take their row and column on the other two axes. The text
after an image continues from the larger of those, so it lies at its own position plus an offset.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from engine.records.base import Array
from engine.records.images import Images, ImageSpan


class SequenceImages(NamedTuple):
    """The images of one sequence, with the user who sent them. Their spans count from the sequence's start."""

    spans: Sequence[ImageSpan]
    files: Mapping[str, bytes]
    user: str

    def within(self, first: int, end: int) -> list[ImageSpan]:
        """Returns the images that overlap the positions from `first` up to `end`."""
        return [span for span in self.spans if span.start < end and span.end > first]

    def offset(self, position: int) -> int:
        """Returns how far the rotary position of text at `position` differs from `position`."""
        images = (span.image for span in self.spans if span.end <= position)
        return sum(max(image.rows, image.columns) - image.tokens for image in images)

    def rotary_positions(self, first: int, end: int) -> Array:
        """Returns the positions in time, row and column of the tokens from `first` up to `end`, as [3, tokens]."""
        positions = np.tile(np.arange(first, end) + self.offset(first), (3, 1))
        for span in self.within(first, end):
            image = span.image
            low = max(span.start, first)
            high = min(span.end, end)
            rows, columns = np.divmod(np.arange(low, high) - span.start, image.columns)
            corner = span.start + self.offset(span.start)
            positions[:, low - first : high - first] = corner + np.stack([np.zeros_like(rows), rows, columns])
            positions[:, high - first :] += max(image.rows, image.columns) - image.tokens
        return positions


def by_sequence(images: Images | None, ends: Sequence[int], user: str) -> list[SequenceImages | None]:
    """Splits a request's images among its sequences, which lie end to end and stop at `ends`."""
    if images is None:
        return [None] * len(ends)
    spans: list[list[ImageSpan]] = [[] for _ in ends]
    owners = np.searchsorted(ends, [span.start for span in images.spans], "right").tolist()
    for span, owner in zip(images.spans, owners, strict=True):
        spans[owner].append(ImageSpan(span.start - (ends[owner - 1] if owner else 0), span.image))
    return [SequenceImages(own, images.files, user) if own else None for own in spans]


def content_ids(tokens: Array, images: Images | None) -> Array:
    """Returns the ids by which prefixes are compared.

    They are the tokens, except that an image's tokens become negative numbers drawn from its hash.
    """
    ids = tokens.astype(np.int64)
    for span in images.spans if images else ():
        image = span.image
        drawn = hashlib.shake_128(f"{image.sha256} {image.rows} {image.columns}".encode()).digest(8 * image.tokens)
        ids[span.start : span.end] = np.frombuffer(drawn, np.int64) | np.iinfo(np.int64).min
    return ids
