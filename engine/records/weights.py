"""These records name weights: they give the shape of an adapter, and where a copy of one lies."""

from typing import Literal, TypeAlias

import xxhash

from engine.records.base import Record

LORA_ALPHA = 32
# So many of a run's newest unnamed versions are always kept. An older one is kept if it is still sampled.
NEWEST_VERSIONS = 4

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
FULL_WEIGHTS = "model.safetensors"
OPTIMIZER_STATE = "optimizer.safetensors"

# With "shared_outer", all of a layer's experts share one A matrix for gate and up, and one B matrix for down.
ExpertLayout: TypeAlias = Literal["per_expert", "shared_outer"]


class AdapterSpec(Record, frozen=True):
    """An adapter's shape and seed, which alone decide a new tenant's weights. Rank 0 is full fine-tuning."""

    rank: int
    seed: int
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True
    expert_layout: ExpertLayout = "per_expert"


class Stored(Record, frozen=True):
    """A finished folder of weights, which never changes. An adapter's folder loads in PEFT as it is."""

    folder: str
    checksum: str
    size_bytes: int


class Version(Record, frozen=True):
    """Weights to sample from. An id is never used for other weights.

    A checkpoint's version has its checksum. An unnamed one has none: it lives in the sampler's cache, and `folder`,
    which is `versions_dir/versions_folder(RUN)/ID`, exists only if the cache has written it out.
    """

    id: str
    spec: AdapterSpec
    folder: str
    checksum: str | None = None


class Peer(Record, frozen=True):
    """A running replica, as the others reach it. A replica that is restarted has a new URL."""

    replica: int
    url: str


def versions_folder(run_id: str) -> str:
    """Returns the name of the folder that holds a run's unnamed versions. It is part of the stored format."""
    return xxhash.xxh3_128_hexdigest(run_id.encode())
