import json

import pytest

from engine.api.common.bodies import parse_json
from engine.api.tinker.samples import SampleRequest
from engine.records.errors import UserError
from tests.api.wire import MODEL, sample_request
from tests.tiny import CONTEXT_LENGTH, VOCAB_SIZE


def checked(request):
    return parse_json(json.dumps(request).encode(), SampleRequest).checked(MODEL, max_samples=1000)[0]


def with_params(**params):
    return sample_request(params=params)


def with_targets(data, shape, **indices):
    return sample_request(target_prompt_logprobs={"data": data, "dtype": "int64", "shape": shape, **indices})


@pytest.mark.parametrize(
    ("stop", "strings", "tokens", "at_eos"),
    [
        (None, (), (), True),
        ([], (), (), False),
        ("ab", ("ab",), (), True),
        (["a", "b"], ("a", "b"), (), True),
        ([5, 6], (), (5, 6), False),
    ],
)
def test_what_stops_a_sample(stop, strings, tokens, at_eos):
    params = checked(with_params(stop=stop)).params
    assert (params.stop_strings, params.stop_tokens, params.stop_at_eos) == (strings, tokens, at_eos)


def test_absent_parameters_are_filled_in():
    first, second = (checked(with_params(top_k=VOCAB_SIZE + 1)).params for _ in range(2))
    assert (first.max_tokens, first.top_k) == (CONTEXT_LENGTH - 3, -1)
    assert first.seed != second.seed


@pytest.mark.parametrize(("seed", "stored"), [(0, 0), (-1, -1), (2**63 - 1, 2**63 - 1), (2**64 - 1, -1)])
def test_any_64_bit_seed_is_taken(seed, stored):
    assert checked(with_params(seed=seed)).params.seed == stored


def test_a_newer_clients_option_passes_while_it_is_off():
    assert checked(sample_request(next_years_option=0)).num_samples == 1


def with_chunk(**chunk):
    return sample_request() | {"prompt": {"chunks": [chunk]}}


WRONG = {
    r"prompt\[1\] is -1, .* 0 to 271": sample_request([1, -1]),
    r"prompt\[0\] is 272": sample_request([VOCAB_SIZE]),
    r"tokens\[0\] is 1.5": sample_request([1.5]),
    r"tokens\[0\] is 18446744073709551616": sample_request([2**64]),
    "prompt is empty": sample_request([]),
    "1024 tokens, which leaves no room": sample_request([1] * CONTEXT_LENGTH),
    r"chunks\[0\] is an image, but .* takes only text": with_chunk(type="image", data="AA=="),
    "data is not valid base64": with_chunk(type="image", data="cat.png"),
    "needs tokens if it is text": with_chunk(data="AA=="),
    "kind 'image_asset_pointer' .* fetches no URL": with_chunk(type="image_asset_pointer", location="cat.png"),
    "max_tokens is 1022, but may be at most 1021": with_params(max_tokens=CONTEXT_LENGTH - 2),
    "max_tokens is 0": with_params(max_tokens=0),
    "temperature is -1": with_params(temperature=-1),
    "temperature is nan": with_params(temperature=float("nan")),
    "top_p is 0": with_params(top_p=0),
    "top_p is 1.5": with_params(top_p=1.5),
    "top_k is -2": with_params(top_k=-2),
    "seed is 18446744073709551616": with_params(seed=2**64),
    r"stop\[1\] is 272": with_params(stop=[1, VOCAB_SIZE]),
    r"stop\[0\] is 1180591620717411303424": with_params(stop=[2**70]),
    "stop string '' must have": with_params(stop=""),
    "must be a string, strings or token ids": with_params(stop=[[1]]),
    "'min_p' is not supported": with_params(min_p=0.1),
    "num_samples is 0": sample_request(num_samples=0),
    "num_samples is 1001, but may be at most 1000": sample_request(num_samples=1001),
    "topk_prompt_logprobs is 273": sample_request(topk_prompt_logprobs=VOCAB_SIZE + 1),
    "topk_sample_logprobs, for up to 1,000,000": with_params(max_tokens=1000)
    | {"num_samples": 1000, "topk_sample_logprobs": 100},
    "last_n is 3, but may be at most 2": sample_request(prompt_logprobs=True, prompt_logprobs_last_n=3),
    "last_n needs prompt_logprobs": sample_request(prompt_logprobs_last_n=1),
    r"this prompt needs \[2, K\]": with_targets([1, 2, 3], [3, 1]),
    r"data\[1\] is -2": with_targets([1, -2], [2, 1]),
    "the shape must fit them": with_targets([1, 2, 3], [2, 1]),
    "sparse indices that do not fit": with_targets([1], [2, 1], sparse_crow_indices=[0, 1, 1]),
}


@pytest.mark.parametrize("cause", WRONG)
def test_what_is_wrong_is_named(cause):
    with pytest.raises(UserError, match=cause):
        checked(WRONG[cause])
