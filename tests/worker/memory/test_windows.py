"""A sliding-window layer keeps only its window, and that changes no result."""

import numpy as np
import pytest
import torch

from engine.records.errors import Failure
from engine.records.training import Attach
from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.kernels.specs import NO_WINDOW, AttentionSpec, KvFormat
from engine.worker.memory.kv_layout import KvLayout
from tests.tiny import save_tiny_model
from tests.worker import bits
from tests.worker.harness import Rig, completion_logprobs, sample, tokens_of
from tests.worker.kernels.interpreter import kernel_rig

pytestmark = pytest.mark.usefixtures("fresh_memory_is_nan")

WINDOW = 24
LAYERS = ["sliding_attention", "full_attention", "sliding_attention"]
TEXT = np.random.default_rng(0).integers(0, 256, 1000)
AHEAD = {"decode_steps": 4, "async_decode": True}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    shape = {"num_hidden_layers": 3, "layer_types": LAYERS, "sliding_window": WINDOW, "num_key_value_heads": 1}
    return save_tiny_model(tmp_path_factory.mktemp("windowed"), "gemma3_text", **shape)


def layers(count, every, window, local=(8, 128), whole=(8, 128), dtype=torch.bfloat16):
    """Each `every`th layer has no window. The pairs are KV heads and head size."""
    kinds = [(whole, NO_WINDOW) if at % every == every - 1 else (local, window) for at in range(count)]
    return [AttentionSpec(at, 32, *heads, 1.0, KvFormat(dtype), own) for at, (heads, own) in enumerate(kinds)]


@pytest.mark.parametrize(
    "specs",
    [
        layers(24, 2, 128),
        layers(62, 6, 1024),
        layers(60, 6, 1024, local=(16, 256), whole=(4, 512)),
        layers(7, 3, 512, local=(1, 96), whole=(2, 256)),
    ],
    ids=["alternating", "five to one", "other heads", "odd sizes"],
)
def test_groups_fill_equal_pages_and_no_two_layers_overlap(specs):
    layout = KvLayout.for_layers(specs, 32768)
    slab = torch.zeros(2, layout.page_bytes, dtype=torch.uint8)
    caches = layout.layer_caches(slab)
    for number, group in enumerate(layout.groups):
        slab.zero_()
        for spec in group.layers:
            cache = caches[spec.index]
            assert (cache.group, group.window) == (number, spec.window)
            assert cache.keys.shape == (2, PAGE_TOKENS, spec.kv_heads, spec.head_size)
            assert cache.keys.stride(0) % spec.head_size == 0
            assert (cache.keys.add_(1) == 1).all() and (cache.values.add_(1) == 1).all()
    needed = sum(cache.keys[0].nbytes * 2 for cache in caches)
    assert len(layout.groups) * layout.page_bytes <= 1.3 * needed
    assert len(layout.groups) <= 12


def test_a_window_that_no_sequence_reaches_needs_no_group_of_its_own():
    assert [group.window for group in KvLayout.for_layers(layers(24, 2, 4096), 4096).groups] == [NO_WINDOW]


@pytest.mark.slow
def test_the_longest_sequence_fits_because_windows_release_their_pages(windowed, tmp_path):
    rig = Rig(windowed, tmp_path, AHEAD | {"slab_pages": 60}, micro_batch_tokens=48)
    plan, pages, tenant = rig.worker.plan, rig.worker.cache.pages, rig.tenant()
    assert plan.windows == (NO_WINDOW, WINDOW, WINDOW)
    assert plan.longest_prompt > 2 * plan.cache_tokens
    version, oracle, answers, held = rig.publish(*tenant), rig.oracle(*tenant), [], []

    request = sample(version, TEXT[: plan.longest_prompt - 150], max_tokens=150)
    rig.submit((request, answers.append))
    while rig.worker.has_work:
        held += [
            pages.total - pages.available - plan.pages_held(len(each))
            for each in rig.worker.sampler.scheduler.admitted
            if each.tokens
        ]
        rig.worker.step()

    [completion] = answers[0].completions
    assert len(completion.tokens) == 150 and max(held) <= 2 * len(plan.windows)
    np.testing.assert_allclose(completion.logprobs, completion_logprobs(oracle, request.prompt, completion), atol=1e-4)
    assert rig.holds_no_pages
    assert isinstance(rig.run(sample(version, TEXT[: plan.longest_prompt + 1]))[0], Failure)


@pytest.mark.slow
def test_pages_behind_the_window_serve_later_prompts(windowed, tmp_path):
    rig = Rig(windowed, tmp_path, AHEAD, micro_batch_tokens=48)
    tenant = rig.tenant()
    version, oracle = rig.publish(*tenant), rig.oracle(*tenant)
    reply = tokens_of(rig.do(sample(version, TEXT[:200], max_tokens=120)))[0]
    for shared in (100, 200, 250, 320):
        request = sample(version, [*[*TEXT[:200], *reply][:shared], *TEXT[-9:]], num_samples=2)
        samples = rig.do(request)
        assert samples.cached_tokens == min(shared, 319) // PAGE_TOKENS * PAGE_TOKENS
        for completion in samples.completions:
            expected = completion_logprobs(oracle, request.prompt, completion)
            np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3_text", "mistral"])
def test_a_crowd_in_a_small_cache_samples_what_it_would_in_a_large_one(windowed, model_type, tmp_path):
    model = (
        windowed if model_type != "mistral" else save_tiny_model(tmp_path / "model", "mistral", sliding_window=WINDOW)
    )
    rng, outcomes = np.random.default_rng(0), []
    prompts = [
        [*TEXT[: rng.choice([0, 70, 200])], *rng.integers(0, 256, rng.choice([1, 16, 17, 90]))] for _ in range(12)
    ]
    requests = [
        sample(None, prompt, max_tokens=40, seed=at, num_samples=1 + at % 3) for at, prompt in enumerate(prompts)
    ]
    for plan in ({}, AHEAD | {"slab_pages": 16 if model_type == "mistral" else 50}):
        rig, answers = Rig(model, tmp_path, plan, micro_batch_tokens=48), {}
        arrivals = [
            (each, lambda done, at=at, answers=answers: answers.update({at: done})) for at, each in enumerate(requests)
        ]
        rig.submit(*arrivals, users=["ada", "ada", "bob"] * 4)
        rig.run()
        outcomes.append([[each.logprobs for each in answers[at].completions] for at in range(12)])
        assert rig.holds_no_pages
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_kernels_keep_their_bits_and_read_no_page_that_a_window_has_released(windowed, tmp_path, monkeypatch):
    plain = Rig(windowed, tmp_path / "plain")
    rig = kernel_rig(windowed, tmp_path, numerics="exact", micro_batch_tokens=128)
    tenant, cache = plain.tenant(), rig.worker.cache
    rig.do(Attach(*tenant, plain.save(tenant[0])))
    release, spoiled = cache.pages.release, []

    def release_and_spoil(pages, *priority):
        release(pages, *priority)
        cache.pages.evict(cache.pages.available, None)
        for page in (page for page in pages if not cache.pages.holds_keys(page)):
            cache._slabs[0][cache._places[page]] = 255  # NaNs
            spoiled.extend(priority)

    monkeypatch.setattr(cache.pages, "release", release_and_spoil)
    bits.check_sampled_trained_and_scored_agree(rig, tenant, 79, 3, 1)
    assert spoiled
