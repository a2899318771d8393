"""Nobody holds the others up at the worker. Its clock here counts tokens, so every run takes the same turns."""

import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from engine.records.errors import CANCELLED, Failure
from engine.records.sampling import PromptScoring
from engine.records.training import AdamParams, Attach, Detach, Load, OptimStep
from engine.records.weights import AdapterSpec
from engine.records.wire import Cancel
from engine.worker.request import Request
from engine.worker.sampling import head_runner as runner
from engine.worker.sampling import scoring
from engine.worker.sampling.masks import TokenMasks
from engine.worker.sampling.token_sampler import TokenSampler
from engine.worker.training.fair_thread import FairThread
from engine.worker.weights.slot import Slot
from engine.worker.weights.transfers import HostCopy
from tests.tiny import VOCAB_SIZE
from tests.worker.families import save_family
from tests.worker.harness import Rig, sample, tokens_of, train

BUDGET = 256  # tokens in a pass
SPEC = AdapterSpec(4, 0)


class Device:
    """A worker for several users, on which a full pass takes 0.4 s, as it does for an 8B model on a GPU."""

    def __init__(self, model, folder, monkeypatch, **plan):
        self.now_s, self.requests = 0.0, []
        self.rig = Rig(model, folder, plan, micro_batch_tokens=BUDGET, max_sequence_length=512)
        self.worker = worker = self.rig.worker
        for module in ("device", "schedule", "worker", "training.trainer"):
            monkeypatch.setattr(f"engine.worker.{module}.time", SimpleNamespace(perf_counter=lambda: self.now_s))
        self._charge(monkeypatch, worker.model, "forward", lambda batch, *_: 0.01 + 0.0015 * len(batch.tokens))
        self._charge(monkeypatch, TokenSampler, "choose", lambda _, logits, __: 0.0002 * len(logits))
        self._charge(monkeypatch, Slot, "apply", lambda *_: 0.01)

    def _charge(self, monkeypatch, owner, name, cost_s):
        real = getattr(owner, name)

        def charged(*arguments):
            self.now_s += cost_s(*arguments)
            return real(*arguments)

        monkeypatch.setattr(owner, name, charged)

    def send(self, user, command):
        """Returns a list that gets its outcome."""
        outcomes = []
        self.requests.append(request := Request(len(self.requests), user, command, outcomes.append))
        self.worker.submit(request)
        return outcomes

    def turns(self, count):
        for _ in range(count):
            self.worker.step()

    def turns_until(self, outcomes):
        for count in range(1, 2000):
            self.worker.step()
            if outcomes:
                return count
        raise AssertionError("it was never answered")

    def run_for(self, duration_s):
        """Returns the device time that each tenant was charged."""
        tenants = {request.command.tenant for request in self.requests}
        while self.now_s < duration_s:
            assert self.worker.has_work
            self.worker.step()
        return {tenant: self.worker.schedule.take_device_s(tenant) for tenant in tenants}

    def trains(self, user, tenant, weight=1.0, batches=1, sequences=200):
        self.send(user, Attach(tenant, SPEC))
        return [
            self.send(user, replace(train(tenant, [32] * sequences, seed), user_weight=weight))
            for seed in range(batches)
        ]

    def samples(self, user, tenant, count, prompt, new, weight=1.0, **options):
        prompts = np.random.default_rng(len(self.requests)).integers(256, size=(count, prompt))
        commands = [replace(sample(None, each, tenant, new, **options), user_weight=weight) for each in prompts]
        return [self.send(user, command) for command in commands]

    @property
    def admitted(self):
        return Counter(sequence.group.request.user for sequence in self.worker.sampler.scheduler.admitted)


@pytest.fixture
def device_with(tiny_model, tmp_path, monkeypatch):
    return lambda **plan: Device(tiny_model, tmp_path, monkeypatch, **plan)


@pytest.fixture
def device(device_with):
    return device_with()


def steps(device, user):
    device.send(user, Attach(user, SPEC))
    for _ in range(2000):
        device.send(user, OptimStep(user, AdamParams()))


GREEDY = {
    "fills the cache from one session": lambda d, user: d.samples(user, user, 30, 250, 250),
    "fills the batch from four sessions": lambda d, user: [d.samples(user, f"{user}{n}", 40, 2, 40) for n in range(4)],
    "has one huge request": lambda d, user: d.samples(user, user, 1, 8, 500, num_samples=1024),
    "prefills": lambda d, user: d.samples(user, user, 30, 500, 1),
    "draws alt tokens": lambda d, user: d.samples(user, user, 1, 500, 1, scoring=PromptScoring(draws=200)),
    "draws for one row": lambda d, user: d.samples(user, user, 1, 2, 1, scoring=PromptScoring(draws=100_000)),
    "asks for top tokens": lambda d, user: d.samples(user, user, 8, 8, 200, top_logprobs=VOCAB_SIZE),
    "trains ten runs": lambda d, user: [d.trains(user, f"{user}{n}", sequences=50) for n in range(10)],
    "only steps": steps,
}


@pytest.mark.parametrize(("load", "head_start"), [*((load, 3) for load in GREEDY), ("all", 0), ("all", 20)])
def test_a_small_request_takes_as_many_turns_as_it_would_alone(device, load, head_start):
    users = [load] if load in GREEDY else GREEDY
    for user in users:
        GREEDY[user](device, user)
    device.turns(head_start)
    sampled_tokens = device.worker.sampler.sampled_tokens
    [sampled] = device.samples("small", "small sampler", 1, 40, 4)
    assert device.turns_until(sampled) == 4 and len(sampled[0].completions[0].tokens) == 4
    assert device.worker.sampler.sampled_tokens == sampled_tokens + 4  # it did not wait for a large batch's steps
    device.turns(12)
    device.trains("other", "other", sequences=1)
    assert device.turns_until(stepped := device.send("other", OptimStep("other", AdamParams()))) == 1
    assert stepped[0].step == 1
    assert device.worker.has_work


def test_work_that_a_user_did_on_an_idle_device_does_not_hold_up_their_next_request(device):
    device.turns_until(device.trains("ada", "ada", sequences=BUDGET // 32)[0])
    assert not device.worker.has_work
    for user in ("bob", "cleo", "dan"):
        device.samples(user, user, count=20, prompt=200, new=50)
    assert device.turns_until(device.samples("ada", "ada", count=1, prompt=8, new=1)[0]) <= 2


def test_a_small_step_that_pages_a_tenant_out_is_not_charged_for_pinning_its_memory(device, monkeypatch):
    device.turns_until(device.trains("bob", "idle", sequences=1)[0])
    device._charge(monkeypatch, HostCopy, "__init__", lambda *_: 0.2)
    monkeypatch.setattr(device.worker.trainer.slots, "_max_resident", 1)
    for user in ("bob", "cleo", "dan"):
        device.samples(user, user, count=20, prompt=200, new=50)
    device.turns_until(device.trains("ada", "ada", sequences=1)[0])
    assert device.worker.trainer.slots.paged_out == 1
    assert device.turns_until(device.samples("ada", "sampler", count=1, prompt=8, new=1)[0]) <= 2
    assert device.worker.schedule.take_device_s("ada") == pytest.approx(0.01 + 0.0015 * 32)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_others_take_turns_while_a_checkpoint_is_verified(device, monkeypatch, is_cancelled):
    name, _ = device.rig.tenant()
    stored, expected = device.rig.save(name, "optimizer"), device.rig.do(train(name, [9], forward_only=True))
    monkeypatch.setattr("engine.system.folders._BLOCK_BYTES", 1000)
    monkeypatch.setattr("engine.worker.training.trainer._VERIFIED_BYTES", 2000)
    device.send("ada", Attach("ada", SPEC))
    loaded, scored = device.send("ada", Load("ada", stored, True)), device.send("ada", train("ada", [9]))
    device.turns(3)
    device.send("bob", Attach("bob", SPEC))
    assert device.turns_until(device.send("bob", OptimStep("bob", AdamParams()))) <= 2
    assert not loaded and not scored
    if is_cancelled:
        device.send("ada", Cancel(device.requests[1].id))
    device.turns_until(scored)
    assert isinstance(loaded[0], Failure) == is_cancelled
    assert np.allclose(scored[0].logprobs, expected.logprobs, atol=1e-5) != is_cancelled


def test_a_users_own_small_session_gets_into_a_cache_that_another_has_filled(device):
    device.samples("ada", "big", 30, 250, 250)
    device.turns(10)
    assert device.worker.sampler.scheduler.shares.waiting
    assert device.turns_until(device.samples("ada", "small", 1, 100, 1)[0]) == 1


def test_users_who_go_on_decoding_share_one_batch(device):
    device.samples("ada", "big", 1, 8, 100, num_samples=12)
    device.turns(3)
    device.samples("bob", "small", 1, 8, 100)
    device.turns(40)
    before = device.worker.sampler.sampled_tokens
    device.turns(10)
    assert device.worker.sampler.sampled_tokens - before == 10 * 13


def test_passes_are_shorter_only_while_the_device_is_shared(device):
    def tokens_of_next_pass():
        before = device.worker.trainer.trained_tokens
        device.turns(1)
        return device.worker.trainer.trained_tokens - before

    device.trains("ada", "run")
    assert [tokens_of_next_pass() for _ in range(2)] == [BUDGET, BUDGET]
    device.turns_until(device.samples("bob", "sampler", 1, 8, 1)[0])
    assert BUDGET // 4 <= tokens_of_next_pass() <= 160  # a quarter of a second's worth
    device.now_s += 61
    # The first may be the rest of a sub-batch.
    assert max(tokens_of_next_pass() for _ in range(2)) == BUDGET


def test_users_share_training_by_weight_however_many_runs_they_have(device):
    for run in range(6):
        device.trains("many", f"many{run}", sequences=40)
    device.trains("heavy", "heavy", weight=3)
    spent_s = device.run_for(8)
    assert spent_s["heavy"] / sum(spent_s.values()) == pytest.approx(0.75, abs=0.04)
    assert sum(spent_s.values()) == pytest.approx(8, abs=0.4)


def test_users_share_the_device_whatever_kind_of_work_they_bring(device):
    device.trains("trainer", "trainer", weight=2)
    device.samples("decoder", "decoder", 1, 8, 200, num_samples=4)
    device.samples("drawer", "drawer", 1, 200, 1, scoring=PromptScoring(draws=1000))
    steps(device, "stepper")
    spent_s = device.run_for(10)
    assert spent_s["trainer"] == pytest.approx(4, abs=0.5)
    assert spent_s["stepper"] == pytest.approx(2, abs=0.3)
    assert spent_s["decoder"] + spent_s["drawer"] == pytest.approx(4, abs=0.5)
    assert spent_s["decoder"] > 1.5 and spent_s["drawer"] > 1


@pytest.mark.parametrize(("plan", "tokens", "shares"), [({}, 64, (4, 12)), ({"max_sequences": 8}, 32, (2, 6))])
def test_users_share_pages_and_the_batch_by_weight_and_then_preempt_no_more(device_with, plan, tokens, shares):
    device = device_with(**plan)
    for session in range(4):
        device.samples("first", f"first{session}", 10, tokens, tokens)
    device.turns(5)
    device.samples("heavy", "heavy", 40, tokens, tokens, weight=3)
    device.turns(14)
    assert (device.admitted["first"], device.admitted["heavy"]) == pytest.approx(shares, abs=plan == {})
    running = list(device.worker.sampler.scheduler.admitted)
    device.turns(3)
    assert list(device.worker.sampler.scheduler.admitted) == running


def test_costly_options_slow_no_other_sequence(device_with, monkeypatch):
    device, searched, top = device_with(decode_steps=4, async_decode=True), [], runner.top_tokens
    monkeypatch.setattr(runner, "top_tokens", lambda rows, k: searched.append((len(rows), k)) or top(rows, k))
    options = [{"top_logprobs": VOCAB_SIZE}, {"top_logprobs": 3}]
    options.append({"params": {"stop_strings": ("x" * 1024,) * 256}})
    together = [device.send("ada", sample(None, 9, max_tokens=16, **each)) for each in options]
    plain = device.samples("ada", "sampler", 8, 9, 16)
    # A step with the prefill, whole bursts, and the last one read.
    assert device.turns_until(plain[0]) == 1 + 16 // 4 + 1
    assert [bool(outcomes) for outcomes in together] == [False, True, False]
    assert set(searched) == {(1, VOCAB_SIZE), (1, 3)}
    device.turns(16)
    for each, [found] in zip(options, together, strict=True):
        [alone] = device.rig.do(sample(None, 9, max_tokens=16, **each)).completions
        assert found.completions[0].tokens.tolist() == alone.tokens.tolist()
        if alone.top:
            np.testing.assert_allclose(found.completions[0].top.logprobs, alone.top.logprobs, atol=1e-4)


def test_a_user_whose_masks_are_slow_gets_no_more_than_their_share_of_the_time(device_with, monkeypatch):
    device = device_with(decode_steps=4, async_decode=True)
    device._charge(monkeypatch, TokenMasks, "next_masks", lambda *_: 0.2)
    device.samples("slow", "slow", 1, 8, 400, params={"min_tokens": 400})
    device.samples("plain", "plain", 1, 8, 400)
    device.run_for(6)
    slow, plain = sorted(len(sequence.tokens) for sequence in device.worker.sampler.scheduler.admitted)
    # Half of the time is 14 masks, or 250 steps.
    assert 12 <= slow <= 18 and plain > 200


def test_scores_made_in_pieces_and_across_a_preemption_are_those_made_at_once(device):
    command = sample(None, 270, max_tokens=2, num_samples=2, scoring=PromptScoring(top_k=5, draws=35))
    pieces, scheduler = device.send("ada", command), device.worker.sampler.scheduler
    device.turns(7)
    scheduler.preempt(next(iter(scheduler.admitted)))
    assert device.turns_until(pieces) > 30
    found = pieces[0].scores
    device.worker.sampler._scorer = scoring.PromptScorer(device.worker.model, 1 << 20, device.worker.sampler._fail)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "_DRAWS_PER_TURN", 35)
        whole = device.rig.do(command).scores
    assert found.draws.tokens.shape == (269, 35) and (found.draws.tokens == whole.draws.tokens).all()
    assert (found.top.tokens == whole.top.tokens).all()
    np.testing.assert_allclose(found.logprobs, whole.logprobs, atol=1e-4)


@pytest.mark.parametrize("load", GREEDY)
def test_cancelling_ends_any_work_within_a_turn(device, load):
    GREEDY[load](device, "ada")
    device.turns(3)
    before_s = device.now_s
    for request in list(device.requests):
        device.send("ada", Cancel(request.id))
    device.turns(1)
    assert not device.worker.has_work and device.now_s == before_s and device.rig.holds_no_pages


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_random_crowd_with_cancels_changes_nobodys_samples(tiny_model, tmp_path, monkeypatch, family):
    model = tiny_model if family == "llama" else save_family(tmp_path / "model", family)
    device = Device(model, tmp_path, monkeypatch, slab_pages=40, max_sequences=8, decode_steps=3, async_decode=True)
    rng, text, sent, cancelled = np.random.default_rng(0), np.random.default_rng(1).integers(256, size=400), [], set()
    options = [
        {},
        {"top_logprobs": VOCAB_SIZE},
        {"scoring": PromptScoring(draws=2)},
        {"params": {"frequency_penalty": 1}},
    ]
    for number in range(24):
        user, prompt = int(rng.integers(4)), text[rng.integers(2) :][: rng.choice([3, 40, 70, 330])]
        command = sample(
            None, prompt, f"{user}-{rng.integers(2)}", 10, number, num_samples=1 + number % 3, **rng.choice(options)
        )
        sent.append((command, device.send(str(user), replace(command, user_weight=1.0 + user))))
        if number % 6 == 5:
            cancelled.add(victim := number - int(rng.integers(3)))
            device.send("", Cancel([each.id for each in device.requests if type(each.command) is not Cancel][victim]))
        device.turns(rng.integers(3))
    for _, outcomes in sent:
        device.turns_until(outcomes)
    assert device.rig.holds_no_pages and not device.worker.has_work
    for number, (command, [found]) in enumerate(sent):
        if number not in cancelled:
            alone = device.rig.do(command)
            assert tokens_of(found) == tokens_of(alone)
            if alone.scores:
                np.testing.assert_allclose(found.scores.logprobs, alone.scores.logprobs, atol=1e-4)


def test_a_batch_cancelled_before_it_begins_adds_nothing(device):
    first, cancelled, last = (train("run", [32] * 20, seed) for seed in range(3))
    outcomes = [device.send("ada", each) for each in (Attach("run", SPEC), first, cancelled, last)]
    device.turns(1)
    device.send("ada", Cancel(2))
    device.turns_until(outcomes[-1])
    assert outcomes[2] == [Failure("user", CANCELLED)]
    device.rig.do(Attach("twin", SPEC), replace(first, tenant="twin"), replace(last, tenant="twin"))
    torch.testing.assert_close(device.rig.gradients("run"), device.rig.gradients("twin"))


def test_cancelling_a_forward_request_that_has_begun_spares_the_next(device):
    commands = [train("run", [40] * 20, seed, forward_only=True) for seed in range(2)]
    _, cancelled, spared = (device.send("ada", each) for each in (Attach("run", SPEC), *commands))
    device.turns(1)
    assert device.worker.trainer.trained_tokens and not cancelled
    device.send("ada", Cancel(1))
    device.turns_until(spared)
    assert cancelled == [Failure("user", CANCELLED)]
    np.testing.assert_allclose(spared[0].logprobs, device.rig.do(commands[1]).logprobs, atol=1e-4)


def test_half_a_gradient_is_never_stepped(device):
    [begun] = device.trains("ada", "run")
    later = [device.send("ada", each) for each in (OptimStep("run", AdamParams()), train("run", [8]), Detach("run"))]
    device.turns(2)
    device.send("ada", Cancel(1))
    device.turns_until(later[-1])
    assert begun == [Failure("aborted", CANCELLED)]
    assert [isinstance(outcome, Failure) for [outcome] in later] == [True, True, False]
    assert device.worker.trainer.trained_tokens == 2 * BUDGET


def test_a_users_save_does_not_wait_for_anothers_backlog():
    thread, held, order = FairThread("saves"), threading.Event(), []
    thread.submit("ada", held.wait)
    for user, number in [*(("ada", n) for n in range(5)), ("bob", 0)]:
        thread.submit(user, lambda done=(user, number): order.append(done))
    held.set()
    thread.drain()
    assert order.index(("bob", 0)) <= 1 and [n for user, n in order if user == "ada"] == list(range(5))
