"""A prefix that data share is computed once, and each datum still gets its own outputs and gradient."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from engine.records.training import LOSSES, AdamParams, ForwardBackward, OptimStep
from engine.worker.batch.packed import Mode
from engine.worker.memory.activations import Activations
from engine.worker.model.stepwise import Recompute
from engine.worker.request import Request
from engine.worker.training.job import TrainingJob
from engine.worker.training.units import UnitLimits, plan_units
from tests.worker.families import save_family
from tests.worker.harness import (
    Rig,
    backpropagate,
    gradient_error,
    record_passes,
    rows_of,
    train,
    with_sampler_top,
    with_tokens,
)

pytestmark = pytest.mark.slow

PROMPT = np.random.default_rng(0).integers(0, 256, 256)


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5_moe_text", "gpt_oss"])
def rig(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefixes")
    return Rig(save_family(folder / "model", request.param), folder)


def group(tenant, count, seed, prompt=PROMPT, **options):
    """Each has 12 tokens of its own."""
    tails = np.random.default_rng(seed).integers(0, 256, (count, 12))
    command = train(tenant, [len(prompt) + 12] * count, seed=seed, **options)
    return with_tokens(command, [np.concatenate([prompt, tail]) for tail in tails])


def test_the_data_of_a_request_share_it_but_requests_and_tenants_do_not(rig):
    tenant, neighbour = rig.tenant(expert_layout="shared_outer"), rig.tenant(seed=1)
    commands = [group(tenant[0], 3, seed=1), group(tenant[0], 4, seed=2, width=2), group(tenant[0], 1, seed=3)]
    batches = record_passes(rig)
    *results, _ = rig.run(*commands, group(neighbour[0], 2, seed=1))

    assert rows_of(batches, Mode.TRAIN) == 4 * 256 + (3 + 4 + 1 + 2) * 12
    oracle = rig.oracle(*tenant)
    for command, result in zip(commands, results, strict=True):
        expected = backpropagate(oracle, command)
        np.testing.assert_allclose(result.logprobs, expected, atol=1e-4)
        assert result.loss == pytest.approx(-(expected.numpy() * command.batch.inputs["weights"]).sum(), rel=1e-4)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4


@pytest.mark.parametrize("rig", ["qwen3"], indirect=True)
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_every_loss_gives_the_same_in_a_shared_micro_batch_as_alone_also_across_a_step(rig, rank):
    outcomes = []
    for is_queued in (True, False):
        name, _ = rig.tenant(rank=rank)
        data = [group(name, 2, seed, PROMPT[:32], loss=loss) for loss in LOSSES for seed in (1, 2)]
        commands = [*data, replace(data[-1], forward_only=True), OptimStep(name, AdamParams(eps=1e-2)), *data[-2:]]
        batches = record_passes(rig)
        results = rig.run(*commands) if is_queued else list(map(rig.do, commands))
        scored = [(each.logprobs, each.loss) for each in results if hasattr(each, "loss")]
        outcomes.append((scored, rig.state(name), len(batches)))
    (*queued, queued_passes), (*alone, alone_passes) = outcomes
    torch.testing.assert_close(queued, alone, atol=1e-3, rtol=1e-3)
    assert queued_passes < alone_passes


@pytest.mark.parametrize(("kept_tokens", "prefixes"), [(6500, [0] * 4), (6800, [768]), (1 << 20, [1024])])
def test_long_episodes_share_their_prompt_as_far_as_memory_allows(kept_tokens, prefixes):
    rng = np.random.default_rng(0)
    episodes = [np.concatenate([np.tile(PROMPT, 4), rng.integers(0, 256, 2496)]) for _ in range(8)]
    command = with_tokens(train("run", [3520] * 8), episodes)
    job = TrainingJob(Request(0, "", command, print), command)
    units = plan_units(job.data, UnitLimits(32, 8192, kept_tokens, longest_sequence=1 << 20))
    assert [unit.prefix_tokens for unit in units] == prefixes
    assert [len(part.tokens) for unit in units for part in unit.parts or [unit]] == [6016] * 4


def test_the_turns_of_a_long_conversation_that_each_end_differently_are_one_unit():
    rng = np.random.default_rng(0)
    history = rng.integers(0, 256, 32768)
    turns = [np.concatenate([history[:end], rng.integers(0, 256, 100)]) for end in range(512, 32769, 512)]
    command = with_tokens(train("run", list(map(len, turns))), turns)
    job = TrainingJob(Request(0, "", command, print), command)
    (unit,) = plan_units(job.data, UnitLimits(32, 8192, kept_tokens=0, longest_sequence=1 << 20))
    assert len(unit.tokens) < 1.25 * len(history)


@pytest.mark.parametrize("recompute", [Recompute(), Recompute(2, nested=True)], ids=["kept", "recomputed"])
def test_a_prompt_goes_through_the_layers_once_for_episodes_that_take_several_passes(rig, monkeypatch, recompute):
    tenant, neighbour, rng = rig.tenant(expert_layout="shared_outer"), rig.tenant(), np.random.default_rng(0)
    tails = [300, 280, 1, 290, 310, 270]
    episodes = [np.concatenate([PROMPT[:130], [index], rng.integers(0, 256, n - 1)]) for index, n in enumerate(tails)]
    command = with_tokens(train(tenant[0], list(map(len, episodes))), episodes)
    rows, embed = [], rig.worker.model.native.embed
    monkeypatch.setattr(rig.worker.model.native, "embed", lambda tokens: rows.append(len(tokens)) or embed(tokens))
    monkeypatch.setattr(Activations, "choices", [recompute])
    result, _ = rig.run(command, train(neighbour[0], [9]))
    placeholders = 3 * 4 if rig.worker.model.is_recurrent else 0
    assert len(rows) == 5 and sum(rows) == 128 + sum(tails) + 2 * len(tails) + 9 + placeholders
    oracle = rig.oracle(*tenant)
    np.testing.assert_allclose(result.logprobs, backpropagate(oracle, command), atol=1e-4)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4


@pytest.mark.parametrize("rig", ["qwen3_5_moe_text"], indirect=True)
@pytest.mark.parametrize(("loss", "width"), [("cross_entropy", 2), ("gspo", 1), ("stable_reinforce", 1)])
def test_only_the_first_part_scores_the_rows_of_a_prompt_that_have_no_gradient(rig, monkeypatch, loss, width):
    rng, head, outcomes = np.random.default_rng(0), rig.worker.model.head, []
    episodes = [np.concatenate([PROMPT[:128], [index], rng.integers(0, 256, 299)]) for index in range(4)]
    command = with_tokens(train("run", [428] * 4, loss="gspo" if width == 1 else loss, width=width), episodes)
    targets, inputs = command.batch.targets.reshape(4, 428, width), command.batch.inputs
    targets[:, :100] = targets[0, :100]
    inputs["advantages" if width == 1 else "weights"].reshape(4, 428, width)[:, :120] = 0
    if loss == "stable_reinforce":
        batch = replace(command.batch, inputs={name: inputs[name] for name in ("logprobs", "advantages")})
        config = LOSSES[loss].defaults | {"kl_coeff": 0.0}
        command = ForwardBackward("run", with_sampler_top(batch, rng, 256), loss, config, False)
    for _ in range(2):
        name, _ = rig.tenant()
        with patch.object(head, "logits", wraps=head.logits) as logits:
            logprobs = rig.do(replace(command, tenant=name)).logprobs
        outcomes.append((logprobs, rig.gradients(name), sum(len(call.args[0]) for call in logits.call_args_list)))
        monkeypatch.setattr("engine.worker.training.units._known_rows", lambda *_: 0)
    (*found, rows), (*expected, all_rows) = outcomes
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    # A loss by sequence makes some chunks' logits twice.
    assert all_rows - rows in ((100, 200) if loss == "gspo" else (100,))


@pytest.mark.parametrize("rig", ["qwen3_5_moe_text"], indirect=True)
@pytest.mark.parametrize("seed", range(3))
def test_any_tree_of_prefixes_matches_peft(rig, seed):
    rng, tenant = np.random.default_rng(seed), rig.tenant()
    sequences = [PROMPT[:100]]
    for _ in range(7):
        parent = sequences[rng.integers(len(sequences))]
        kept = rng.choice([32, 33, 64, 95, len(parent)])
        sequences.append(np.concatenate([parent[:kept], rng.integers(0, 256, rng.choice([0, 1, 2, 40]))]))
    command = with_tokens(train(tenant[0], list(map(len, sequences))), sequences)
    oracle, result = rig.oracle(*tenant), rig.do(command)
    np.testing.assert_allclose(result.logprobs, backpropagate(oracle, command), atol=1e-4)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4
