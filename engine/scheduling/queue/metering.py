"""The meter adds each request that ends to its user's usage. A replay after a crash is not counted again."""

from engine.records.requests import CheckpointSaved, Outcome
from engine.records.sampling import Sample, Samples
from engine.records.training import Logprobs
from engine.scheduling.queue.job import Job
from engine.store import Run
from engine.store.usage import UsageLog


class Meter:
    def __init__(self, usage: UsageLog) -> None:
        self._usage = usage

    def count(self, job: Job, outcome: Outcome) -> None:
        match outcome, job.request:
            case Logprobs(), _:
                self.add(job, trained_tokens=job.entry.tokens)
            case CheckpointSaved(), _:
                self.add(job, saved_checkpoints=1)
            case Samples(completions=completions, cached_tokens=cached), Sample(prompt=prompt):
                sampled = sum(len(completion.tokens) for completion in completions)
                self.add(job, prefilled_tokens=len(prompt) - cached, cached_tokens=cached, sampled_tokens=sampled)

    def add_to_run(self, run: Run, base_model: str, **amounts: float) -> None:
        self._usage.add(run.owner, base_model, run.session_id or "", run.id, **amounts)

    def add(self, job: Job, **amounts: float) -> None:
        entry = job.entry
        # Requests to the chat routes have no session, and are not journaled.
        session_id = entry.session_id if entry.position else ""
        self._usage.add(job.owner, job.lane.base_model, session_id, entry.run_id or "", **amounts)
