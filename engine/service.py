"""Wires the parts together into a service. `warmloop serve` puts HTTP in front of it, and `Engine` a Python API."""

import ctypes
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

import anyio
import structlog

from engine.base_model.identity import identify_models
from engine.config import Config
from engine.config.models import model_configs
from engine.lifecycle.arbiter import overfull
from engine.lifecycle.devices import Devices
from engine.lifecycle.lifecycle import DeviceSharing, Lifecycle
from engine.lifecycle.models import ServedModel, ServedModels
from engine.lifecycle.producers import reap_sessions
from engine.records.errors import StartupError
from engine.records.launch import ModelInfo, WorkerSettings
from engine.runtime.factory import ModelToPlace, open_placements
from engine.runtime.interface import Demand, Placement
from engine.scheduling import Scheduler
from engine.scheduling.accounts.allowances import AllowanceOf, default_allowance
from engine.store import Store
from engine.store.proxy import Proxy
from statemachine import Shutdown

log = structlog.get_logger()


@dataclass(frozen=True)
class Service:
    store: Store
    scheduler: Scheduler
    models: ServedModels


@asynccontextmanager
async def open_service(
    config: Config, allowance_of: AllowanceOf = default_allowance, heir: str | None = None
) -> AsyncIterator[Service]:
    """Opens the store, the scheduler and each model's lifecycle, without waiting for a runtime to start.

    `heir` names the user who gets what was stored while the server had no keys. Raises `StartupError`.
    """
    configs = model_configs(config)
    for each in configs:
        _check_gpu_driver(each)
    with ungrouped(), Store.open(config.data_dir, flush=config.fsync, heir=heir) as store:
        infos = await identify_models(configs, store)
        async with (
            open_placements(
                list(map(_to_place, configs, infos)),
                versions_dir=store.versions_dir,
                scratch_dir=store.scratch_dir,
                logs=config.logs,
            ) as placements,
            Scheduler.open(config, store, infos, allowance_of) as scheduler,
            open_models(configs, placements, scheduler, store) as models,
        ):
            yield Service(store, scheduler, models)


@asynccontextmanager
async def open_models(
    configs: Sequence[Config], placements: Sequence[Placement], scheduler: Scheduler, store: Store
) -> AsyncIterator[ServedModels]:
    """Starts a lifecycle for each of the scheduler's models."""
    devices = Devices(configs[0].device_turn)
    served: list[ServedModel] = []
    prewarmed: list[Demand] = []
    async with AsyncExitStack() as stack:
        for config, placement, (name, lanes) in zip(configs, placements, scheduler.lanes.items(), strict=True):
            lanes.admission.set_replicas(placement.replicas)
            sharing = None
            if len(configs) > 1:
                demand = await placement.demand()
                sharing = DeviceSharing(
                    name, lanes.admission, devices, has_room_at_start=not overfull([*prewarmed, demand])
                )
                if config.prewarm_inference and sharing.has_room_at_start:
                    prewarmed.append(demand)
            proxy = Proxy(store.database, name) if served else store.proxy
            lifecycle = await stack.enter_async_context(
                Lifecycle.open(config, placement, lanes.tenants, proxy, sharing)
            )
            served.append(ServedModel(lanes.model, lanes, lifecycle, config.max_lora_rank))
        models = ServedModels(served)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(reap_sessions, scheduler, configs[0], lambda name: models.of(name).lifecycle)
                if len(models) > 1:
                    tasks.start_soon(devices.watch)
                yield models
                tasks.cancel_scope.cancel()
        finally:
            # The models shut down together. The exit stack alone would close them one by one, starting with the last.
            for model in served[:-1]:
                model.lifecycle.post(Shutdown())


def _to_place(config: Config, model: ModelInfo) -> ModelToPlace:
    on_longest_sequence = None if config.given_sequence_length else partial(_fit_context, model, model.context_length)
    return ModelToPlace(config, worker_settings(config, model), on_longest_sequence)


def worker_settings(config: Config, model: ModelInfo) -> WorkerSettings:
    """Returns the workers' settings, with the source, revision, fingerprint and context found for the model."""
    found = model.model_dump(include={"revision", "fingerprint"})
    found |= {"base_model": model.source, "max_sequence_length": model.context_length}
    return WorkerSettings.model_validate(config.model_dump() | found)


def _fit_context(model: ModelInfo, own_length: int, longest_sequence: int) -> None:
    """Shortens the model's context to what a runtime's memory allows.

    Everything that checks requests shares this one `ModelInfo`, and so sees the change.
    """
    model.context_length = min(own_length, longest_sequence)
    if longest_sequence < own_length:
        log.warning(
            "memory limits the context", model=model.name, context_length=longest_sequence, of_the_model=own_length
        )


def _check_gpu_driver(config: Config) -> None:
    """Refuses `--device cuda` without a driver. The worker checks more, but may not start until a request."""
    if config.device == "cuda" and config.placement == "local":
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise StartupError("there is no GPU driver here: install NVIDIA's, or pass --device cpu") from None


@contextmanager
def ungrouped() -> Iterator[None]:
    """Raises a lone error as itself, without the exception group that each task group has wrapped it in."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__
