"""The frozen vision tower, which is transformers' own. It encodes one image at a time, so that an image's features
have the same bits whatever else is encoded."""

from functools import partial
from typing import Any

import numpy as np
import structlog
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForImageTextToText

from engine.base_model import pictures
from engine.base_model.vision import read_vision
from engine.records.images import Image, VisionInfo
from engine.records.launch import WorkerSettings
from engine.system.heartbeat import heartbeat
from engine.worker.device import Device
from engine.worker.model.quiet import without_warnings

log = structlog.get_logger()

# Not cuDNN's, which would build a plan for each new size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FLOATS_PER_CHANNEL = 12  # at the peak: a patch's position is interpolated, and its heads rotated, in float32


class VisionTower:
    def __init__(self, module: Any, info: VisionInfo, device: Device) -> None:
        self._module, self._info, self._device = module.eval().requires_grad_(False), info, device
        self._mean, self._std = (torch.tensor(each, device=device.where) for each in (info.mean, info.std))
        # Its convolution sees each patch once, so it is a product, and that needs no plan either.
        patches, config = module.patch_embed, module.config
        patches.forward = partial(
            torch.nn.functional.linear, weight=patches.proj.weight.flatten(1), bias=patches.proj.bias
        )
        self.levels, self.width = 1 + len(getattr(module, "deepstack_merger_list", ())), config.out_hidden_size
        size, values = device.dtype.itemsize, patches.proj.weight[0].numel()
        patch_bytes = 4 * (values + _FLOATS_PER_CHANNEL * config.hidden_size) + 2 * size * config.intermediate_size
        # For each token of an image.
        self.feature_bytes = self.levels * self.width * size
        self.working_bytes: int = patch_bytes * config.spatial_merge_size**2 + 2 * self.feature_bytes

    @torch.no_grad()
    def encode(self, image: Image, content: bytes) -> Tensor:
        """[levels, tokens, hidden]: the embeddings, then what is added after each of the first layers (DeepStack)."""
        heartbeat.beat()
        config, side, upload = self._module.config, self._info.token_side, self._device.upload
        merge, patch = config.spatial_merge_size, config.patch_size
        pixels = upload(pictures.pixels(content, image.rows * side, image.columns * side))
        values = ((pixels / 255 - self._mean) / self._std).to(self._device.dtype)
        # A token's patches lie side by side, and a still image is a clip that repeats it.
        patches = values.view(image.rows, merge, patch, image.columns, merge, patch, 3).permute(0, 3, 1, 4, 6, 2, 5)
        clip = patches.reshape(-1, 3, 1, patch**2).expand(-1, -1, config.temporal_patch_size, -1).flatten(1)
        grid = upload(np.array([[1, image.rows * merge, image.columns * merge]]))
        with sdpa_kernel(_ATTENTION):
            output = self._module(clip, grid_thw=grid, return_dict=True)
        return torch.stack([output.pooler_output, *(output.get("deepstack_features") or ())])


def tower_bytes(settings: WorkerSettings, config: Any, device: Device) -> int:
    if not _info(settings, config):
        return 0
    return sum(parameter.numel() for parameter in _skeleton(config).parameters()) * device.dtype.itemsize


def load_tower(settings: WorkerSettings, config: Any, device: Device) -> VisionTower | None:
    """`config` is the published one. A checkpoint that was stripped of its tower still serves text."""
    if not (info := _info(settings, config)):
        return None
    tower_class = type(_skeleton(config))
    if settings.random_weights:
        torch.manual_seed(0)
        with device.where:
            return VisionTower(tower_class._from_config(config.vision_config, dtype=device.dtype), info, device)
    with without_warnings():  # or it would list all of the text model's weights as unexpected
        module, report = tower_class.from_pretrained(
            settings.base_model,
            revision=settings.revision,
            config=config.vision_config,
            dtype=device.dtype,
            device_map={"": device.where},
            key_mapping={r"^model\.visual\.": ""},
            output_loading_info=True,
        )
    scales = [name for name in report["unexpected_keys"] if name.startswith("blocks.") and "_scale" in name]
    if faults := sorted([*report["missing_keys"], *scales]):
        log.warning("serving without images: the vision tower's weights are missing or quantized", such_as=faults[0])
        return None
    return VisionTower(module, info, device)


def _info(settings: WorkerSettings, config: Any) -> VisionInfo | None:
    return read_vision(settings.base_model, settings.revision, config.to_dict())


def _skeleton(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config).model.visual
