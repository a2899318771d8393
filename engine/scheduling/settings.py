"""The settings that scheduling reads."""

from typing import Literal

from pydantic import BaseModel, Field


class SchedulingSettings(BaseModel):
    """Queue and durability"""

    snapshot_interval: float | None = Field(
        default=None, gt=0, description="Seconds between snapshots of a run. Unset: by what a replay would cost."
    )
    result_retention: float = Field(
        default=120,
        ge=0,
        description="Seconds that a result is kept once fetched. Time that its client is away is free.",
    )
    fsync: bool = Field(
        default=True, description="Flush before answering. Off, a power cut can lose the last requests; a crash cannot."
    )
    admission_tokens: int = Field(
        default=131_072, ge=1, description="Training tokens at the worker at once; four times as many for sampling."
    )
    max_queued_requests: int = Field(default=100_000, ge=1, description="Pending requests per user, before 429.")
    max_queued_gb: float = Field(default=2, gt=0, description="Size of one user's pending requests, before 429.")
    max_disk_gb: float = Field(default=1000, gt=0, description="Of all that one user stores, results included.")
    sampled_logprobs: Literal["raw", "tempered"] = Field(
        default="raw", description="Of sampled tokens: the model's own, or under the request's temperature."
    )
