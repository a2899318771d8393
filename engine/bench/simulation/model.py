"""A narrow model that stands in for Qwen3.5-9B, and knows the real one's sizes."""

import json
import tempfile
from collections.abc import Iterable
from copy import copy
from pathlib import Path

import torch
from torch import Tensor

from engine.bench.shapes import QWEN3_5_9B
from engine.bench.simulation import times
from engine.bench.simulation.device import SimulatedDevice
from engine.records.launch import WorkerSettings
from engine.records.weights import AdapterSpec
from engine.worker.batch.packed import PackedBatch
from engine.worker.layers.sharding import Shard
from engine.worker.model.decoder import Forward
from engine.worker.model.loading import load_skeleton
from engine.worker.model.model import Model
from engine.worker.model.stepwise import KEEP_ALL, Recompute
from engine.worker.model.targets import build_layout
from engine.worker.training.sub_batches import least_tokens

# The benchmark's adapters are on attention and the MLP.
_SPEC = AdapterSpec(rank=32, seed=0, train_unembed=False)


class SimulatedModel(Model):
    device: SimulatedDevice

    def __init__(self, settings: WorkerSettings, device: SimulatedDevice, shard: Shard) -> None:
        super().__init__(settings, device, shard)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(QWEN3_5_9B))
            skeleton, published = load_skeleton(settings.model_copy(update={"base_model": folder}), device)
        self._real_layout = build_layout(skeleton, published, shares_outer=True)

    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward:
        """Takes the time of the decoder and of the head. Only the sampler calls this."""
        self.device.launch(times.sampling_s(batch))
        return Forward(torch.zeros(len(batch.tokens), self.config.hidden_size), lambda _: None)

    def real_bytes(self, tensors: Iterable[Tensor]) -> int:
        """Returns the size that an adapter's weights or gradient would have with the real model."""
        return sum(tensor.nbytes for tensor in tensors) * self._real_layout.size(_SPEC) // self.layout.size(_SPEC)

    def least_tokens(self, spec: AdapterSpec, micro_batch_tokens: int) -> float:
        """Returns the size of sub-batch that the real model would have on a GPU."""
        real = copy(self)
        real.layout, real.device = self._real_layout, copy(self.device)
        real.device.is_gpu = True
        return least_tokens(real, spec, micro_batch_tokens)
