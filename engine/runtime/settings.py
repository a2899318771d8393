"""The settings that say where workers run and what samples."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field
from pydantic_settings import NoDecode


class PlacementSettings(BaseModel):
    """Placement and sampler"""

    placement: Literal["local", "ray"] = Field(
        default="local", description="Workers are children of the server, or run in a Ray placement group."
    )
    devices: Annotated[list[int], NoDecode] = Field(
        default_factory=list, description="The model's GPUs, by their place among the visible ones. Unset: the first."
    )
    worker_timeout: float = Field(
        default=300,
        ge=1,
        description="Seconds without progress until a worker or vLLM is replaced.",
    )
    ray_address: str | None = Field(
        default=None, description="`HOST:PORT` of a Ray cluster to join. Unset, Ray starts privately on loopback."
    )
    ray_cpus: int | None = Field(
        default=None,
        ge=1,
        description="CPUs to reserve per copy of the model. Unset: one per device, or an equal share of a private Ray.",
    )
    ray_timeout: float = Field(
        default=30, gt=0, description="Seconds to wait for the cluster to answer, and for it to have room."
    )
    sampler: Literal["builtin", "vllm"] = Field(
        default="builtin", description="`builtin` shares the trainer's process and base weights."
    )
    sampler_replicas: int = Field(default=1, ge=1, description="vLLM servers behind the one proxy URL.")
    sampler_gpus: Literal["shared", "separate"] = Field(
        default="shared", description="Whether vLLM runs on the trainer's GPUs or on further ones."
    )
    vllm_executable: str = Field(default="vllm", description="Name or path; it may belong to another environment.")
    vllm_memory_fraction: float | None = Field(
        default=None, gt=0, le=1, description="vLLM's share of a GPU's memory. Unset: 0.4 if shared, 0.9 if separate."
    )
    vllm_max_adapters: int = Field(
        default=8, ge=1, description="Versions in one vLLM batch. Four times as many stay registered."
    )
    vllm_args: str = Field(default="", description="Further arguments for `vllm serve`, quoted as in a shell.")
