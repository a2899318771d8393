"""These functions turn a run's request into the worker's command, and the worker's result into an outcome."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec.structs import replace

from engine.records.base import Array
from engine.records.errors import Failure, WarmloopError
from engine.records.requests import (
    CheckpointSaved,
    LoadCheckpoint,
    Outcome,
    PublishSampler,
    Request,
    RunReady,
    SamplerReady,
    SaveCheckpoint,
)
from engine.records.training import (
    Attach,
    DropGradient,
    ForwardBackward,
    Load,
    Logprobs,
    OptimStep,
    Publish,
    Save,
    Stepped,
)
from engine.records.weights import Stored, Version
from engine.records.wire import Command, Result
from engine.store import Run, Store, StoredSampler
from engine.store.checkpoints import checkpoint_path
from engine.store.journal import JournalEntry
from engine.store.samplers import sampler_id

_NOT_FINITE = (
    "optim_step was not applied, because the gradient is not finite: check the logprobs, advantages and weights sent "
    "since the last step. That gradient is dropped; the weights and the optimizer's state are as they were"
)
_OVERFLOWS = (
    "optim_step was not applied, because it would leave weights that are not finite: check learning_rate, "
    "weight_decay, eps and the betas. Its gradient is dropped; the weights and the optimizer's state are as they were"
)


def adds_gradient(request: object) -> bool:
    return isinstance(request, ForwardBackward) and not request.forward_only


def ends_gradient(request: object) -> bool:
    """Returns whether the request applies or drops the gradient that has accumulated before it."""
    return isinstance(request, OptimStep | DropGradient | LoadCheckpoint)


def changes_run(request: Request) -> bool:
    """Returns whether the request must be replayed to rebuild the run and its versions."""
    return adds_gradient(request) or ends_gradient(request) or isinstance(request, PublishSampler)


def checkpoint_of(request: Request, run: Run) -> str | None:
    """Returns the path of the checkpoint that the request reads or writes, if there is one."""
    if isinstance(request, SaveCheckpoint):
        return checkpoint_path(run.id, request.kind, request.name)
    return request.path if isinstance(request, LoadCheckpoint) else None


def with_path(path: str | None, error: WarmloopError) -> WarmloopError:
    """Returns the error with the checkpoint's path in front, since the worker knows a checkpoint only by its folder."""
    return type(error)(f"{path}: {error}") if path else error


def version_of(entry: JournalEntry, run: Run, store: Store) -> Version:
    """Returns the weights that the entry names, which are a checkpoint's or an unnamed version's."""
    if entry.folder:
        stored = store.folders.get(entry.folder)
        return Version(entry.folder, run.spec, stored.folder, stored.checksum)
    assert entry.version
    return Version(entry.version, run.spec, str(store.folders.versions_of(run.id) / entry.version))


def attach_command(run_id: str, store: Store) -> Attach:
    """Returns the command that gives a run a slot, which holds its snapshot or else fresh weights."""
    run = store.runs.get(run_id)
    return Attach(run_id, run.spec, store.folders.get(run.snapshot) if run.snapshot else None)


def to_command(request: Request, entry: JournalEntry, run: Run, store: Store) -> Command:
    match request:
        case LoadCheckpoint():
            assert entry.folder
            return Load(run.id, store.folders.get(entry.folder), request.optimizer)
        case SaveCheckpoint():
            return Save(run.id, str(store.folders.new()), "optimizer" if request.kind == "weights" else "weights")
        case PublishSampler():
            return Publish(run.id, version_of(entry, run, store), pinned=store.rollouts.pinned_versions(run.id))
    assert isinstance(request, ForwardBackward | OptimStep | DropGradient)
    return request


def conclude(
    request: Request, entry: JournalEntry, result: Result, run: Run, store: Store
) -> tuple[Outcome, Callable[[], object] | None]:
    """Returns the request's outcome, and a function that writes the rows which must be stored together with it."""
    match request:
        case LoadCheckpoint():
            return RunReady(run.id, request.path), None
        case SaveCheckpoint():
            assert isinstance(result, Stored)
            saved = CheckpointSaved(request.kind, checkpoint_path(run.id, request.kind, request.name))
            step = store.history.step_before(run.id, entry.position)
            return saved, partial(store.checkpoints.add, run, request, result, step)
        case PublishSampler():
            sampler = StoredSampler(
                id=sampler_id(entry.session_id, request.sampler_seq),
                session_id=entry.session_id,
                owner=run.owner,
                base_model=run.base_model,
                run_id=run.id,
                version=entry.version,
                inflight=request.inflight,
            )
            return SamplerReady(sampler.id), partial(_add_sampler, sampler, store)
        case DropGradient():
            return Failure("user", request.reason), None
        case ForwardBackward(loss="cross_entropy"):
            assert isinstance(result, Logprobs)
            return with_cross_entropy(result, request.batch.inputs["weights"]), None
    assert isinstance(result, Logprobs | Stepped)
    if isinstance(result, Stepped) and not math.isfinite(result.grad_norm):
        # The worker reports this as a result and not as an error, because a replay has to drop that gradient again.
        return Failure("user", _NOT_FINITE), None
    if isinstance(result, Stepped) and result.overflows:
        return Failure("user", _OVERFLOWS), None
    return result, None


def with_cross_entropy(result: Logprobs, weights: Array) -> Logprobs:
    """Returns the result with each token's loss. A token without weight has none, even at a logprob of -inf."""
    return replace(result, elementwise_loss=weights * np.where(weights == 0, 0, -result.logprobs))


def _add_sampler(sampler: StoredSampler, store: Store) -> None:
    store.samplers.add(sampler)
    if sampler.inflight:
        assert sampler.run_id and sampler.version
        store.runs.set_inflight_version(sampler.run_id, sampler.version)
