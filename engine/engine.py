"""Runs the service from Python, without HTTP. Requests go through the same checks, journal and queues as the SDK's."""

import asyncio
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from engine.api.common.bodies import parse_json
from engine.api.common.checks import check_at_most
from engine.api.common.keys import LOCAL_USER
from engine.api.tinker import batches, steps
from engine.api.tinker.protobuf import messages
from engine.api.tinker.samples import SampleRequest
from engine.api.tinker.training import Lora
from engine.config import Config
from engine.lifecycle.models import ServedModel
from engine.records.errors import ConflictError, Failure, NotFoundError, OverloadedError, UserError, WarmloopError
from engine.records.requests import CheckpointSaved, PublishSampler, SamplerReady, SaveCheckpoint, TrainingRequest
from engine.records.sampling import Samples
from engine.records.training import AdamParams, Logprobs, OptimStep, Stepped
from engine.records.weights import AdapterSpec
from engine.scheduling import Tenant
from engine.scheduling.intake.compatibility import spec_for_new_run
from engine.service import open_service
from engine.store import Run
from engine.system.logs import embedded_logs
from statemachine import Create, Delete, Expire, Kind, Resume, Shutdown, State, Unload
from statemachine.data import ServicePhase
from statemachine.events import RequestEvent

DEFAULT_RANK = 32

# A tenant's name becomes part of checkpoint paths, and must differ from the ids that the SDK's tenants get.
_NAME = re.compile(r"[\w.-]{1,100}")
_POLL_S = 1

T = TypeVar("T")


class Engine:
    """The service as a Python object. Use it as `async with Engine(config) as engine`, from any asyncio tasks.

    Training tenants outlive the block: the next `Engine` on the same data folder finds them by their names. A tenant's
    name is unique among all models. Where `model` is left out, it is the tenant's own model, or else the first one.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._exit = AsyncExitStack()
        # The creates and deletes of one name run one at a time, because each changes both the store and the machine.
        self._name_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as opening:
            opening.enter_context(embedded_logs(self._config.logs))
            service = await opening.enter_async_context(open_service(self._config))
            self._exit = opening.pop_all()
        self._store, self._scheduler, self._models = service.store, service.scheduler, service.models
        return self

    async def __aexit__(self, *exception: Any) -> bool | None:
        return await self._exit.__aexit__(*exception)

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(model.info.name for model in self._models)

    @property
    def state(self) -> State:
        return self._models.first.lifecycle.data.state

    @property
    def epoch(self) -> int:
        return self._models.first.lifecycle.data.epoch

    def state_of(self, model: str) -> State:
        return self._models.named(model).lifecycle.data.state

    def epoch_of(self, model: str) -> int:
        return self._models.named(model).lifecycle.data.epoch

    async def submit(self, event: RequestEvent | Expire, *, model: str | None = None) -> None:
        """Submits a lifecycle event and returns once it has come true, or raises the reason why it will not.

        `Expire` has no outcome to wait for. `Shutdown`, and `Unload` without a model, go to all models.
        """
        match event:
            case Create(kind=Kind.SAMPLER):
                await self._create(event, None, model)
            case Create(kind=kind):
                rank = 0 if kind == Kind.FULL else min(DEFAULT_RANK, self._model_of(event.tenant, model).max_lora_rank)
                await self._create(event, Lora(rank=rank).checked(), model)
            case Delete():
                await self._delete(event, model)
            case Expire():
                self._model_of(event.tenant, model).lifecycle.post(event)
            case Resume():
                await self._model_of(event.tenant, model).lifecycle.submit(event)
            case Shutdown() | Unload() if model is None or isinstance(event, Shutdown):
                await self._models.submit_to_all(event)
            case _:
                await self._models.named(model).lifecycle.submit(event)

    async def create(self, tenant: str, *, rank: int, model: str | None = None, **lora: Any) -> None:
        """Creates a training tenant with an adapter of this rank, or a full fine-tune for rank 0.

        `lora` takes `seed`, `train_attn`, `train_mlp` and `train_unembed`.
        """
        spec = parse_json(_json(rank=rank, **lora), Lora).checked()
        check_at_most(rank, self._model_of(tenant, model).max_lora_rank, "rank", "max_lora_rank")
        run = self._store.runs.find(tenant)
        if run and not run.closed and spec != replace(run.spec, seed=spec.seed, expert_layout=spec.expert_layout):
            raise ConflictError(
                f"{tenant!r} exists with another rank or other modules: delete it, or choose another name"
            )
        await self._create(Create(tenant, Kind.LORA if rank else Kind.FULL), spec, model)

    async def forward_backward(
        self, tenant: str, data: Sequence[Mapping[str, ArrayLike]], loss_fn: str = "cross_entropy", **config: float
    ) -> Logprobs:
        """Accumulates the loss's gradients for the data, and returns their logprobs.

        Each datum has `tokens`, `target_tokens` and the loss's inputs, named as in the SDK.
        """
        message = messages.ForwardBackwardRequest(
            model_id=tenant, data=map(_datum, data), loss_fn=loss_fn, loss_fn_config=config
        )
        return await self._train(tenant, batches.forward_backward(message, self._model_of(tenant).info), Logprobs)

    async def optim_step(self, tenant: str, **adam: float) -> Stepped:
        """Applies the accumulated gradients. `adam` takes the fields of the SDK's `AdamParams`."""
        checked = parse_json(_json(**adam), steps.Adam)
        return await self._train(tenant, OptimStep(tenant, AdamParams(**vars(checked))), Stepped)

    async def save_state(self, tenant: str, name: str) -> str:
        """Saves a checkpoint with weights and optimizer state, and returns its `tinker://` path."""
        checked = parse_json(_json(model_id=tenant, seq_id=0, path=name), steps.SaveState)
        return (await self._train(tenant, SaveCheckpoint("weights", checked.path), CheckpointSaved)).path

    async def publish(self, tenant: str) -> str:
        """Returns the id of a sampler on the tenant's current weights, or the base model's for a sampling tenant."""
        found = self._find(tenant)
        if found.training is None:
            return await self._model_of(tenant).lanes.sampling.create(found.client.session_id, 0, None)
        return (await self._train(tenant, PublishSampler(found.training.last_seq + 1), SamplerReady)).sampler_id

    async def sample(self, sampler: str, prompt: ArrayLike, *, num_samples: int = 1, **params: Any) -> Samples:
        """Returns completions of a prompt's tokens. `params` takes the fields of the SDK's `SamplingParams`."""
        seq = secrets.randbits(62)
        body = _json(
            sampling_session_id=sampler,
            seq_id=seq,
            prompt={"chunks": [{"tokens": prompt}]},
            sampling_params=params,
            num_samples=num_samples,
        )
        stored = self._store.samplers.get(sampler)
        model = self._models.of(stored.base_model)
        sample, _ = parse_json(body, SampleRequest).checked(model.info, self._config.max_samples_per_request)
        request_id = await model.lanes.sampling.submit(stored, seq, sample)
        return await self._outcome(request_id, Samples)

    async def _create(self, create: Create, spec: AdapterSpec | None, model_name: str | None) -> None:
        async with self._name_locks.setdefault(create.tenant, asyncio.Lock()):
            model = self._model_of(create.tenant, model_name)
            tenant = model.lanes.tenants.find(create.tenant) or await self._register(create.tenant, spec, model)
            if tenant.kind != create.kind:
                raise ConflictError(
                    f"{tenant.id!r} exists as a {tenant.kind} tenant: delete it, or choose another name"
                )
            try:
                await model.lifecycle.submit(Create(tenant.id, Kind(tenant.kind), cause=create.cause))
            except WarmloopError:
                known = model.lifecycle.data.tenants.get(tenant.id)
                # A first create that fails must leave nothing behind.
                if not (known and known.ever_attached):
                    await self._finish(tenant)
                raise

    async def _register(self, name: str, spec: AdapterSpec | None, model: ServedModel) -> Tenant:
        """Stores a new tenant in a client session of its own, so that its sampling and its results end with it."""
        if not _NAME.fullmatch(name):
            raise UserError(f"{name!r} cannot name a tenant: use 1 to 100 letters, digits, and . _ -")
        if (stored := self._store.runs.find(name)) and not stored.closed:
            raise ConflictError(
                f"{name!r} exists on {stored.base_model!r}, which is not served: choose another name or data_dir"
            )
        if self._store.checkpoints.page(run_id=name, limit=0).total:
            raise ConflictError(f"a deleted tenant's checkpoints are still named after {name!r}: choose another name")
        session = await self._scheduler.open_session(LOCAL_USER.name)
        run = None
        if spec:
            spec = spec_for_new_run(spec, model.info)
            run = Run(id=name, session_id=session.id, owner=session.owner, base_model=model.info.name, spec=spec)
            self._store.runs.add(run)
            await self._store.database.durable()
        return model.lanes.tenants.add(name, self._scheduler.presence.hear(session.id), run)

    async def _delete(self, delete: Delete, model_name: str | None) -> None:
        async with self._name_locks.setdefault(delete.tenant, asyncio.Lock()):
            model = self._model_of(delete.tenant, model_name)
            tenant = model.lanes.tenants.find(delete.tenant)
            await model.lifecycle.submit(delete)
            # Only a tenant of ours ends its session, because an SDK client's session may have other tenants.
            if tenant and _NAME.fullmatch(tenant.id):
                await self._finish(tenant)

    async def _finish(self, tenant: Tenant) -> None:
        await self._models.delete(await self._scheduler.finish_session(tenant.client.session_id, "success"))

    def _model_of(self, tenant: str, name: str | None = None) -> ServedModel:
        named = self._models.named(name)
        own = next((model for model in (named, *self._models) if model.lanes.tenants.find(tenant)), named)
        if name is not None and own is not named:
            raise ConflictError(f"{tenant!r} exists on {own.info.name!r}: delete it, or choose another name")
        return own

    def _find(self, name: str) -> Tenant:
        tenant = self._model_of(name).lanes.tenants.find(name)
        if tenant is None:
            raise NotFoundError(f"there is no tenant {name!r}: create it first")
        return tenant

    async def _train(self, name: str, request: TrainingRequest, kind: type[T]) -> T:
        lane = self._find(name).training
        if lane is None:
            raise UserError(f"{name!r} is a sampling tenant, and cannot train")
        request_id = await self._model_of(name).lanes.training.submit(name, lane.last_seq + 1, request)
        return await self._outcome(request_id, kind)

    async def _outcome(self, request_id: str, kind: type[T]) -> T:
        while (outcome := (await self._scheduler.futures.wait(request_id, None, _POLL_S)).outcome) is None:
            if all(model.lifecycle.data.service is ServicePhase.CLOSED for model in self._models):
                raise OverloadedError("the engine has shut down; the next one on this data folder runs the request")
        if isinstance(outcome, Failure):
            raise outcome.error()
        assert isinstance(outcome, kind)
        return outcome


def _json(**fields: Any) -> bytes:
    return json.dumps(fields, default=lambda array: np.asarray(array).tolist()).encode()


def _datum(datum: Mapping[str, ArrayLike]) -> Any:
    inputs = {name: np.asarray(values) for name, values in datum.items()}
    given = inputs.pop("tokens", np.zeros(0, np.int32))
    tokens = given.astype("<i4")
    if given.ndim != 1 or not np.array_equal(given, tokens):
        raise UserError("a datum's tokens must be a flat list of token ids")
    return messages.Datum(
        model_input=[{"encoded_text": {"tokens": tokens.tobytes()}}],
        loss_fn_inputs={name: _tensor(values) for name, values in inputs.items()},
    )


def _tensor(values: Any) -> Any:
    dtype, code = ("<i8", messages.DTYPE_INT64) if values.dtype.kind in "iu" else ("<f4", messages.DTYPE_FLOAT32)
    return messages.Tensor(dtype=code, shape=values.shape, dense=values.astype(dtype).tobytes())
