"""Two users' RL through the SDK, whose every number can be compared between servers."""

import os
from dataclasses import dataclass, field

import numpy as np
import tinker
from prometheus_client.parser import text_string_to_metric_families as parse_metrics

from tests.runtime.scripts import PROMPT, Learner, datum, greedy
from tests.server import wait_until

GROUP = 16
PARAMS = tinker.SamplingParams(max_tokens=24, seed=5, stop=[])
# This is enough for a run's home to have other replicas compute parts of it.
LARGE_BATCH = [datum(row.tolist()) for row in np.random.default_rng(0).integers(3, 250, size=(64, 100))]


@dataclass
class Transcript:
    # Each of these ran with nothing beside it, and so has the same bits on a CPU too.
    alone: list = field(default_factory=list)
    group_tokens: list = field(default_factory=list)
    group_logprobs: list = field(default_factory=list)

    def assert_equals(self, other, *, exact):
        assert self.alone == other.alone
        assert self.group_tokens == other.group_tokens
        np.testing.assert_allclose(self.group_logprobs, other.group_logprobs, rtol=0, atol=0 if exact else 1e-4)

    def assert_close(self, other):
        """Runs that are replayed side by side share micro-batches, which rounds in another way on a CPU."""
        assert self.group_tokens == other.group_tokens
        for found, expected in zip(
            [*self.alone, self.group_logprobs], [*other.alone, other.group_logprobs], strict=True
        ):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def play(server, faults):
    """Runs a round for each fault, which strikes while both runs' groups are in flight, and returns the numbers."""
    transcript = Transcript()
    with server.client() as service:
        learners = [Learner(service, server.model, rank=1, seed=seed) for seed in (0, 1)]
        for fault in faults:
            samplers = []
            for learner in learners:
                large = learner.trainer.forward_backward(LARGE_BATCH, "cross_entropy").result()
                learner.step()
                samplers.append(learner.publish())
                transcript.alone.append([each["logprobs"].tolist() for each in large.loss_fn_outputs])
                transcript.alone.append(greedy(samplers[-1]).logprobs)
            groups = [sampler.sample(PROMPT, GROUP, PARAMS) for sampler in samplers]
            if fault:
                fault()
            # These versions were in no snapshot, so the lost replica held the only copy of one.
            groups += [sampler.sample(PROMPT, GROUP, PARAMS) for sampler in samplers]
            for sequence in [sequence for group in groups for sequence in group.result().sequences]:
                transcript.group_tokens.append(sequence.tokens)
                transcript.group_logprobs += sequence.logprobs
        for learner in learners:
            learner.step()
            transcript.alone += [learner.losses, greedy(learner.publish()).logprobs]
    return transcript


def replicas(server):
    return server.runtime()["replicas"]


def assert_both_compute_one_runs_batch(server):
    def training_s():
        samples = [sample for family in parse_metrics(server.http.get("/metrics").text) for sample in family.samples]
        return {each.labels["replica"]: each.value for each in samples if each.labels.get("work") == "train"}

    def both_have_worked():
        learner.trainer.forward_backward(LARGE_BATCH, "cross_entropy").result()
        return sum(seconds > before.get(replica, 0) for replica, seconds in training_s().items()) == 2

    with server.client() as service:
        learner, before = Learner(service, server.model, rank=1), training_s()
        # The home may finish a batch alone before its helper has connected.
        wait_until(both_have_worked, timeout_s=20)


def strike(server, index, signal):
    """Returns a fault that signals a replica's worker, once each replica is up and is home to one of the two runs."""

    def fault():
        wait_until(lambda: [(each["phase"], each["runs"]) for each in replicas(server)] == [("up", 1)] * 2)
        os.kill(replicas(server)[index]["worker_pids"][0], signal)

    return fault
