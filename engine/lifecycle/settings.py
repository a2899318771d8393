"""The settings that say how long runtimes and tenants live."""

from pydantic import BaseModel, Field


class LifecycleSettings(BaseModel):
    """Lifecycle"""

    prewarm_inference: bool = Field(
        default=False, description="Loads the base model for sampling when the server starts, and keeps it loaded."
    )
    keep_runtime_warm_on_last_unload: bool = Field(
        default=True,
        description="Keeps the model loaded when the last LoRA tenant leaves, so that only its slot is freed.",
    )
    idle_timeout: float | None = Field(
        default=None,
        ge=0,
        description="How many seconds a warm runtime may be without a tenant before it is unloaded. A prewarmed "
        "runtime only stops its trainer. If unset, there is no limit.",
    )
    session_timeout: float = Field(
        default=300,
        gt=0,
        description="How many seconds a client may be silent before its tenants are parked. The client may still "
        "return.",
    )
    run_retention: float = Field(
        default=7 * 24 * 3600,
        gt=0,
        description="How many seconds the parked tenants of a silent client are kept before they are deleted. Their "
        "checkpoints stay.",
    )
    device_turn: float = Field(
        default=300, ge=0, description="How many seconds a busy model keeps a device while another model waits for it."
    )
    start_attempts: int = Field(
        default=3,
        ge=1,
        description="How many runtimes may fail while a request waits, before the request itself fails.",
    )
    drain_timeout: float = Field(
        default=120,
        gt=0,
        description="How many seconds a runtime may spend saving its tenants before it stops. The journal restores "
        "whatever was not saved.",
    )
