"""Builds what vLLM's processes start with: their requests, and the command line and environment of `vllm serve`."""

import json
import os
import shlex
from pathlib import Path

from pydantic import BaseModel

from engine.adapters.serve.family import Family
from engine.records.errors import StartupError
from engine.records.launch import LogStyle, WorkerSettings
from engine.runtime.cluster.group import COLLECTIVES_ON_LOOPBACK, LOOPBACK
from engine.runtime.plan import uses_gpu, vllm_share
from engine.runtime.settings import PlacementSettings
from engine.runtime.vllm.slots import VllmSlots
from engine.system.toolchain import find_vllm

BASE_MODEL_NAME = "base"

_PLUGIN_FOLDER = Path(__file__).with_name("plugin")


class ReplicaLaunch(BaseModel):
    settings: PlacementSettings
    worker: WorkerSettings
    secret: str
    host: str
    first_device: int
    blank_adapter: Path
    slots: VllmSlots
    logs: LogStyle = LogStyle()


class ProxyLaunch(BaseModel):
    epoch: int
    secret: str
    replica_urls: list[str]
    folder: Path
    family: Family
    registered_versions: int
    checks_adapters: bool
    timeout_s: float
    logs: LogStyle


def arguments(launch: ReplicaLaunch, port: int) -> list[str]:
    settings, worker = launch.settings, launch.worker
    on_gpu = uses_gpu(worker)
    default_dtype = "bfloat16" if on_gpu else "float32"
    options = {
        "--host": launch.host,
        "--port": port,
        "--served-model-name": BASE_MODEL_NAME,
        "--dtype": default_dtype if worker.dtype == "auto" else worker.dtype,
        "--load-format": "dummy" if worker.random_weights else "auto",
        "--tensor-parallel-size": worker.tensor_parallel_size,
        "--gpu-memory-utilization": vllm_share(settings),
        # This means the model's own context, or as much as the KV cache holds.
        "--max-model-len": "auto",
        "--max-lora-rank": launch.slots.rank,
        "--max-loras": launch.slots.adapters,
        "--max-cpu-loras": launch.slots.registered,
        "--generation-config": "vllm",  # Otherwise the model's file supplies sampling defaults.
        "--logprobs-mode": "raw_logprobs",
        "--max-logprobs": -1,
        "--middleware": "warmloop_vllm_guard.RequireKey",
        "--uvicorn-log-level": "warning",
    }
    if worker.revision:
        options["--revision"] = options["--tokenizer-revision"] = worker.revision
    if not on_gpu:
        # vLLM's CPU code gives a request that names no adapter the `lm_head` adapter of whoever has its last slot.
        options["--served-model-name"] = "unused"
        options["--lora-modules"] = json.dumps({"name": BASE_MODEL_NAME, "path": str(launch.blank_adapter)})
    return [
        find_vllm(settings.vllm_executable),
        "serve",
        worker.base_model,
        *(f"{option}={value}" for option, value in options.items()),
        "--enable-lora",
        *(["--enable-mixed-moe-lora-format"] if launch.slots.converts_experts else []),
        "--enable-prompt-tokens-details",
        *shlex.split(settings.vllm_args),
    ]


def environment(launch: ReplicaLaunch) -> dict[str, str]:
    defaults = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_MAX_STOP_STRINGS": "1024"}
    required = {
        "VLLM_API_KEY": launch.secret,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_PLUGIN_FOLDER), os.environ.get("PYTHONPATH")])),
        "VLLM_NO_USAGE_STATS": "1",
        # A replica's processes share one machine. Without this, vLLM finds an address by way of a public DNS server.
        "VLLM_HOST_IP": LOOPBACK,
        "CUDA_VISIBLE_DEVICES": _devices(launch) if uses_gpu(launch.worker) else "",
    }
    return {**defaults, **os.environ, **COLLECTIVES_ON_LOOPBACK, **required}


def _devices(launch: ReplicaLaunch) -> str:
    wanted = range(launch.first_device, launch.first_device + launch.worker.tensor_parallel_size)
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return ",".join(map(str, wanted))
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    if len(visible) < wanted.stop:
        raise StartupError(f"vLLM is to use GPU {wanted[-1]}, but CUDA_VISIBLE_DEVICES names only {len(visible)}")
    return ",".join(visible[index] for index in wanted)
