"""Wraps all that this folder takes from the worker: which tensors a run stores, how they start, and their files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig

from engine.records.weights import AdapterSpec, Stored
from engine.worker.model.backends import has_shared_outer_layout
from engine.worker.model.loading import text_model
from engine.worker.model.targets import build_layout
from engine.worker.weights import checkpoints


class Skeleton:
    """The base model's shapes without its weights. Tensors go by their names and shapes in a checkpoint."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        config = AutoConfig.from_pretrained(name, revision=revision)
        self.module = text_model(config)
        self.layout = build_layout(self.module, config, shares_outer=has_shared_outer_layout(config.get_text_config()))

    def shapes(self, spec: AdapterSpec) -> dict[str, torch.Size]:
        flat = torch.empty(self.layout.size(spec), device="meta")
        return {name: tensor.shape for name, tensor in self.layout.named(spec, flat).items()}

    def initial(self, spec: AdapterSpec) -> dict[str, Tensor]:
        """Returns the tensors that a new run starts with."""
        flat = torch.zeros(self.layout.size(spec))
        self.layout.seed(spec, flat)
        return self.layout.named(spec, flat)

    def write(self, folder: Path, spec: AdapterSpec, tensors: Mapping[str, Tensor]) -> Stored:
        flat = torch.zeros(self.layout.size(spec))
        self.layout.fill(spec, flat, tensors)
        return checkpoints.write(self, folder, spec, flat)
