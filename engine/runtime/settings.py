"""The settings that say where workers run and what samples."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field
from pydantic_settings import NoDecode


class PlacementSettings(BaseModel):
    """Placement and sampler"""

    placement: Literal["local", "ray"] = Field(
        default="local", description="Where workers run: as child processes of the server, or in a Ray placement group."
    )
    devices: Annotated[list[int], NoDecode] = Field(
        default_factory=list,
        description="The model's GPUs, by their index among the visible ones. If unset, the model uses the first.",
    )
    worker_timeout: float = Field(
        default=300,
        ge=1,
        description="How many seconds a worker or vLLM may go without progress before it is replaced.",
    )
    ray_address: str | None = Field(
        default=None,
        description="The `HOST:PORT` of a Ray cluster to join. If unset, a private Ray starts on loopback.",
    )
    ray_cpus: int | None = Field(
        default=None,
        ge=1,
        description="The number of CPUs to reserve for each copy of the model. If unset, it is one for each device, "
        "or an equal share of a private Ray's.",
    )
    ray_gpu_share: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The share of a GPU to reserve for each replica, so that Ray can put several on one. If unset, a "
        "replica has whole GPUs.",
    )
    ray_timeout: float = Field(
        default=30, gt=0, description="How many seconds to wait for the Ray cluster to answer, and for it to have room."
    )
    sampler: Literal["builtin", "vllm"] = Field(
        default="builtin",
        description="Which sampler to use. `builtin` shares the trainer's process and base weights, and `vllm` runs "
        "vLLM beside it.",
    )
    sampler_replicas: int = Field(default=1, ge=1, description="The number of vLLM servers behind the one proxy URL.")
    sampler_gpus: Literal["shared", "separate"] = Field(
        default="shared", description="Whether vLLM shares the trainer's GPUs or runs on further ones."
    )
    vllm_executable: str = Field(
        default="vllm",
        description="The name or path of vLLM's command, which may belong to another Python environment.",
    )
    vllm_memory_fraction: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The share of a GPU's memory that vLLM may use. If unset, it is 0.4 of a shared GPU or 0.9 of a "
        "separate one.",
    )
    vllm_max_adapters: int = Field(
        default=8,
        ge=1,
        description="The most adapter versions in one vLLM batch. Four times as many stay registered with vLLM.",
    )
    vllm_args: str = Field(default="", description="Further arguments for `vllm serve`, quoted as in a shell.")
