"""The settings that scheduling reads."""

from typing import Literal

from pydantic import BaseModel, Field


class SchedulingSettings(BaseModel):
    """Queue and durability"""

    snapshot_interval: float | None = Field(
        default=None,
        gt=0,
        description="The number of seconds between two snapshots of a run. If unset, a snapshot is taken when "
        "replaying the run's journal would be costly.",
    )
    result_retention: float = Field(
        default=120,
        ge=0,
        description="How many seconds a result is kept after it has been fetched. Time during which its client is "
        "away does not count.",
    )
    fsync: bool = Field(
        default=True,
        description="Flushes each request to the disk before answering it. Without this, a power cut can lose the "
        "last requests, but a crash still cannot.",
    )
    admission_tokens: int = Field(
        default=131_072,
        ge=1,
        description="How many training tokens the workers are given at once, for each replica. They are given four "
        "times as many for sampling.",
    )
    max_queued_requests: int = Field(
        default=100_000,
        ge=1,
        description="The most pending requests that one user may have. Further ones get status 429.",
    )
    max_queued_gb: float = Field(
        default=2,
        gt=0,
        description="The largest total size of one user's pending requests, in GB. Further ones get status 429.",
    )
    max_disk_gb: float = Field(
        default=1000, gt=0, description="The disk space for everything that one user stores, results included, in GB."
    )
    max_open_rollouts: int = Field(default=16_384, ge=1, description="The most rollouts that one user may have open.")
    rollout_lifetime: float = Field(
        default=86_400, gt=0, description="How many seconds after its last call a rollout is deleted."
    )
    sampled_logprobs: Literal["raw", "tempered"] = Field(
        default="raw",
        description="Which logprobs sampled tokens come with: the model's own (`raw`), or those at the request's "
        "temperature (`tempered`).",
    )
