"""The settings that say how long runtimes and tenants live."""

from pydantic import BaseModel, Field


class LifecycleSettings(BaseModel):
    """Lifecycle"""

    prewarm_inference: bool = Field(default=False, description="Start base inference with the service, and keep it.")
    keep_runtime_warm_on_last_unload: bool = Field(
        default=True, description="The last LoRA tenant to leave drops only its slot."
    )
    idle_timeout: float | None = Field(
        default=None,
        ge=0,
        description="Seconds without a tenant until a warm runtime goes cold; a prewarmed one only stops its trainer.",
    )
    session_timeout: float = Field(
        default=300, gt=0, description="Seconds of silence until a client's tenants are parked. It may still return."
    )
    run_retention: float = Field(
        default=7 * 24 * 3600, gt=0, description="Seconds until tenants parked that way are deleted. Checkpoints stay."
    )
    device_turn: float = Field(
        default=300, ge=0, description="Seconds that a busy model keeps a device while another model waits for it."
    )
    start_attempts: int = Field(
        default=3, ge=1, description="Runtimes that may fail under a waiting request before the request fails."
    )
    drain_timeout: float = Field(
        default=120, gt=0, description="Seconds that a drain may spend saving. The journal restores what is not saved."
    )
