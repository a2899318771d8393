import pickle

import numpy as np
import pytest

from tests.sdk.steps import (
    TOKENS,
    assert_differ,
    assert_same,
    chosen,
    logprobs,
    prompt,
    random_tokens,
    sample,
    sampler_logprobs,
    table,
    train,
)
from tests.server import wait_until
from tests.tiny import EOS, VOCAB_SIZE

pytestmark = [pytest.mark.slow, pytest.mark.smoke]


def drawn(response):
    return [sequence.tokens for sequence in response.sequences]


def test_sampling_an_older_checkpoint_leaves_the_trainer_as_it_was(new_run):
    run, twin = new_run(), new_run()
    train(run)
    older, old_logprobs = run.save_weights_for_sampler("older").result().path, logprobs(run)
    train(run)
    assert_same(sampler_logprobs(run.create_sampling_client(older).result()), old_logprobs)
    train(run)
    train(twin, 3)
    assert_same(logprobs(run), logprobs(twin))


def test_a_snapshot_keeps_its_weights_and_an_inflight_sampler_follows_the_run(new_run):
    run = new_run()
    train(run)
    before = logprobs(run)
    snapshot = run.save_weights_and_get_sampling_client().result()
    inflight = run.save_weights_and_get_sampling_client(kind="inflight").result()
    assert_same(sampler_logprobs(inflight), before)
    train(run)
    run.save_weights_and_get_sampling_client(kind="inflight").result()
    assert_same(sampler_logprobs(snapshot), before)
    assert_same(sampler_logprobs(inflight), logprobs(run))
    assert_differ(before, logprobs(run))


def test_weights_that_share_a_name_and_a_prefix_share_no_cache(new_run, rest):
    run, tokens = new_run(), random_tokens(300, seed=0)
    for _ in range(2):
        train(run)
        path = run.save_weights_for_sampler("same").result().path
        sampler = run.create_sampling_client(path).result()
        first, again = (sample(sampler, tokens, temperature=0) for _ in range(2))
        assert first.prompt_cache_hit_tokens == 0 < again.prompt_cache_hit_tokens
        [sequence] = again.sequences
        assert_same(sequence.logprobs, logprobs(run, tokens + sequence.tokens)[-8:])
        rest.delete_checkpoint_from_tinker_path(path).result()


def test_a_seeded_request_repeats_in_company_and_its_samples_differ(base_sampler):
    import tinker

    alone = drawn(sample(base_sampler, n=8, seed=5))
    others = [
        base_sampler.sample(prompt(random_tokens(20, seed)), 3, tinker.SamplingParams(max_tokens=60))
        for seed in range(8)
    ]
    assert drawn(sample(base_sampler, n=8, seed=5)) == alone != drawn(sample(base_sampler, n=8, seed=6))
    assert len(set(map(tuple, alone))) == 8
    assert len({sequence.sequence_id for other in others for sequence in other.result().sequences}) == 24


@pytest.mark.parametrize("params", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}])
def test_greedy_decoding(base_sampler, reference, params):
    [tokens] = drawn(sample(base_sampler, **params))
    assert tokens == table(reference, TOKENS + tokens)[len(TOKENS) - 1 : -1].argmax(-1).tolist()


def test_logprobs_are_the_models_own_whatever_the_temperature_and_cuts(base_sampler, reference):
    response = sample(base_sampler, temperature=0.5, top_k=20, top_p=0.9, options={"topk_sample_logprobs": 3})
    [sequence] = response.sequences
    assert_same(sequence.logprobs, chosen(reference, TOKENS + sequence.tokens)[-8:])
    rows = table(reference, TOKENS + sequence.tokens)[-9:-1]
    assert sequence.topk_logprobs_np.token_ids.tolist() == np.argsort(-rows)[:, :3].tolist()


def test_what_stops_a_sequence_and_that_the_stopping_token_is_returned(new_run):
    run = new_run()
    tokenizer = run.get_tokenizer()
    a, b, c = tokenizer.encode("abc")
    train(run, 30, tokens=[1, a, b, c, EOS, a])
    sampler = run.save_weights_and_get_sampling_client().result()

    def ending(stop):
        [sequence] = sample(sampler, [1], temperature=0, max_tokens=5, stop=stop).sequences
        return sequence.tokens, sequence.stop_reason

    assert ending(None) == ending(["zz"]) == ([a, b, c, EOS], "stop")
    assert ending([]) == ([a, b, c, EOS, a], "length")
    assert ending("bc") == ending([c]) == ([a, b, c], "stop")
    assert ending(["zz", "ab"]) == ([a, b], "stop")


@pytest.mark.parametrize("last_n", [None, 3])
def test_prompt_logprobs_have_an_entry_per_token_and_agree_with_the_trainer(new_run, last_n):
    run = new_run()
    train(run)
    options = {"include_prompt_logprobs": True, "topk_prompt_logprobs": VOCAB_SIZE, "prompt_logprobs_last_n": last_n}
    response = sample(run.save_weights_and_get_sampling_client().result(), options=options)
    first = len(TOKENS) - (last_n or 7)
    assert response.prompt_logprobs[:first] == response.topk_prompt_logprobs[:first] == [None] * first
    assert_same(response.prompt_logprobs[first:], logprobs(run)[first - 1 :])
    tops = response.topk_prompt_logprobs[first:]
    assert_same([dict(top)[token] for top, token in zip(tops, TOKENS[first:], strict=True)], logprobs(run)[first - 1 :])


def test_top_prompt_logprobs_bring_the_prompts_own(base_sampler, reference):
    assert_same(sample(base_sampler, options={"topk_prompt_logprobs": 2}).prompt_logprobs[1:], chosen(reference))


def test_a_prompt_of_one_token_has_one_empty_entry(base_sampler):
    response = sample(base_sampler, [1], options={"include_prompt_logprobs": True, "topk_prompt_logprobs": 2})
    assert response.prompt_logprobs == response.topk_prompt_logprobs == [None]


def test_targets_and_draws_cover_the_whole_prompt_beside_a_suffix_of_logprobs(base_sampler, reference):
    import tinker

    rows, ids = table(reference)[:-1], np.array([[5, -1], [-1, -1], [9, 0], [1, 2], [3, 4], [-1, 271], [7, 7]])
    options = {"target_prompt_logprobs": tinker.TensorData.from_numpy(ids), "prompt_alt_tokens_k": 4}
    response = sample(base_sampler, options=options | {"include_prompt_logprobs": True, "prompt_logprobs_last_n": 2})
    assert_same(response.target_prompt_logprobs.to_numpy(), np.take_along_axis(rows, ids, 1) * (ids >= 0))
    draws = response.prompt_alt_tokens
    assert draws.tokens.shape == [7, 4]
    assert_same(draws.logprobs.to_numpy(), np.take_along_axis(rows, draws.tokens.to_numpy(), 1))
    assert response.prompt_logprobs[:-2] == [None] * 6
    assert_same(response.prompt_logprobs[-2:], chosen(reference)[-2:])


def test_sparse_targets_come_back_under_the_same_indices(base_sampler, reference):
    import tinker

    layout = {"shape": [7, 10**6], "sparse_crow_indices": [0, 2, 2, 2, 3, 3, 3, 4], "sparse_col_indices": [99, 4, 0, 8]}
    targets = tinker.TensorData(data=[5, 0, -1, 9], dtype="int64", **layout)
    response = sample(base_sampler, options={"target_prompt_logprobs": targets})
    scored, rows = response.target_prompt_logprobs, table(reference)
    assert {name: getattr(scored, name) for name in layout} == layout
    assert_same(scored.data, [rows[0, 5], rows[0, 0], 0, rows[6, 9]])
    assert response.prompt_logprobs is None


def test_a_pickled_sampler_and_a_handle_answer_like_the_original(new_run, server, model_name):
    import tinker

    run = new_run()
    train(run)
    sampler = run.save_weights_and_get_sampling_client().result()
    by_handle = tinker.SamplingClient.from_sampler_handle(sampler.get_sampler_handle(), api_key=server.key)
    for clone in (pickle.loads(pickle.dumps(sampler)), by_handle):
        assert clone.get_base_model() == model_name
        assert_same(sampler_logprobs(clone), logprobs(run))
    assert sampler.get_tokenizer().eos_token_id == EOS


def test_a_cancelled_sample_frees_its_sequences(base_sampler, server):
    import tinker

    def sequences():
        return server.status()["usage"]["sequences"]

    sampled = server.status()["usage"]["sampled_tokens"]
    future = base_sampler.sample(prompt(), 256, tinker.SamplingParams(max_tokens=1000, stop=[]))
    wait_until(sequences)
    future.future().cancel()
    wait_until(lambda: sequences() == 0)
    assert server.status()["usage"]["sampled_tokens"] - sampled < 256 * 1000
