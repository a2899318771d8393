"""The promises of `--numerics exact`, as checks on any rig. They compare bits, never tolerances."""

from functools import partial
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from engine.records.sampling import RECORDED_TOP, Candidates, PromptScoring
from engine.records.training import LOSSES, AdamParams, Attach, Detach, ForwardBackward, OptimStep
from engine.worker.batch.packed import Mode
from engine.worker.model.graphs import bucket_sizes
from engine.worker.request import Request
from engine.worker.training.job import TrainingJob
from engine.worker.training.units import plan_units
from tests.worker.drafters import ScriptedDrafter, drafting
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


def check_episodes_in_parts(rig, tenant, company, prompt, tail):
    """Episodes that share a prompt across passes, one without weights, have the logprobs that each has alone."""
    (name, spec), rng, outcomes = tenant, np.random.default_rng(0), []
    saved, shared = rig.save(name, "optimizer"), rng.integers(0, 256, prompt)
    episodes = [np.concatenate([shared, [index], rng.integers(0, 256, tail - 1)]) for index in range(4)]
    command = with_tokens(train("twin", [prompt + tail] * 4), episodes)
    command.batch.inputs["weights"].reshape(4, -1)[:, prompt // 2 : -tail // 2] = 0
    command.batch.inputs["weights"].reshape(4, -1)[1] = 0
    # The later parts find the first few rows scored already.
    command.batch.inputs["weights"].reshape(4, -1)[:, :5] = 0
    command.batch.targets.reshape(4, -1)[:, :5] = shared[1:6]
    job = TrainingJob(Request(0, "", command, print), command)
    assert [unit.prefix_tokens for unit in plan_units(job.data, rig.worker.trainer.lanes._limits)] == [0, prompt]
    for others in ([], company):
        rig.do(Attach("twin", spec, saved))
        logprobs = rig.do(*others, command).logprobs
        outcomes.append(rig.worker.trainer.slots.get("twin").gradient.cpu().numpy().copy())
    same_bits(*outcomes)
    same_bits(logprobs, rig.do(replace(command, forward_only=True)).logprobs)
    return command


def check_sharing_a_pass_changes_nothing(rig, running, arriving):
    """The `arriving` request is prefilled in a pass in which the `running` ones decode. Returns that pass's batch."""
    commands, outcomes = [*running, arriving], {}
    arrivals = [(command, partial(outcomes.__setitem__, index)) for index, command in enumerate(commands)]
    # Another user has a prefix cache of their own, so the prompts are prefilled again below.
    alone = [rig.do(command, user="alone") for command in commands]
    rig.submit(*arrivals[:-1])
    with patch.object(rig.worker.model, "forward", wraps=rig.worker.model.forward) as forward:
        rig.submit(arrivals[-1])
    rig.run()
    for index, expected in enumerate(alone):
        for found, own in zip(outcomes[index].completions, expected.completions, strict=True):
            same_bits(found.tokens, own.tokens)
            same_bits(found.logprobs, own.logprobs)
    [((batch,), _)] = forward.call_args_list
    assert sorted(batch.lengths) == [1] * sum(each.num_samples for each in running) + [len(arriving.prompt)]
    return batch


def check_every_size_of_batch_decodes_alike(rig, version):
    """Each size has a graph of its own, in which cuBLAS may choose other kernels."""
    sizes = bucket_sizes(Mode.DECODE, rig.worker.plan.max_sequences)
    commands = [sample(version, [seed % 256], max_tokens=3, seed=seed) for seed in range(sizes[-1])]

    def logprobs(chosen):
        return [samples.completions[0].logprobs for samples in rig.run(*commands[chosen])]

    with drafting(rig):
        expected = np.concatenate([logprobs(slice(at, at + sizes[0])) for at in range(0, sizes[-1], sizes[0])])
        for rows in sizes:
            same_bits(logprobs(slice(rows)), expected[:rows])


def check_speculation_changes_nothing(rig, commands, quality):
    """Drafts that are right so often give the bits of plain decoding. Returns the batches that verified them."""
    with drafting(rig):
        expected = rig.run(*commands, user="plain")
    with (
        drafting(rig, ScriptedDrafter(rig, commands, expected, quality), least_depth=3),
        patch.object(rig.worker.model, "forward", wraps=rig.worker.model.forward) as forward,
    ):
        outcomes = rig.run(*commands, user="drafting")
    for samples, plain in zip(outcomes, expected, strict=True):
        for found, own in zip(samples.completions, plain.completions, strict=True):
            same_bits(found.tokens, own.tokens)
            same_bits(found.logprobs, own.logprobs)
    batches = [batch for (batch,), _ in forward.call_args_list]
    return [batch for batch in batches if batch.mode is Mode.DECODE and batch.lengths.max() > 1]


def check_stable_reinforce(rig, tenant, other, prompt, max_tokens):
    """Tops and centring are the same in company. On-policy, the gradient has the bits of importance sampling's."""
    (name, spec), version = tenant, rig.publish(*tenant)
    request = sample(version, prompt, max_tokens=max_tokens, num_samples=2, top_logprobs=RECORDED_TOP)
    tempered = sample(version, 3, max_tokens=1, params={"temperature": 0.5}, top_logprobs=20, is_tempered=True)
    samples, beside = rig.do(request), rig.do(tempered, request)
    tops = [each.top for each in samples.completions]
    for top, again in zip(tops, beside.completions, strict=True):
        same_bits(top.tokens, again.top.tokens)
        same_bits(top.logprobs, again.top.logprobs)

    batch = learning_from("twin", request, samples)[0].batch
    is_sampled = np.tile(np.arange(batch.lengths[0]) >= prompt - 1, 2)[:, None]
    inputs = {"logprobs": is_sampled * np.float32(0), "advantages": is_sampled * np.float32(0.7)}
    inputs["logprobs"][is_sampled] = np.concatenate([each.logprobs for each in samples.completions])
    top = Candidates(np.concatenate([top.tokens for top in tops]), np.concatenate([top.logprobs for top in tops]))
    saved = rig.save(name, "optimizer")

    def outcome(loss, batch, *company, **config):
        rig.do(Attach("twin", spec, saved))
        result = rig.do(*company, ForwardBackward("twin", batch, loss, LOSSES[loss].defaults | config))
        gradient = rig.worker.trainer.slots.get("twin").gradient.cpu().numpy().copy()
        rig.do(Detach("twin"))
        return gradient, result.loss

    fresh = replace(batch, inputs=inputs | {"is_sampled": is_sampled}, sampler_top=top)
    expected, _ = outcome("importance_sampling", replace(batch, inputs=inputs))
    same_bits(outcome("stable_reinforce", fresh, kl_coeff=0)[0], expected)
    # Far off, since on a flat distribution the top tokens hold little mass for centring to act on.
    stale = replace(fresh, sampler_top=replace(top, logprobs=top.logprobs - 3))
    gradient, loss = outcome("stable_reinforce", stale, kl_coeff=0)
    shared = outcome("stable_reinforce", stale, train(other[0], [11], loss="stable_reinforce"), kl_coeff=0)
    same_bits(shared[0], gradient)
    assert shared[1] == loss
    assert np.abs(gradient - expected).max() > 1e-3 * np.abs(expected).max()


def check_the_cache_changes_nothing(rig, tenant, prompt, max_tokens=24):
    """Computed from nothing, then from a cached prefix, then preempted in the middle."""
    request, outcomes = sample(rig.publish(*tenant), prompt, max_tokens=max_tokens, num_samples=2), []
    outcomes += [rig.do(request), rig.do(request)]
    rig.submit((request, outcomes.append))
    sampler = rig.worker.sampler
    while not any(sequence.tokens for sequence in sampler.scheduler.admitted):
        rig.worker.step()
    for sequence in list(sampler.scheduler.admitted):
        sampler.scheduler.preempt(sequence)
    rig.run()
    first, *later = (each.completions for each in outcomes)
    assert len(later) == 2
    for completions in later:
        same_bits([each.logprobs for each in completions], [each.logprobs for each in first])


def check_later_turns_change_nothing(rig, tenant, prompt, lengths):
    """Replies of these lengths end on a stop token. Each next turn reuses them, and has a cold prefill's bits."""
    version = rig.publish(*tenant)
    request = sample(version, prompt, max_tokens=max(lengths) + 8, params={"temperature": 100.0})
    reply = rig.do(request, user="rehearsal").completions[0].tokens.tolist()
    for length in lengths:
        stopping = replace(request, params=replace(request.params, stop_tokens=(reply[length - 1],)))
        history = [*request.prompt, *rig.do(stopping, user=f"warm {length}").completions[0].tokens]
        next_turn = sample(version, [*history, 1, 2, 3], max_tokens=3)
        warm, cold = (rig.do(next_turn, user=f"{user} {length}") for user in ("warm", "cold"))
        assert warm.cached_tokens >= len(history) - 32 and cold.cached_tokens == 0
        same_bits(warm.completions[0].logprobs, cold.completions[0].logprobs)
