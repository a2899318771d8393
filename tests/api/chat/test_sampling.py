"""The samples that follow from a chat request's settings."""

import pytest

from engine.api.chat.sampling import MAX_LOGPROBS, Sampling
from engine.api.chat.tokenizer import Prompt
from tests.api.wire import MODEL

# This is Qwen3.5's.
CONTEXT_LENGTH = 262_144


@pytest.mark.parametrize(
    ("settings", "prompts", "length"),
    [
        ({}, 1, CONTEXT_LENGTH - 4),
        ({"top_logprobs": 0}, 1, CONTEXT_LENGTH - 4),
        ({"top_logprobs": 5}, 1, MAX_LOGPROBS // 6),
        ({"top_logprobs": 0, "count": 8}, 1, MAX_LOGPROBS // 8),
        ({"top_logprobs": 3, "prompt_logprobs": 1}, 2, (MAX_LOGPROBS - 16) // 8),
    ],
)
def test_without_max_tokens_a_reply_may_be_as_long_as_the_context_and_its_logprobs_allow(settings, prompts, length):
    model = MODEL.model_copy(update={"context_length": CONTEXT_LENGTH})
    samples = Sampling(**settings).samples([Prompt([1, 2, 3, 4])] * prompts, model)
    assert [sample.params.max_tokens for sample in samples] == [length] * prompts
