"""Picks up where the last server stopped: each open run gets its lane back, and each pending request its place."""

from engine.records.errors import Failure
from engine.records.launch import ModelInfo
from engine.records.sampling import Sample
from engine.scheduling.compatibility import is_served
from engine.scheduling.futures import Futures
from engine.scheduling.job import Job
from engine.scheduling.presence import Presence
from engine.scheduling.sampling import Sampling, sampler_of
from engine.scheduling.tenants import Tenants
from engine.store import Store


def recover(
    store: Store, model: ModelInfo, presence: Presence, futures: Futures, tenants: Tenants, sampling: Sampling
) -> None:
    # The last server may have stopped halfway through finishing a session.
    in_use = {run.session_id for run in store.runs.unclosed()} | set(store.journal.sessions())
    for session_id in in_use - presence.clients.keys():
        assert session_id
        store.clear_session(session_id)

    for run in store.runs.unclosed():
        if run.session_id and is_served(run.base_model, model):
            tenants.add(run.id, presence.clients[run.session_id], run)

    other_model = Failure("user", f"the server was restarted with another base model, {model.name!r}")
    for entry in store.journal.entries():
        tenant = tenants.find(entry.run_id)
        lane = tenant.training if tenant and not entry.is_sample else None
        sampler = store.samplers.get(sampler_of(entry.request_id)) if entry.is_sample else None
        if lane and entry.pending:
            lane.add(Job(entry, lane, store.journal.request(entry)))
        elif lane:
            lane.add_replay(Job(entry, lane, None, pending=False))
        elif sampler and is_served(sampler.base_model, model):
            sample = store.journal.request(entry)
            assert isinstance(sample, Sample)
            sampling.enqueue(presence.clients[entry.session_id], entry, sample, sampler.model_path)
        elif entry.pending:
            futures.record(entry, other_model)
