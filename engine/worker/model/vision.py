"""Runs the frozen vision tower, which is transformers' own.

It encodes one image at a time, so an image's features have the same bits whatever else is being encoded.
"""

from typing import Any

import numpy as np
import structlog
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForImageTextToText

from engine.base_model import pictures
from engine.base_model.files import reachable_source
from engine.base_model.vision import read_vision
from engine.records.images import AcceptedImage, VisionInfo
from engine.records.launch import WorkerSettings
from engine.system.heartbeat import heartbeat
from engine.worker.device import Device
from engine.worker.model.loading import DeferredTensor, without_warnings
from engine.worker.model.stored import StoredTensors

log = structlog.get_logger()

# cuDNN's attention is left out, because it builds a plan for each new size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# A patch needs this many floats per channel at the peak, since its position and rotation are computed in float32.
_FLOATS_PER_CHANNEL = 12


class VisionTower:
    """Encodes images, and knows how much memory that takes."""

    def __init__(self, module: Any, info: VisionInfo, device: Device) -> None:
        self._module, self._info, self._device = module.eval().requires_grad_(False), info, device
        self._mean, self._std = (torch.tensor(each, device=device.where) for each in (info.mean, info.std))
        # The convolution sees each patch once, so a matmul can replace it, and a matmul needs no plan from cuDNN.
        config = module.config
        patches = module.patch_embed
        patches.forward = lambda x: torch.nn.functional.linear(x, patches.proj.weight.flatten(1), patches.proj.bias)
        self.weight_bytes: int = sum(parameter.nbytes for parameter in module.parameters())
        self.levels = 1 + len(getattr(module, "deepstack_merger_list", ()))
        self.width = config.out_hidden_size
        size = device.dtype.itemsize
        values = patches.proj.weight[0].numel()
        patch_bytes = 4 * (values + _FLOATS_PER_CHANNEL * config.hidden_size) + 2 * size * config.intermediate_size
        # Both sizes are for one token of an image.
        self.feature_bytes = self.levels * self.width * size
        self.working_bytes: int = patch_bytes * config.spatial_merge_size**2 + 2 * self.feature_bytes

    def move_to_host(self) -> None:
        """Keeps the weights in host memory. They are then copied to the device for each image, and dropped after it."""
        for parameter in self._module.parameters():
            parameter.data = torch.empty_like(parameter, device="cpu", pin_memory=True).copy_(parameter)

    @torch.no_grad()
    def encode(self, image: AcceptedImage, content: bytes) -> Tensor:
        """Returns the image's features, as [levels, tokens, hidden].

        The first level is the embeddings. Each further one is added after one of the first layers (DeepStack).
        """
        heartbeat.beat()
        config = self._module.config
        side = self._info.token_side
        upload = self._device.upload
        merge, patch = config.spatial_merge_size, config.patch_size
        pixels = upload(pictures.pixels(content, image.rows * side, image.columns * side))
        values = ((pixels / 255 - self._mean) / self._std).to(self._device.dtype)
        # A token's patches lie side by side, and a still image is a clip that repeats it.
        patches = values.view(image.rows, merge, patch, image.columns, merge, patch, 3).permute(0, 3, 1, 4, 6, 2, 5)
        clip = patches.reshape(-1, 3, 1, patch**2).expand(-1, -1, config.temporal_patch_size, -1).flatten(1)
        grid = upload(np.array([[1, image.rows * merge, image.columns * merge]]))
        where = self._device.where
        weights = {name: each.to(where, non_blocking=True) for name, each in self._module.named_parameters()}
        with sdpa_kernel(_ATTENTION):
            output = torch.func.functional_call(self._module, weights, clip, {"grid_thw": grid, "return_dict": True})
        return torch.stack([output.pooler_output, *(output.get("deepstack_features") or ())])


def tower_bytes(settings: WorkerSettings, config: Any, device: Device) -> int:
    """Returns the size of the vision tower's weights, or 0 if the model takes no images."""
    if not _info(settings, config):
        return 0
    return sum(parameter.numel() for parameter in _skeleton(config).parameters()) * device.dtype.itemsize


def load_tower(settings: WorkerSettings, config: Any, device: Device) -> VisionTower | None:
    """Returns the vision tower, or None if the model takes no images. `config` is the published one.

    A checkpoint that was stripped of its tower still serves text.
    """
    if not (info := _info(settings, config)):
        return None
    tower_class = type(_skeleton(config))
    if settings.random_weights:
        torch.manual_seed(0)
        with device.where:
            return VisionTower(tower_class._from_config(config.vision_config, dtype=device.dtype), info, device)
    stored = StoredTensors.of(settings)
    tensors = {name: DeferredTensor(stored, name, device.where, device.dtype) for name in stored.files}
    # transformers would warn that all of the language model's weights are unexpected.
    with without_warnings():
        module, report = tower_class.from_pretrained(
            None if stored.quantization else reachable_source(settings.base_model, settings.revision),
            state_dict=tensors if stored.quantization else None,
            revision=settings.revision,
            config=config.vision_config,
            dtype=device.dtype,
            device_map={"": device.where},
            use_kernels=False,
            key_mapping={r"^model\.visual\.": ""},
            output_loading_info=True,
        )
    scales = [name for name in report["unexpected_keys"] if name.startswith("blocks.") and "_scale" in name]
    if faults := sorted([*report["missing_keys"], *scales]):
        log.warning("serving without images: the vision tower's weights are missing or unreadable", such_as=faults[0])
        return None
    return VisionTower(module, info, device)


def _info(settings: WorkerSettings, config: Any) -> VisionInfo | None:
    return read_vision(settings.base_model, settings.revision, config.to_dict())


def _skeleton(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config).model.visual
