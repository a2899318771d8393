"""Wires the parts together. `warmloop serve` puts HTTP in front of them, and `Engine` a Python interface."""

import ctypes
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from engine.config import Config
from engine.lifecycle.lifecycle import Lifecycle
from engine.model_identity import identify_model
from engine.placement.factory import open_placement
from engine.records.errors import StartupError
from engine.records.launch import ModelInfo, WorkerSettings
from engine.scheduling import Scheduler
from engine.scheduling.allowances import AllowanceOf, default_allowance
from engine.store import Store


@dataclass(frozen=True)
class Service:
    model: ModelInfo
    store: Store
    scheduler: Scheduler
    lifecycle: Lifecycle


@asynccontextmanager
async def open_service(config: Config, allowance_of: AllowanceOf = default_allowance) -> AsyncIterator[Service]:
    """Raises `StartupError`. It does not wait for a runtime."""
    _check_gpu_driver(config)
    with ungrouped(), Store.open(config.data_dir, flush=config.fsync) as store:
        model = await identify_model(config, store)
        worker = worker_settings(config, model)
        async with (
            open_placement(
                config, worker, versions_dir=store.versions_dir, scratch_dir=store.scratch_dir, logs=config.logs
            ) as placement,
            Scheduler.open(config, store, model, allowance_of) as scheduler,
            Lifecycle.open(config, placement, scheduler, store.proxy) as lifecycle,
        ):
            yield Service(model, store, scheduler, lifecycle)


def worker_settings(config: Config, model: ModelInfo) -> WorkerSettings:
    found = model.model_dump(include={"revision", "fingerprint"})
    found |= {"base_model": model.source, "max_sequence_length": model.context_length}
    return WorkerSettings.model_validate(config.model_dump() | found)


def _check_gpu_driver(config: Config) -> None:
    """The worker checks the GPUs properly, but may not start until the first request."""
    if config.device == "cuda" and config.placement == "local":
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise StartupError("there is no GPU driver here: install NVIDIA's, or pass --device cpu") from None


@contextmanager
def ungrouped() -> Iterator[None]:
    """Let a lone error out as itself, not inside a group for each task group that it has passed."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__
