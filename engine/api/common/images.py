"""Checks the images of one request. Each file is decoded here, so that a damaged one never reaches a worker."""

import base64
import hashlib
import math
from collections.abc import Callable
from typing import TypeVar

import anyio
from PIL import UnidentifiedImageError
from PIL.Image import DecompressionBombError

from engine.api.common.checks import check_at_most
from engine.base_model import pictures
from engine.records.errors import ContextLengthError, UserError
from engine.records.images import AcceptedImage, Images, ImageSpan, VisionInfo
from engine.records.launch import ModelInfo

T = TypeVar("T")

# A file of a few kilobytes can hold any number of pixels.
MAX_PIXELS = 128_000_000
MAX_REQUEST_PIXELS = 1_000_000_000
MAX_FILES = 16384
# The model's own image processor has the same limit.
MAX_ASPECT_RATIO = 200

ONLY_INLINE = "send text, or an image's own bytes; the server fetches no URL and reads no path"

# Few images are decoded at once, because each decoder may hold a whole picture in memory.
DECODERS = anyio.CapacityLimiter(4)


async def run_check(check: Callable[[], T], *, is_slow: bool) -> T:
    """Returns the result of a request's check, which runs in a thread if it is slow, as one of images is.

    A slow check would hold up everyone else's requests, whereas a quick one is not worth the trip to a thread.
    """
    return await anyio.to_thread.run_sync(check, limiter=DECODERS) if is_slow else check()


def from_base64(text: str, field: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise UserError(f"{field} is not valid base64: {error}") from None


def vision_of(model: ModelInfo, field: str) -> VisionInfo:
    if model.vision is None:
        raise UserError(
            f"{field} is an image, but {model.name} takes only text: images need a model of the Qwen3.5 or Qwen3-VL "
            "family, with its preprocessor_config.json"
        )
    return model.vision


class ImageReader:
    """Checks and collects the images of one request. A file that occurs several times is decoded once."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._spans: list[ImageSpan] = []
        self._seen: dict[bytes, AcceptedImage] = {}
        self._pixels = 0
        # This is where the present sequence starts among all of the request's tokens.
        self.sequence_start = 0

    @property
    def images(self) -> Images | None:
        files = {image.sha256: content for content, image in self._seen.items()}
        return Images(tuple(self._spans), files) if files else None

    def add(self, content: bytes, field: str, position: int, expected_tokens: int | None = None) -> list[int]:
        """Adds an image at `position` in its sequence, and returns the placeholder tokens that stand for it."""
        vision = vision_of(self._model, field)
        context_length = self._model.context_length
        if (image := self._seen.get(content)) is None:
            check_at_most(len(self._seen) + 1, MAX_FILES, "the number of different images", "in one request")
            grid = vision.grid(*self._checked_size(content, field))
            image = self._seen[content] = AcceptedImage(hashlib.sha256(content).hexdigest(), *grid)
        if expected_tokens not in (None, image.tokens):
            raise UserError(
                f"{field}.expected_tokens is {expected_tokens}, but this image has {image.tokens} tokens "
                f"({image.rows} rows of {image.columns}): count them with the image processor of {self._model.name}"
            )
        if position + image.tokens > context_length:
            cause = f"{field} is an image of {image.tokens} tokens from position {position} on, which does not fit"
            raise ContextLengthError(f"{cause}: scale it down", context_length)
        self._spans.append(ImageSpan(self.sequence_start + position, image))
        return [vision.token_id] * image.tokens

    def _checked_size(self, content: bytes, field: str) -> tuple[int, int]:
        try:
            with pictures.open_file(content) as picture:
                self._check_header(picture.size, field)
                return pictures.checked_size(picture)
        except UserError:
            raise
        except DecompressionBombError:
            raise UserError(f"{field} has over {MAX_PIXELS:,} pixels, the most for an image: scale it down") from None
        except UnidentifiedImageError:
            raise UserError(f"{field} is damaged, or in none of the formats {', '.join(pictures.FORMATS)}") from None
        except Exception as error:
            # Decoders raise many kinds of error for a damaged file.
            raise UserError(f"{field} is a damaged image: {str(error)[:200]}") from error

    def _check_header(self, size: tuple[int, int], field: str) -> None:
        described = f"{field} has {size[0]} by {size[1]} pixels"
        if math.prod(size) > MAX_PIXELS:
            raise UserError(f"{described}, and an image may have {MAX_PIXELS:,}: scale it down")
        if max(size) > MAX_ASPECT_RATIO * min(size):
            raise UserError(f"{described}, but one side may be at most {MAX_ASPECT_RATIO} times the other")
        self._pixels += math.prod(size)
        check_at_most(self._pixels, MAX_REQUEST_PIXELS, "the number of pixels in the request's images", "send fewer")
