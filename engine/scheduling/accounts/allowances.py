"""Allowances say what each user may take of the server.

The keys file can change at any time, so they are looked up at each use.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, Field

from engine.scheduling.settings import SchedulingSettings

QuotaName: TypeAlias = Literal["max_disk_gb", "max_queued_requests", "max_queued_gb"]


class Allowance(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """One user's weight and quotas. A quota that is unset takes the server's setting of that name."""

    weight: float = Field(
        default=1, ge=0.001, le=1000, description="Their share of the device, relative to other users'."
    )
    full_fine_tuning: bool = Field(default=True, description="Whether they may start a full fine-tune.")
    max_disk_gb: float | None = Field(default=None, gt=0, description="The disk space for all that they store, in GB.")
    max_queued_requests: int | None = Field(
        default=None, ge=1, description="The most pending requests that they may have."
    )
    max_queued_gb: float | None = Field(
        default=None, gt=0, description="The largest total size of their pending requests, in GB."
    )


AllowanceOf: TypeAlias = Callable[[str], Allowance]

_DEFAULT = Allowance()


def default_allowance(_user: str) -> Allowance:
    return _DEFAULT


class Quota(NamedTuple):
    limit: float
    # This names the place where an operator would change the limit.
    origin: str


class Allowances:
    def __init__(self, settings: SchedulingSettings, of: AllowanceOf) -> None:
        self._settings = settings
        self.of = of

    def quota(self, user: str, name: QuotaName) -> Quota:
        if (own := getattr(self.of(user), name)) is not None:
            return Quota(own, f"your {name} in the keys file")
        return Quota(getattr(self._settings, name), "--" + name.replace("_", "-"))
