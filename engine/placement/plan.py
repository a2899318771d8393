"""The settings, checked against each other and turned into bundles and shares of memory."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from engine.logs import LogStyle
from engine.placement.settings import PlacementSettings
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings

_GPU_SHARE = 0.9
_VLLM_SHARE_BESIDE_TRAINER = 0.4


@dataclass(frozen=True)
class PlacementPlan:
    """Trainer replica `i` has bundle `i`. vLLM's replicas share the first bundles, or follow the trainer's."""

    settings: PlacementSettings
    worker: WorkerSettings
    versions_dir: Path
    scratch_dir: Path
    logs: LogStyle = field(default_factory=LogStyle)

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
        if settings.sampler == "vllm" and settings.sampler_gpus == "shared":
            changes["memory_fraction"] = _share_beside_vllm(worker.memory_fraction, vllm_share(settings))
        return cls(settings, worker.model_copy(update=changes), versions_dir.absolute(), scratch_dir.absolute())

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


def _refuse_unused(settings: PlacementSettings) -> None:
    """These change what runs where, so ignoring one would be a surprise."""
    if settings.ray_address and settings.placement != "ray":
        raise StartupError(f"--ray-address {settings.ray_address} needs --placement ray")
    if settings.sampler != "vllm":
        if settings.sampler_replicas > 1:
            raise StartupError(f"--sampler-replicas {settings.sampler_replicas} needs --sampler vllm")
        if settings.sampler_gpus == "separate":
            raise StartupError("--sampler-gpus separate needs --sampler vllm")
