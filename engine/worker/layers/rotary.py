"""Rotary position embeddings, from the frequencies that transformers worked out for the model."""

from typing import Any

import torch
from torch import Tensor

from engine.base_model.families import family_of
from engine.worker.kernels.specs import Rotation


class Rotary:
    def __init__(self, module: Any, layer_type: str | None) -> None:
        prefix = f"{layer_type}_" if hasattr(module, f"{layer_type}_inv_freq") else ""
        self._frequencies = getattr(module, f"{prefix}inv_freq").float()
        self._scale = getattr(module, f"{prefix}attention_scaling")
        rope = getattr(module.config, "rope_parameters", None) or {}
        # Ministral 3's queries grow in steps, with the logarithm of how many original contexts lie before them.
        self._growth = rope.get("llama_4_scaling_beta") if family_of(module.config.model_type).grows_queries else None
        self._original_length = rope["original_max_position_embeddings"] if self._growth else 1
        # Where a position has three axes (time, and an image's height and width), the frequencies take them in turn.
        self._axes = torch.zeros_like(self._frequencies, dtype=torch.int64)
        for axis, count in list(enumerate(getattr(module, "mrope_section", ())))[1:]:
            self._axes[axis : 3 * count : 3] = axis

    def __call__(self, positions: Tensor) -> Rotation:
        """Returns the cosines and sines for `positions`, which is [rows] or [axes, rows]."""
        angles = (positions[:, None] if positions.dim() == 1 else positions.T[:, self._axes]) * self._frequencies
        query_scales = 1 + self._growth * (positions // self._original_length).log1p() if self._growth else None
        cos, sin = (angles.cos() * self._scale).contiguous(), (angles.sin() * self._scale).contiguous()
        return Rotation(cos, sin, query_scales)


def no_rotation(head_size: int, positions: Tensor) -> Rotation:
    """Returns a rotation by zero, for attention without positions. It changes no value and needs no special kernel."""
    zeros = torch.zeros(len(positions), head_size // 2, device=positions.device)
    return Rotation(zeros + 1, zeros)
