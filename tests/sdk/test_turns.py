"""A conversation's next turn prefills only what is new, through the SDK."""

import numpy as np
import pytest

from tests.sdk.steps import random_tokens, sample, table
from tests.worker.families import save_family
from tests.worker.oracle import in_float32

pytestmark = pytest.mark.slow


def test_each_turn_of_a_hybrid_reuses_the_reply_before_it(start_server, tmp_path):
    model = save_family(tmp_path / "hybrid", "qwen3_5_text")
    server, oracle, history = start_server(model=model), in_float32(model, "cpu"), []
    with server.client() as service:
        sampler = service.create_sampling_client(base_model=server.model).result()
        for turn in range(4):
            prompt = history + random_tokens(21, seed=turn)
            result = sample(sampler, prompt, max_tokens=90, stop=[3, 5], seed=turn)
            [reply] = result.sequences
            assert 0 <= len(history) - result.prompt_cache_hit_tokens <= 32
            history = prompt + reply.tokens
            expected = table(oracle, history)[np.arange(len(prompt), len(history)) - 1, reply.tokens]
            np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)
