"""How a worker process is started: `python -m engine.worker` reads a `Launch` as one JSON line on stdin.

It writes one `Launched` line and its heartbeats to stdout, logs to stderr, and exits as soon as stdin closes, so it
cannot outlive whoever started it.
"""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from engine.records.images import VisionInfo
from engine.records.weights import ExpertLayout

# The shares of memory that a worker takes unless its settings say otherwise.
DEFAULT_GPU_SHARE = 0.95
DEFAULT_RAM_SHARE = 0.5
DEFAULT_HOST_CACHE_SHARE = 0.25  # of RAM, for each of the two host caches

TOO_LARGE = "is too large: its weights"  # in the error of a worker whose share of memory cannot hold the model


class WorkerSettings(BaseModel):
    """Model and memory"""

    base_model: str = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", description="Hub name or folder.")
    revision: str | None = Field(
        default=None, description="A Hub model's branch, tag or commit. Unset: the commit that the data folder pinned."
    )
    fingerprint: str | None = Field(
        default=None, description="What a model folder's weights must hash to. Unset: what they do at the start."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="`auto` is CUDA where there is a GPU.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto", description="Of the base weights; `auto` is bfloat16 on a GPU. Master weights are float32."
    )
    quantize: Literal["fp8", "mxfp4"] | None = Field(
        default=None,
        description="Keep the layers' frozen weights in 8 bits, or only the experts' in 4, in training and sampling.",
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        default="auto",
        description="Of attention's keys and values, in training too. `auto` is the model's dtype. With `fp8`, each "
        "layer is scaled to FP8's range, and a layer whose key bias is too large for FP8, as Qwen2's first ones are, "
        "keeps the model's dtype.",
    )
    numerics: Literal["auto", "exact", "fast"] = Field(
        default="auto",
        description="`exact`: the same bits sampled or trained, alone or shared. `auto` is exact where it can be.",
    )
    max_lora_rank: int = Field(default=128, ge=1, le=512, description="Any rank up to it, mixed freely.")
    max_sequence_length: int = Field(
        default_factory=lambda: 32768,  # for a worker without a server, which would pass it the model's
        ge=2,
        description="Tokens in a sequence, at most. Unset: the model's context, YaRN included, or what memory allows.",
    )
    max_resident_adapters: int | None = Field(
        default=None, ge=1, description="Training tenants on the device at once. Unset, free memory decides."
    )
    memory_fraction: float | None = Field(
        default=None, gt=0, le=1, description="Share of the device's memory to use. Unset: 0.95 of a GPU, 0.5 of RAM."
    )
    micro_batch_tokens: int | None = Field(
        default=None, ge=16, description="Tokens in one shared training pass. Unset, the memory plan decides."
    )
    host_cache_gb: float | None = Field(
        default=None,
        ge=0,
        description="Host memory for paged-out tenants, and as much for unnamed sampler versions. Unset: 0.25 of RAM.",
    )
    version_disk_gb: float = Field(default=20, ge=0, description="Disk for unnamed sampler versions.")
    compile: bool = Field(default=True, description="Capture CUDA graphs when a runtime starts on a GPU.")
    compile_cache_dir: Path | None = Field(
        default=None, description="Keeps compiled code across restarts. Unset: the platform's user cache folder."
    )
    random_weights: bool = Field(
        default=False, description="Read only the model's config and make its weights up, for benchmarks."
    )
    trainer_replicas: int = Field(default=1, ge=1, description="Data-parallel copies of the model.")
    tensor_parallel_size: int = Field(default=1, ge=1, description="Devices per copy of the model.")


class LogStyle(NamedTuple):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"


class Launch(BaseModel):
    """One of the `trainer_replicas * tensor_parallel_size` processes. Rank 0 leads, and alone takes calls."""

    settings: WorkerSettings
    epoch: int
    secret: str
    versions_dir: Path  # kept across runtimes
    scratch_dir: Path  # the worker's to empty
    logs: LogStyle = LogStyle()
    host: str = "127.0.0.1"
    samples: bool = True  # False beside vLLM: the worker then keeps only a small sampling cache
    rank: int = 0
    device_index: int = 0  # among the GPUs that this process sees
    rendezvous: Path | None = None  # a new file that all ranks can reach, in which the leader leaves its address


class Launched(BaseModel):
    """`url`, as `tcp://HOST:PORT`, once the leader takes calls; or `error`, after which the process exits."""

    url: str | None = None
    error: str | None = None


class ModelInfo(BaseModel):
    """What the server needs to know of the model to check requests."""

    name: str  # as clients name it
    source: str  # Hub name or folder
    architecture: str
    vocab_size: int
    context_length: int  # `max_sequence_length` applied, or else the last runtime's memory
    expert_layout: ExpertLayout = "per_expert"  # of new runs
    vision: VisionInfo | None = None  # if it takes images
    revision: str | None = None  # the commit of a Hub model
    fingerprint: str | None = None  # of its weights
    aliases: frozenset[str] = frozenset()  # other names that the same weights have had
    further_names: tuple[str, ...] = ()  # that the operator gave it; nothing is stored under them
    served_beside: tuple[str, ...] = ()  # the server's other models
