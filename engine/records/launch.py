"""These records start a worker process: `python -m engine.worker` reads a `Launch` as one JSON line on stdin.

It writes one `Launched` line and its heartbeats to stdout, logs to stderr, and exits as soon as stdin closes, so it
cannot outlive whoever started it.
"""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from engine.records.images import VisionInfo
from engine.records.weights import ExpertLayout

# A worker takes these shares of memory unless its settings say otherwise.
DEFAULT_GPU_SHARE = 0.95
DEFAULT_RAM_SHARE = 0.5
# Each of the two host caches takes this share of RAM.
DEFAULT_HOST_CACHE_SHARE = 0.25

# A worker's error has these words if its share of memory cannot hold the model.
TOO_LARGE = "is too large: its weights"


class WorkerSettings(BaseModel):
    """Model and memory"""

    base_model: str = Field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", description="The base model, as a Hub name or a folder."
    )
    revision: str | None = Field(
        default=None,
        description="The branch, tag or commit of a Hub model. If unset, it is the commit that the data folder has "
        "pinned.",
    )
    fingerprint: str | None = Field(
        default=None,
        description="The hash that the weights in a model folder must have. If unset, it is the hash that they have "
        "at the start.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="The kind of device that runs the model. `auto` chooses CUDA if there is a GPU."
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto",
        description="The dtype of the base weights. `auto` chooses bfloat16 on a GPU. Trained weights have a float32 "
        "master copy.",
    )
    quantize: Literal["fp8", "nvfp4", "mxfp4"] | None = Field(
        default=None,
        description="Quantizes frozen weights, for training and sampling alike. `fp8` keeps the layers' weights in 8 "
        "bits, `nvfp4` keeps them in 4, and `mxfp4` keeps only the experts' in 4.",
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        default="auto",
        description="The dtype of attention's keys and values, in training too. `auto` is the model's dtype. With "
        "`fp8`, each layer is scaled to FP8's range, and a layer whose key bias is too large for FP8, as Qwen2's "
        "first ones are, keeps the model's dtype.",
    )
    numerics: Literal["auto", "exact", "fast"] = Field(
        default="auto",
        description="With `exact`, a logprob has the same bits whether it is sampled or trained, alone or beside "
        "other work. `auto` chooses `exact` wherever it is available.",
    )
    speculation: Literal["auto", "off"] = Field(
        default="auto",
        description="With `auto`, the built-in sampler drafts tokens and verifies several in one forward pass, "
        "wherever that is expected to be faster. It keeps only the tokens that it would have drawn anyway.",
    )
    max_lora_rank: int = Field(
        default=128,
        ge=1,
        le=512,
        description="The largest rank that an adapter may have. Adapters of any ranks up to it can be mixed freely.",
    )
    max_sequence_length: int = Field(
        # Only a worker without a server uses this default, since a server passes the model's own length.
        default_factory=lambda: 32768,
        ge=2,
        description="The most tokens that a sequence may have. If unset, it is the model's context length, YaRN "
        "included, or as much of it as memory allows.",
    )
    max_resident_adapters: int | None = Field(
        default=None,
        ge=1,
        description="The most training tenants that are on the device at once. If unset, free memory decides.",
    )
    memory_fraction: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The share of the device's memory that the model may use. If unset, it is 0.95 of a GPU's memory "
        "or 0.5 of RAM.",
    )
    micro_batch_tokens: int | None = Field(
        default=None,
        ge=16,
        description="The number of tokens in a training micro-batch, which tenants share. If unset, the memory plan "
        "decides.",
    )
    host_cache_gb: float | None = Field(
        default=None,
        ge=0,
        description="The host memory for paged-out tenants, in GB. Unnamed sampler versions get as much again. If "
        "unset, it is a quarter of RAM.",
    )
    version_disk_gb: float = Field(default=20, ge=0, description="The disk space for unnamed sampler versions, in GB.")
    compile: bool = Field(default=True, description="Captures CUDA graphs when a runtime starts on a GPU.")
    compile_cache_dir: Path | None = Field(
        default=None,
        description="The folder that keeps compiled code across restarts. If unset, it is in the platform's user "
        "cache folder.",
    )
    random_weights: bool = Field(
        default=False, description="Reads only the model's config and gives it random weights, for benchmarks."
    )
    trainer_replicas: int = Field(
        default=1,
        ge=1,
        description="The number of copies of the model. Each trains its share of the runs and, with the built-in "
        "sampler, takes its share of the samples.",
    )
    tensor_parallel_size: int = Field(
        default=1, ge=1, description="The number of devices over which each copy of the model is split."
    )


class LogStyle(NamedTuple):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"


class Launch(BaseModel):
    """The orders for one of a replica's `tensor_parallel_size` processes.

    Rank 0 leads the replica, and alone takes calls.
    """

    settings: WorkerSettings
    epoch: int
    secret: str
    # This folder is kept from one runtime to the next.
    versions_dir: Path
    # The worker may empty this folder.
    scratch_dir: Path
    logs: LogStyle = LogStyle()
    host: str = "127.0.0.1"
    # This is False beside vLLM, and the worker then keeps only a small KV cache.
    samples: bool = True
    replica: int = 0
    # The rank counts within the replica.
    rank: int = 0
    # The index counts among the GPUs that this process sees.
    device_index: int = 0
    # The leader leaves its address in this new file, which all of the replica's ranks can reach.
    rendezvous: Path | None = None


class Launched(BaseModel):
    """The worker's report on its start.

    It has a `url` of the form `tcp://HOST:PORT` once the leader takes calls, or else an `error`, after which the
    process exits.
    """

    url: str | None = None
    error: str | None = None


class ModelInfo(BaseModel):
    """What the server needs to know of the model to check requests."""

    # Clients call the model by this name.
    name: str
    # This is a Hub name or a folder.
    source: str
    architecture: str
    vocab_size: int
    # This is limited by `max_sequence_length` or, if that is unset, by the last runtime's memory.
    context_length: int
    # New runs get this layout.
    expert_layout: ExpertLayout = "per_expert"
    # This is None unless the model takes images.
    vision: VisionInfo | None = None
    # This is the commit of a Hub model.
    revision: str | None = None
    # This is a hash of the model's weights.
    fingerprint: str | None = None
    # The same weights have had these other names.
    aliases: frozenset[str] = frozenset()
    # The operator gave the model these names too. Nothing is stored under them.
    further_names: tuple[str, ...] = ()
    # These are the server's other models.
    served_beside: tuple[str, ...] = ()
