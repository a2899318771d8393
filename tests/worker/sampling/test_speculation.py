"""Drafts of any quality change no result, and are made only where they pay. The kernels' tests compare bits."""

import numpy as np
import pytest
from msgspec.structs import replace

from engine.worker.batch.packed import Mode
from engine.worker.memory.budget import Cost
from engine.worker.sampling import mtp_drafter
from engine.worker.sampling.draft_depth import PassCosts, best_depths
from engine.worker.sampling.drafter import Offer
from engine.worker.sampling.lookup_drafter import _longest_match, _resumed_match
from tests.worker.drafters import ScriptedDrafter, drafting
from tests.worker.families import save_family
from tests.worker.harness import Rig, record_passes, sample, tokens_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_memory_is_nan")]

LIKE_A_GPU = {"decode_steps": 4, "async_decode": True}
OPTIONS = [
    {"params": {"temperature": 0.0}},
    {"params": {"temperature": 0.7, "top_p": 0.8}, "is_tempered": True, "top_logprobs": 3},
    {"params": {"stop_tokens": tuple(range(8))}, "num_samples": 3},
    {"params": {"frequency_penalty": 0.5, "allowed_tokens": tuple(range(100))}},
    {"params": {"repetition_penalty": 1.3, "min_tokens": 20, "stop_tokens": tuple(range(30)), "logit_bias": ((9, 2),)}},
    {"params": {"top_k": 5}, "num_samples": 2, "stream": True},
]


def check_alike(outcomes, expected):
    """torch's sums on a CPU depend on the number of rows, so logprobs may differ in their last bits."""
    for samples, plain in zip(outcomes, expected, strict=True):
        assert tokens_of(samples) == tokens_of(plain)
        for found, own in zip(samples.completions, plain.completions, strict=True):
            assert found.stop_reason == own.stop_reason
            np.testing.assert_array_equal(found.overridden, own.overridden)
            np.testing.assert_allclose(found.logprobs, own.logprobs, atol=1e-4)
            if own.top:
                np.testing.assert_allclose(found.top.logprobs, own.top.logprobs, atol=1e-4)


def run_with_preemptions(rig, commands, rng, user):
    outcomes = {}
    for index, command in enumerate(commands):
        rig.submit((command, lambda outcome, index=index: outcomes.update({index: outcome})), users=[user])
    while rig.worker.has_work:
        rig.worker.step()
        if rng.random() < 0.05:
            rig.worker.sampler.scheduler.reclaim(Cost.RUNNING_SEQUENCES)
    return [outcomes[index] for index in range(len(commands))]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text", "gpt_oss", "nemotron_h"])
def test_drafts_of_any_quality_change_no_reply_and_no_later_turn(family, tmp_path):
    plan = LIKE_A_GPU if family.startswith("qwen") else None
    rig = Rig(save_family(tmp_path / "model", family), tmp_path, plan, micro_batch_tokens=48)
    rig.worker.sampler.mixes_passes = plan is not None
    rng, versions = np.random.default_rng(0), [None, rig.publish(*rig.tenant())]
    commands = [
        sample(versions[index % 2], int(rng.integers(1, 70)), max_tokens=int(rng.integers(30, 45)), **options)
        for index, options in enumerate(OPTIONS)
    ]
    with drafting(rig):
        expected = rig.run(*commands)
        later = [
            replace(
                each,
                prompt=np.int32([*each.prompt, *tokens_of(reply)[0], 1]),
                params=replace(each.params, max_tokens=2),
            )
            for each, reply in zip(commands, expected, strict=True)
        ]
        expected_later = rig.run(*later, user="without a cache")

    speculator = rig.worker.sampler.speculator
    for qualities in ([0.0], [1.0], [0.5, 0.9]):
        user = str(qualities)
        drafters = [ScriptedDrafter(rig, commands, expected, each, str(each), each != 0.9) for each in qualities]
        with drafting(rig, *drafters):
            check_alike(run_with_preemptions(rig, commands, rng, user), expected)
        with drafting(rig):
            continued = rig.run(*later, user=user)
        check_alike(continued, expected_later)
        assert any(samples.cached_tokens >= 32 for samples in continued)
    rates = [
        speculator.accepted_tokens[name] / speculator.drafted_tokens[name] for name in ("0.0", "0.5", "0.9", "1.0")
    ]
    assert rates == sorted(set(rates))
    assert rig.holds_no_pages and not speculator._acceptance._by_sequence and not rig.worker.cache.states.running


@pytest.mark.parametrize("quality", [0.0, 0.7, 1.0])
def test_drafts_beside_prefills_keep_to_a_grammar(tiny_model, tmp_path, quality):
    rig = Rig(tiny_model, tmp_path, LIKE_A_GPU, micro_batch_tokens=32)
    rig.worker.sampler.mixes_passes = True
    strict = {"grammar": 'start: /[0-9]{12}/ "!" /[a-z]{9}/', "stop_at_eos": True, "presence_penalty": 1.0}
    commands = [sample(None, 5, max_tokens=30, params=strict, num_samples=2), sample(None, 200, num_samples=2)]
    with drafting(rig):
        expected = rig.run(*commands)
    batches, speculator = record_passes(rig), rig.worker.sampler.speculator
    with drafting(rig, ScriptedDrafter(rig, commands, expected, quality), least_depth=3):
        check_alike(rig.run(*commands, user="without a cache"), expected)
    assert any(batch.mode is Mode.PREFILL and {4, 32} <= set(batch.lengths) for batch in batches)
    assert (speculator.accepted_tokens["scripted"] > 20) == (quality > 0)


@pytest.mark.parametrize(("quality", "most_verifications", "most_passes"), [(0.0, 8, 200), (1.0, 16, 20)])
def test_depth_follows_the_measured_acceptance(tiny_model, tmp_path, quality, most_verifications, most_passes):
    rig, command = Rig(tiny_model, tmp_path, LIKE_A_GPU, speculation="off"), sample(None, 5, max_tokens=200)
    expected, batches = rig.run(command), record_passes(rig)
    rig.worker.sampler.speculator.calibrate({8: 0.004, 128: 0.008})
    rig.worker.sampler.speculator.drafters = [ScriptedDrafter(rig, [command], expected, quality, "own", False)]
    check_alike(rig.run(command), expected)
    verified = [batch for batch in batches if batch.mode is Mode.DECODE and batch.lengths.max() > 1]
    assert 0 < len(verified) <= most_verifications and len(batches) <= most_passes


def test_a_tenants_later_sequences_do_not_try_a_useless_drafter_again(tiny_model, tmp_path):
    rig = Rig(tiny_model, tmp_path, LIKE_A_GPU, speculation="off")
    command, speculator = sample(None, 5, max_tokens=24, num_samples=8), rig.worker.sampler.speculator
    speculator.calibrate({8: 0.004, 128: 0.008})
    speculator.drafters = [ScriptedDrafter(rig, [command], rig.run(command), quality=0.0)]
    drafts = []
    for user in ("ada", "ada", "bob"):
        rig.run(command, user=user)
        drafts.append(speculator.drafts.pop("scripted", 0))
    assert drafts[0] == drafts[2] > drafts[1] == 0


def test_a_tenants_first_few_rejections_do_not_keep_a_large_batch_from_drafting_with_a_head(tiny_model, tmp_path):
    rig = Rig(tiny_model, tmp_path, LIKE_A_GPU, speculation="off")
    commands = [sample(None, 5, max_tokens=7), sample(None, 6, max_tokens=24, num_samples=32)]
    expected, speculator, drafts = rig.run(*commands), rig.worker.sampler.speculator, []
    speculator.calibrate({8: 0.006, 32: 0.007, 128: 0.012})
    for command, quality in zip(commands, (0.0, 1.0), strict=True):
        speculator.drafters = [head := ScriptedDrafter(rig, commands, expected, quality)]
        head.offer = lambda _: mtp_drafter._OFFER
        rig.run(command)
        drafts.append(speculator.drafts.pop("scripted", 0))
    assert drafts[0] >= 2 and speculator.accepted_tokens["scripted"] > 32 * 12


def test_a_short_draft_that_cannot_pay_does_not_hide_a_long_one_that_can(tiny_model, tmp_path):
    rig = Rig(tiny_model, tmp_path, LIKE_A_GPU, speculation="off")
    command, speculator = sample(None, 5, max_tokens=40), rig.worker.sampler.speculator
    speculator.calibrate({8: 0.0008, 128: 0.001})
    expected = rig.run(command)
    short, long = (ScriptedDrafter(rig, [command], expected, 1.0, name, name == "short") for name in ("short", "long"))
    short.offer, long.offer = lambda _: Offer(3, 0.8), lambda _: Offer(15, 0.75)
    speculator.drafters = [short, long]
    check_alike(rig.run(command), expected)
    assert speculator.accepted_tokens["long"] > 25 and not speculator.drafts["short"]


def test_depth_falls_to_none_as_the_batch_grows():
    costs = PassCosts.measured({8: 0.007, 64: 0.05, 128: 0.01, 512: 0.04}, state_share=0.0)
    assert costs.times[1] == costs.times[2], "a disturbed timing is left out"

    def depth(sequences):
        ones = np.ones(sequences, np.int64)
        return best_depths(0.7 * ones, 15 * ones, 0.05 * ones, sequences, 512 - sequences, costs)[0]

    assert depth(1) > depth(64) > depth(400) == 0


@pytest.mark.parametrize("speculation", ["auto", "off"])
def test_a_reply_that_repeats_itself_is_looked_up_unless_speculation_is_off(tiny_model, tmp_path, speculation):
    rig = Rig(tiny_model, tmp_path, speculation=speculation)
    commands = [sample(None, 9, max_tokens=150, params={"temperature": 0.0})]
    with drafting(rig):
        expected = rig.run(*commands)
    check_alike(rig.run(*commands), expected)
    usage = rig.worker._usage()
    assert usage.accepted_tokens.get("lookup", 0) > 20 if speculation == "auto" else not usage.drafts


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        ("the cat", ["a cat sat", "the cat ran", "the cat"], (7, " ran")),
        ("xabcabc", [], (3, "abc" * 5)),
        ("1abcd", ["abcd!", "1abcd? 2abcd."], (5, "? 2abcd.")),
        ("abcd", ["cd!", "abcd"], None),
    ],
)
def test_the_longest_match_that_goes_on_is_proposed(own, others, expected):
    assert _longest_match(own, others) == expected


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        pytest.param("abcdefghij?", (5, "lmnopqrst"), id="replaced"),
        pytest.param("abcdefghij??l", (5, "mnopqrst"), id="replaced by more"),
        pytest.param("abcdefghij?k", (5, "lmnopqrst"), id="inserted"),
        pytest.param("abcdefghijm", (5, "nopqrst"), id="dropped"),
        pytest.param("abcdefghij??", None, id="not back yet"),
        pytest.param("???defgh?jkl", None, id="too short a match"),
        pytest.param("abcdefghijk", None, id="never left"),
    ],
)
def test_a_match_is_resumed_after_an_edit(own, expected):
    assert _resumed_match(own, "abcdefghijklmnopqrst") == expected
