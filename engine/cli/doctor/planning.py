"""Builds the worker's own model on the meta device, where weights take no memory, and makes its memory plan."""

from functools import cached_property

import torch
from torch import Tensor

from engine.cli.doctor.machine import Gpu
from engine.records.launch import WorkerSettings
from engine.system import toolchain
from engine.worker.device import Device
from engine.worker.kernels.interface import Kernels, StreamMixer
from engine.worker.kernels.specs import StreamMixerSpec
from engine.worker.kernels.torch.kernels import TorchKernels
from engine.worker.layers.sharding import Shard
from engine.worker.memory.limit import GpuRoom, memory_limit
from engine.worker.memory.plan import MemoryPlan
from engine.worker.memory.planner import make_plan
from engine.worker.model.model import Model
from engine.worker.model.sizes import weight_bytes

# A process takes about this much of a GPU before its first tensor.
_CUDA_CONTEXT_BYTES = 1 << 29


class _PlannedDevice(Device):
    """A device that makes the choices of the real one, but puts its tensors on the meta device."""

    def __init__(self, settings: WorkerSettings, gpu: Gpu | None) -> None:
        halved = settings.dtype == "bfloat16" or (settings.dtype == "auto" and gpu is not None)
        super().__init__(settings.model_copy(update={"device": "cpu", "dtype": "bfloat16" if halved else "float32"}))
        self.where = torch.device("meta")
        self.is_gpu = self.has_graphs = gpu is not None
        lack = gpu and gpu.is_in_this_machine and toolchain.why_no_kernels(gpu.capability)
        self.has_kernels = gpu is not None and halved and not lack
        self.has_fp8 = not (gpu and self.has_kernels) or gpu.capability >= toolchain.ADA
        if gpu and self.has_kernels and "fp8" in (settings.quantize, settings.kv_cache_dtype):
            toolchain.check_fp8(gpu.capability)


class _PlannedKernels(TorchKernels):
    """Stands in for the GPU kernels, because a machine that plans for a GPU may have neither one nor Triton.

    Layers ask the kernels only one thing that changes their memory, which is whether the stream mixer is fused.
    """

    def fused_stream_mixer(self, spec: StreamMixerSpec) -> StreamMixer:
        def never_run(streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            raise AssertionError("a planned model has no weights to compute with")

        return never_run


class _PlannedModel(Model):
    def _gpu_kernels(self) -> Kernels:
        return _PlannedKernels(self.device, False)


class PlannedWorker:
    """What a worker with these settings would make of a GPU like this one, or else of the CPU.

    It raises the `StartupError` that the worker would.
    """

    def __init__(self, settings: WorkerSettings, gpu: Gpu | None) -> None:
        self._settings = settings
        self.device = _PlannedDevice(settings, gpu)
        self.weight_bytes = weight_bytes(settings, self.device)

    @cached_property
    def model(self) -> Model:
        settings = self._settings.model_copy(update={"random_weights": True})
        # The model is built as if for a CPU, so that nothing in it calls CUDA.
        is_gpu, self.device.is_gpu = self.device.is_gpu, False
        model = _PlannedModel(settings, self.device, Shard(0, settings.tensor_parallel_size))
        self.device.is_gpu = is_gpu
        # Flags that would make room are worked out from the real files.
        model.settings = self._settings
        return model

    def plan(self, gpu_bytes: int, samples: bool = True) -> MemoryPlan:
        """Returns the plan for an idle GPU of this size, which a CPU's plan ignores."""
        idle_gpu = GpuRoom(gpu_bytes - _CUDA_CONTEXT_BYTES, gpu_bytes)
        limit_bytes = memory_limit(self._settings, self.device, self.weight_bytes, idle_gpu)
        return make_plan(self._settings, self.model, limit_bytes, self.weight_bytes, samples)
