"""What was sampled stays in the cache, so a conversation's next turn prefills only what is new."""

import math

import numpy as np
import pytest
import torch

from engine.worker.batch.packed import CHUNK_TOKENS, PAGE_TOKENS
from engine.worker.memory.budget import Cost
from tests.worker.families import save_family
from tests.worker.harness import Rig, completion_logprobs, sample, tokens_of
from tests.worker.memory.test_sharing_memory import ArenaCache

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_memory_is_nan")]

TEXT = np.random.default_rng(0).integers(0, 256, 600)
# As on a GPU, decoding runs up to seven steps past a stop.
AHEAD = {"decode_steps": 4, "async_decode": True}


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("turns"), request.param)


def reusable(rig, tokens):
    """How many of a finished sequence's tokens can be reused. Its last token was never computed."""
    has_no_state = rig.worker.model.is_recurrent and tokens <= CHUNK_TOKENS
    return 0 if has_no_state else (tokens - 1) // PAGE_TOKENS * PAGE_TOKENS


@pytest.mark.parametrize(
    ("model", "ending"),
    [("qwen3", "token"), ("nemotron_h", "token"), *(("qwen3_5_text", each) for each in ("token", "string", "length"))],
    indirect=["model"],
)
def test_a_reply_is_reused_wherever_it_stops_and_however_far_decoding_ran_past_it(model, tmp_path, ending, monkeypatch):
    rig = Rig(model, tmp_path, AHEAD)
    tenant, prompt, stops = rig.tenant(), TEXT[:25], rig.worker.sampler._stops
    version, oracle = rig.publish(*tenant), rig.oracle(*tenant)
    [reply] = tokens_of(rig.do(sample(version, prompt, max_tokens=48), user="rehearsal"))
    # The tiny tokenizer has no text for most tokens.
    monkeypatch.setattr(stops, "_bytes_of", lambda token: f"<{token}>".encode())
    lengths = [
        length
        for length in (33, 36, 38, 39, 40, 41, 47)
        if ending != "token" or reply[length - 1] not in reply[: length - 1]
    ]
    assert len(lengths) >= 4

    for length in lengths:
        params = {
            "token": {"stop_tokens": (reply[length - 1],)},
            "string": {"stop_strings": ("".join(f"<{token}>" for token in reply[length - 3 : length]),)},
            "length": {},
        }[ending]
        first = sample(version, prompt, max_tokens=length if ending == "length" else 48, params=params)
        # The longer neighbour keeps the decode steps going.
        samples = rig.do(sample(version, 25, max_tokens=50), first, user=str(length))
        assert tokens_of(samples) == [reply[:length]]

        request = sample(version, [*prompt, *reply[:length], *TEXT[-20:]], max_tokens=2)
        samples = rig.do(request, user=str(length))
        [completion] = samples.completions
        assert samples.cached_tokens == reusable(rig, len(prompt) + length)
        np.testing.assert_allclose(
            completion.logprobs, completion_logprobs(oracle, request.prompt, completion), atol=1e-4
        )
    assert rig.holds_no_pages and not rig.worker.cache.states.running


@pytest.mark.parametrize("model", ["qwen3_5_text", "nemotron_h"], indirect=True)
def test_a_state_is_reused_within_its_chunk_only_after_the_tokens_that_it_took_in(model, tmp_path):
    """The samples share the state at 32 and then part, so each has a cached page that the state may not have seen."""
    rig = Rig(model, tmp_path, AHEAD)
    tenant = rig.tenant()
    version, oracle = rig.publish(*tenant), rig.oracle(*tenant)
    for prompt, tokens, expected in ((TEXT[:32], 20, [32, 48]), (TEXT[100:150], 2, [48, 48])):
        found = []
        for reply in tokens_of(rig.do(sample(version, prompt, max_tokens=tokens, num_samples=2))):
            request = sample(version, [*prompt, *reply, *TEXT[-20:]], max_tokens=2)
            samples = rig.do(request)
            [completion] = samples.completions
            np.testing.assert_allclose(
                completion.logprobs, completion_logprobs(oracle, request.prompt, completion), atol=1e-4
            )
            found.append(samples.cached_tokens)
        assert sorted(found) == expected


def test_a_turn_copies_one_state_and_a_reply_can_be_continued_twice(tmp_path, monkeypatch):
    rig, copies, clone = Rig(save_family(tmp_path / "model", "qwen3_5_text"), tmp_path, AHEAD), [], torch.Tensor.clone
    size_bytes = rig.worker.cache.states.size_bytes
    history = [*TEXT[:40], *tokens_of(rig.do(sample(None, TEXT[:40], max_tokens=70)))[0]]
    monkeypatch.setattr(torch.Tensor, "clone", lambda x, **options: copies.append(x.nbytes) or clone(x, **options))
    assert rig.do(sample(None, [*history, *TEXT[100:170]], max_tokens=70)).cached_tokens == 96
    assert copies.count(size_bytes) == 1
    assert rig.do(sample(None, [*history, *TEXT[200:270]])).cached_tokens == 96


@pytest.mark.parametrize("model", ["gpt_oss", "qwen3_5_text"], indirect=True)
def test_reuse_is_as_high_in_the_tenth_rl_step_as_in_the_first(model, tmp_path, monkeypatch):
    """The cache grows by slabs, as on a GPU, and memory holds less than two steps' pages and states."""
    monkeypatch.setattr("engine.worker.worker.KvCache", ArenaCache)

    def small(plan):
        slab_bytes = 8 * plan.slab_bytes // plan.slab_pages
        return AHEAD | {"slab_pages": 8, "slab_bytes": slab_bytes, "max_slabs": 12, "training_floor_bytes": 0}

    rig, rng = Rig(model, tmp_path, small), np.random.default_rng(0)
    worker, tenant = rig.worker, rig.tenant(rank=1)
    room = (9 if worker.model.is_recurrent else 12) * worker.plan.slab_bytes + 9 * worker.cache.states.size_bytes
    # Another user's prefix is older than all of the run's, but is not superseded.
    bystander = sample(None, TEXT[:40], max_tokens=1)
    rig.do(bystander, user="bystander")
    worker.budget.capacity_bytes += (
        room + 10 * worker.versions.held[rig.publish(*tenant).id].size_bytes - worker.budget.free_bytes
    )

    for _ in range(10):
        version, histories = rig.publish(*tenant), [[] for _ in range(4)]
        for turn in range(3):
            prompts = [[*history, *rng.integers(0, 256, 30)] for history in histories]
            results = rig.run(*(sample(version, each, max_tokens=12, params={"stop_tokens": (7,)}) for each in prompts))
            expected = [reusable(rig, len(history)) if turn else 0 for history in histories]
            assert [each.cached_tokens for each in results] == expected
            histories = [prompt + tokens_of(each)[0] for prompt, each in zip(prompts, results, strict=True)]
        assert worker.budget.free_bytes >= 0
    assert worker.cache.pages.free < worker.plan.slab_pages * 2
    assert rig.do(bystander, user="bystander").cached_tokens == 32


@pytest.mark.parametrize("model", ["qwen3_5_text"], indirect=True)
def test_training_may_count_a_superseded_versions_states_as_spare_memory(model, tmp_path):
    rig = Rig(model, tmp_path)
    tenant, states = rig.tenant(), rig.worker.cache.states
    for _ in range(2):
        version = rig.publish(*tenant)
        rig.do(sample(version, 20, max_tokens=20, num_samples=3))
    assert states.device_bytes == 6 * states.size_bytes
    assert states.reclaimable_bytes(Cost.NOTHING) == 3 * states.size_bytes
    rig.worker.budget.make_room(math.inf, Cost.NOTHING)
    assert states.device_bytes == 3 * states.size_bytes
