"""Wires the parts together. `warmloop serve` puts HTTP in front of them, and `Engine` a Python interface."""

import ctypes
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

import anyio
import structlog

from engine.config import Config
from engine.lifecycle.lifecycle import Lifecycle
from engine.lifecycle.models import ServedModel, ServedModels
from engine.lifecycle.producers import reap_sessions
from engine.model_identity import identify_model
from engine.placement.factory import open_placement
from engine.records.errors import StartupError
from engine.records.launch import ModelInfo, WorkerSettings
from engine.scheduling import Scheduler
from engine.scheduling.allowances import AllowanceOf, default_allowance
from engine.store import Store

log = structlog.get_logger()


@dataclass(frozen=True)
class Service:
    store: Store
    scheduler: Scheduler
    models: ServedModels


@asynccontextmanager
async def open_service(config: Config, allowance_of: AllowanceOf = default_allowance) -> AsyncIterator[Service]:
    """Raises `StartupError`. It does not wait for a runtime."""
    _check_gpu_driver(config)
    with ungrouped(), Store.open(config.data_dir, flush=config.fsync) as store:
        model = await identify_model(config, store)
        worker, is_length_given = worker_settings(config, model), "max_sequence_length" in config.model_fields_set
        async with (
            open_placement(
                config,
                worker,
                versions_dir=store.versions_dir,
                scratch_dir=store.scratch_dir,
                logs=config.logs,
                on_longest_sequence=None if is_length_given else partial(_fit_context, model, model.context_length),
            ) as placement,
            Scheduler.open(config, store, [model], allowance_of) as scheduler,
            Lifecycle.open(config, placement, scheduler.lanes[model.name].tenants, store.proxy) as lifecycle,
            anyio.create_task_group() as tasks,
        ):
            models = ServedModels([ServedModel(model, scheduler.lanes[model.name], lifecycle, config.max_lora_rank)])
            tasks.start_soon(reap_sessions, scheduler, config, lambda name: models.of(name).lifecycle)
            yield Service(store, scheduler, models)
            tasks.cancel_scope.cancel()


def worker_settings(config: Config, model: ModelInfo) -> WorkerSettings:
    found = model.model_dump(include={"revision", "fingerprint"})
    found |= {"base_model": model.source, "max_sequence_length": model.context_length}
    return WorkerSettings.model_validate(config.model_dump() | found)


def _fit_context(model: ModelInfo, own_length: int, longest_sequence: int) -> None:
    """All that checks requests shares this one `ModelInfo`."""
    model.context_length = min(own_length, longest_sequence)
    if longest_sequence < own_length:
        log.warning("memory limits the context", context_length=longest_sequence, of_the_model=own_length)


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
