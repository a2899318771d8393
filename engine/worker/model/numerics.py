"""Whether a runtime promises the same bits for a token, however it is computed and whatever runs beside it."""

from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings


def choose_numerics(settings: WorkerSettings, has_kernels: bool, not_native: str | None) -> bool:
    """True for exact."""
    obstacle = None
    if not_native:
        obstacle = f"this model takes the plain transformers path: {not_native}"
    elif settings.tensor_parallel_size > 1 or settings.trainer_replicas > 1:
        obstacle = "--tensor-parallel-size and --trainer-replicas add up their terms in an order that varies"
    elif not has_kernels:
        obstacle = "it needs the GPU kernels, and so a GPU, bfloat16, Triton and a C compiler"
    if obstacle and settings.numerics == "exact":
        raise StartupError(f"--numerics exact cannot be kept here, since {obstacle}")
    return not obstacle and settings.numerics != "fast"
