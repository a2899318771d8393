"""Checks one model's settings against each other, and works out its bundles of devices and shares of memory."""

import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from engine.records.errors import StartupError
from engine.records.launch import LogStyle, WorkerSettings
from engine.runtime.settings import PlacementSettings

_GPU_SHARE = 0.9
_VLLM_SHARE_BESIDE_TRAINER = 0.4


@dataclass(frozen=True)
class PlacementPlan:
    """Where one model's processes run. A bundle is the devices for one copy of the model.

    Trainer replica `i` has bundle `i`. vLLM's replicas either share the first bundles, or have those after the
    trainer's.
    """

    settings: PlacementSettings
    worker: WorkerSettings
    versions_dir: Path
    scratch_dir: Path
    logs: LogStyle = field(default_factory=LogStyle)
    # This says whether the operator set the model's share of memory.
    is_share_given: bool = False

    @classmethod
    def of(
        cls, settings: PlacementSettings, worker: WorkerSettings, versions_dir: Path, scratch_dir: Path
    ) -> "PlacementPlan":
        _refuse_unused(settings)
        try:
            vllm_args = shlex.split(settings.vllm_args.replace("_", "-"))
        except ValueError as error:
            raise StartupError(f"--vllm-args cannot be split into arguments: {error}") from error
        if "--disable-log-stats" in vllm_args:
            raise StartupError("--vllm-args has --disable-log-stats, but --worker-timeout needs vLLM's metrics")
        # Processes on other machines have other working directories.
        changes: dict[str, object] = {}
        if Path(worker.base_model).is_dir():
            changes["base_model"] = str(Path(worker.base_model).absolute())
        if worker.compile_cache_dir:
            changes["compile_cache_dir"] = worker.compile_cache_dir.absolute()
        if settings.sampler == "vllm":
            _refuse_beside_vllm(worker)
            changes["numerics"] = "fast"
        if settings.sampler == "vllm" and settings.sampler_gpus == "shared":
            changes["memory_fraction"] = _share_beside_vllm(worker.memory_fraction, vllm_share(settings))
        if settings.ray_gpu_share:
            changes["memory_fraction"] = _share_of_shared_gpu(settings, worker)
        is_share_given = bool(worker.memory_fraction or (settings.sampler == "vllm" and settings.vllm_memory_fraction))
        worker = worker.model_copy(update=changes)
        plan = cls(settings, worker, versions_dir.absolute(), scratch_dir.absolute(), is_share_given=is_share_given)
        _check_devices(plan)
        return plan

    @property
    def ranks(self) -> int:
        return self.worker.trainer_replicas * self.worker.tensor_parallel_size

    @property
    def vllm_bundles(self) -> range:
        if self.settings.sampler != "vllm":
            return range(0)
        first = self.worker.trainer_replicas if self.settings.sampler_gpus == "separate" else 0
        return range(first, first + self.settings.sampler_replicas)

    @property
    def bundles(self) -> int:
        return max(self.worker.trainer_replicas, self.vllm_bundles.stop)

    def devices_of(self, bundle: int) -> Sequence[int]:
        """Returns a bundle's GPUs, as indices among those that are visible on this machine."""
        size = self.worker.tensor_parallel_size
        return (self.settings.devices or range(self.bundles * size))[bundle * size : (bundle + 1) * size]


def uses_gpu(worker: WorkerSettings) -> bool:
    """Returns whether a worker on this machine would use a GPU, without importing torch."""
    if worker.device != "auto":
        return worker.device == "cuda"
    has_driver = Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None
    return has_driver and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def vllm_share(settings: PlacementSettings) -> float:
    default = _VLLM_SHARE_BESIDE_TRAINER if settings.sampler_gpus == "shared" else _GPU_SHARE
    return settings.vllm_memory_fraction or default


def _share_beside_vllm(asked: float | None, vllm: float) -> float:
    share = asked or round(_GPU_SHARE - vllm, 6)
    if share <= 0 or round(share + vllm, 6) > 1:
        trainer = f"--memory-fraction {asked}" if asked else "the trainer"
        raise StartupError(
            f"--vllm-memory-fraction {vllm} leaves no room for {trainer} on the GPU that they share; "
            "lower it, or pass --sampler-gpus separate"
        )
    return share


def _share_of_shared_gpu(settings: PlacementSettings, worker: WorkerSettings) -> float:
    """Returns the share of a GPU's memory for a replica that Ray puts beside others. Ray itself enforces no limit."""
    share = settings.ray_gpu_share
    assert share
    if settings.placement != "ray" or settings.sampler != "builtin" or worker.tensor_parallel_size > 1:
        raise StartupError("--ray-gpu-share needs --placement ray, --sampler builtin and --tensor-parallel-size 1")
    if worker.memory_fraction and worker.memory_fraction > share:
        raise StartupError(f"--memory-fraction {worker.memory_fraction} is more than --ray-gpu-share {share}")
    return worker.memory_fraction or _GPU_SHARE * share


def _refuse_beside_vllm(worker: WorkerSettings) -> None:
    """Refuses the settings that promise that sampling rounds as training does, which vLLM cannot keep."""
    asked = {
        "--numerics exact": worker.numerics == "exact",
        "--quantize": worker.quantize,
        "--kv-cache-dtype": worker.kv_cache_dtype != "auto",
    }
    for flag, is_given in asked.items():
        if is_given:
            raise StartupError(f"{flag} needs --sampler builtin, since vLLM samples with kernels of its own")


def _check_devices(plan: PlacementPlan) -> None:
    devices, needed = plan.settings.devices, plan.bundles * plan.worker.tensor_parallel_size
    if not devices:
        return
    given = f"--devices {','.join(map(str, devices))} of {plan.worker.base_model}"
    if plan.settings.placement == "ray":
        raise StartupError(f"{given} needs --placement local: Ray chooses the GPUs itself")
    if min(devices) < 0 or len(set(devices)) < len(devices):
        raise StartupError(f"{given} must be different numbers, from 0 up")
    if len(devices) < needed:
        raise StartupError(f"{given} are too few: its replicas and --tensor-parallel-size need {needed}")
    for copy in map(plan.devices_of, range(plan.bundles)):
        if list(copy) != list(range(copy[0], copy[0] + len(copy))):
            raise StartupError(f"{given}: one copy's GPUs must be consecutive; reorder them with CUDA_VISIBLE_DEVICES")


def _refuse_unused(settings: PlacementSettings) -> None:
    """Refuses settings that would have no effect. They say what runs where, so ignoring one would surprise."""
    if settings.ray_address and settings.placement != "ray":
        raise StartupError(f"--ray-address {settings.ray_address} needs --placement ray")
    if settings.sampler != "vllm":
        if settings.sampler_replicas > 1:
            raise StartupError(f"--sampler-replicas {settings.sampler_replicas} needs --sampler vllm")
        if settings.sampler_gpus == "separate":
            raise StartupError("--sampler-gpus separate needs --sampler vllm")
