"""The promises of `--numerics exact`, as checks on any rig. They compare bits, never tolerances."""

import numpy as np
from msgspec.structs import replace

from engine.records.sampling import PromptScoring
from engine.records.training import AdamParams, Attach, Detach, OptimStep
from tests.worker.harness import sample, train, with_tokens


def same_bits(found, expected):
    np.testing.assert_array_equal(np.asarray(found).view(np.int32), np.asarray(expected).view(np.int32))


def learning_from(tenant, request, samples):
    sequences = [np.concatenate([request.prompt, each.tokens]) for each in samples.completions]
    command = with_tokens(train(tenant, [len(each) - 1 for each in sequences]), [each[:-1] for each in sequences])
    targets = np.concatenate([each[1:] for each in sequences], dtype=np.int32)[:, None]
    return replace(command, batch=replace(command.batch, targets=targets)), sequences


def check_sampled_trained_and_scored_agree(rig, tenant, prompt, max_tokens, num_samples, company=()):
    request = sample(rig.publish(*tenant), prompt, max_tokens=max_tokens, num_samples=num_samples)
    samples = rig.run(*company, request)[-1]
    command, sequences = learning_from(tenant[0], request, samples)
    expected = np.stack([each.logprobs for each in samples.completions])
    scoring = replace(request, prompt=sequences[0].astype(np.int32), scoring=PromptScoring(), num_samples=1)
    scoring = replace(scoring, params=replace(request.params, max_tokens=1))
    for each in (command, replace(command, forward_only=True)):
        logprobs = rig.do(each).logprobs.reshape(num_samples, -1)
        same_bits(logprobs[:, -max_tokens:], expected)
    same_bits(rig.do(scoring).scores.logprobs, logprobs[0])


def check_company_changes_nothing(rig, tenant, lengths, company):
    """`company` gives other tenants' commands anew each time."""
    (name, spec), outcomes = tenant, []
    saved = rig.save(name, "optimizer")
    for others in ([], company()):
        rig.do(Attach("twin", spec, saved))
        steps = [train("twin", lengths), train("twin", lengths[::-1], seed=1), OptimStep("twin", AdamParams(1e-3))]
        *_, first, second, stepped = rig.run(*others, *steps)
        state = rig.worker.trainer.slots.get("twin").rows()
        outcomes.append(
            [first.logprobs, second.logprobs, np.float32([stepped.grad_norm]), *(each.cpu() for each in state)]
        )
        rig.do(Detach("twin"))
    assert np.isfinite(stepped.grad_norm)
    for found, expected in zip(*outcomes, strict=True):
        same_bits(found, expected)


def check_the_cache_changes_nothing(rig, tenant, prompt, max_tokens=24):
    """Computed from nothing, then from a cached prefix, then preempted in the middle."""
    request, outcomes = sample(rig.publish(*tenant), prompt, max_tokens=max_tokens, num_samples=2), []
    outcomes += [rig.do(request), rig.do(request)]
    rig.submit((request, outcomes.append))
    sampler = rig.worker.sampler
    while not any(sequence.tokens for sequence in sampler.batcher.admitted):
        rig.worker.step()
    for sequence in list(sampler.batcher.admitted):
        sampler.batcher.preempt(sequence)
    rig.run()
    first, *later = (each.completions for each in outcomes)
    assert len(later) == 2
    for completions in later:
        same_bits([each.logprobs for each in completions], [each.logprobs for each in first])
