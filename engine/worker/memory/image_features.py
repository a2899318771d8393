"""Caches the vision tower's features of recent images, and makes a forward pass's image inputs from them.

Features do not depend on any adapter, so an image is encoded once for all its samples and for training. Each user's
features are kept apart, since a quick answer would tell one user that another has sent the same image.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.records.errors import UserError
from engine.records.images import AcceptedImage, Images
from engine.worker.batch.images import SequenceImages
from engine.worker.batch.packed import Embeddings
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model


class ImageInputs(NamedTuple):
    """The fields of `PackedBatch` that images determine."""

    embeddings: Embeddings | None = None
    rotary_positions: Array | None = None
    rotary_offsets: Array | None = None


class ImageFeatures:
    """The cache of encoded images, which is a consumer of the memory budget."""

    def __init__(self, model: Model, plan: MemoryPlan, budget: MemoryBudget) -> None:
        self._tower = model.tower
        self._device = model.device
        self._plan = plan
        self._budget = budget
        # The keys are a user and an image, least recently used first.
        self._features: dict[tuple[str, AcceptedImage], Tensor] = {}
        self.device_bytes = 0

    def refusal(self, images: Images | None) -> UserError | None:
        """Returns the error to answer with if this worker cannot encode these images."""
        if images is None:
            return None
        if self._tower is None:
            return UserError("this model is served without its vision tower, so it takes only text; the log says why")
        largest, limit = max(span.image.tokens for span in images.spans), self._plan.largest_image
        if largest > limit:
            return UserError(
                f"an image has {largest} tokens, but the server's memory can encode {limit}: scale it down"
            )
        return None

    def inputs(
        self, images: Sequence[SequenceImages | None], firsts: Array, lengths: Array, up_to: Cost
    ) -> ImageInputs:
        """Returns a batch's image inputs, given the images of each span's sequence.

        Making room for them can move pages of the KV cache, so page addresses must be looked up after this call.
        """
        if not any(images):
            return ImageInputs()
        starts = np.cumsum(lengths) - lengths
        spans = zip(images, starts.tolist(), firsts.tolist(), (firsts + lengths).tolist(), strict=True)
        with_images = [(own, row, first, end) for own, row, first, end in spans if own]
        # A piece is the part of one image that lies in this batch, with the shift from its positions to batch rows.
        pieces = [
            (span, own, row - first, range(max(span.start, first), min(span.end, end)))
            for own, row, first, end in with_images
            for span in own.within(first, end)
        ]
        if not pieces:
            return ImageInputs(rotary_offsets=self.offsets(images, firsts))

        assert self._tower
        rows = np.concatenate([np.arange(part.start, part.stop) + shift for _, _, shift, part in pieces])
        size_bytes = len(rows) * self._tower.feature_bytes
        self._budget.make_room(size_bytes - self._plan.training_floor_bytes, up_to)
        shape = self._tower.levels, len(rows), self._tower.width
        values = torch.empty(shape, dtype=self._device.dtype, device=self._device.where)
        for place, (span, own, _, part) in zip(
            values.split([len(each[-1]) for each in pieces], 1), pieces, strict=True
        ):
            features = self._get(span.image, own, size_bytes, up_to)
            place.copy_(features[:, part.start - span.start : part.stop - span.start])
        positions = np.tile(np.arange(lengths.sum()) + np.repeat(firsts - starts, lengths), (3, 1))
        for own, row, first, end in with_images:
            positions[:, row : row + end - first] = own.rotary_positions(first, end)
        return ImageInputs(Embeddings(self._device.upload(rows), values), positions)

    @staticmethod
    def offsets(images: Sequence[SequenceImages | None], firsts: Array) -> Array | None:
        """Returns how far each span's rotary positions are from its token positions, or None without images."""
        if not any(images):
            return None
        return np.array([own.offset(first) if own else 0 for own, first in zip(images, firsts.tolist(), strict=True)])

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return self.device_bytes if up_to >= Cost.IDLE_PREFIXES else 0

    def reclaim(self, cost: Cost) -> bool:
        if cost is not Cost.IDLE_PREFIXES or not self._features:
            return False
        self.device_bytes -= self._features.pop(next(iter(self._features))).nbytes
        return True

    def _get(self, image: AcceptedImage, sent: SequenceImages, other_bytes: int, up_to: Cost) -> Tensor:
        """Returns the image's features. If it must be encoded, room is made for that and for `other_bytes`."""
        assert self._tower
        if (features := self._features.pop((sent.user, image), None)) is None:
            size_bytes = image.tokens * self._tower.working_bytes + other_bytes
            size_bytes += self._tower.weight_bytes if self._plan.tower_on_host else 0
            self._budget.make_room(size_bytes - self._plan.training_floor_bytes, up_to)
            features = self._tower.encode(image, sent.files[image.sha256])
            self.device_bytes += features.nbytes
            # The newest stays whatever its size, as the rest of its prefill may come in later chunks.
            while self._features and self.device_bytes > self._plan.image_cache_bytes:
                self.reclaim(Cost.IDLE_PREFIXES)
        self._features[sent.user, image] = features
        return features
