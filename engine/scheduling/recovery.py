"""Recovery picks up where the last server stopped.

Each open run gets its lane back, and each pending request its place in the queue.
"""

from collections.abc import Sequence

from engine.records.accumulation import Accumulation
from engine.records.errors import Failure
from engine.records.sampling import Sample
from engine.scheduling.accounts.presence import Presence
from engine.scheduling.intake.compatibility import by_stored_name
from engine.scheduling.intake.sampling import sampler_of
from engine.scheduling.model_lanes import ModelLanes
from engine.scheduling.queue.futures import Futures
from engine.scheduling.queue.job import Job
from engine.scheduling.training.accumulation import spoiled
from engine.store import Store


def recover(store: Store, models: Sequence[ModelLanes], presence: Presence, futures: Futures) -> None:
    """Rebuilds the lanes from the store. It runs once, before the server takes any request."""
    # The last server may have stopped halfway through cutting a journal or finishing a session.
    in_use = {run.session_id for run in store.runs.unclosed()} | set(store.journal.sessions())
    for session_id in in_use - presence.clients.keys():
        assert session_id
        store.clear_session(session_id)
    while store.journal.purge_batch():
        pass

    lanes_of = by_stored_name([(lanes.model, lanes) for lanes in models])
    training_lanes = {}
    for run in store.runs.unclosed():
        if run.session_id and (lanes := lanes_of.get(run.base_model)):
            training_lanes[run.id] = lanes.tenants.add(run.id, presence.clients[run.session_id], run).training

    names = ", ".join(repr(lanes.model.name) for lanes in models)
    others = "other base models" if len(models) > 1 else "another base model"
    other_model = Failure("user", f"the server was restarted with {others}, {names}")
    for entry in store.journal.entries():
        lane = None if entry.is_sample else training_lanes.get(entry.run_id or "")
        sampler = store.samplers.get(sampler_of(entry.request_id)) if entry.is_sample else None
        if lane and entry.pending:
            lane.add(Job(entry, lane, lane.owner, store.journal.request(entry)))
        elif lane:
            lane.add_replay(Job(entry, lane, lane.owner, None, pending=False))
        elif sampler and (lanes := lanes_of.get(sampler.base_model)):
            sample = store.journal.request(entry)
            assert isinstance(sample, Sample)
            lanes.sampling.enqueue(presence.clients[entry.session_id], entry, sample, sampler.model_path)
        elif entry.pending:
            if not entry.is_sample and (trained := store.runs.find(entry.run_id or "")):
                # It may be part of a batch, whose other parts are there when the run's own model is served again.
                state = spoiled(trained.accumulation or Accumulation(), other_model.message)
                store.runs.mark_failure(trained.id, trained.last_seq, state)
            futures.record(entry, other_model)
