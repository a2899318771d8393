"""The settings that the routes read."""

from pathlib import Path

from pydantic import BaseModel, Field


class ApiSettings(BaseModel):
    """Keys and request limits"""

    api_keys_file: Path | None = Field(
        default=None,
        description='A TOML file with a `[users.NAME]` table for each user, which holds `key = "tml-…"` and '
        "optionally `admin`, a weight and quotas. Without it, any `tml-` key is an admin and the server binds only to "
        "loopback.",
    )
    max_body_mb: int = Field(
        default=32,
        ge=1,
        description="The largest request body that is accepted, in MB. The limit also holds after decompression.",
    )
    max_samples_per_request: int = Field(
        default=1024, ge=1, description="The most samples that one request may ask for with `num_samples` or `n`."
    )
    max_stored_responses_mb: int = Field(
        default=1024, ge=1, description="Size of one user's stored replies of the Responses API. The oldest go first."
    )
    download_link_lifetime: float = Field(
        default=3600, gt=0, description="How many seconds a download or upload link stays valid."
    )
