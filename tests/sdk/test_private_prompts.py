"""A user cannot confirm a guess at another's prompt, through either API."""

import pytest

from engine.api.app import OPENAI_PREFIX
from tests.sdk.steps import random_tokens, sample

pytestmark = pytest.mark.slow

KEYS = """
[users.ann]
key = "tml-ann"

[users.bob]
key = "tml-bob"
"""


def test_a_prompt_is_cached_for_its_own_user_alone(start_server, tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    server, prompt = start_server("--api-keys-file", tmp_path / "keys.toml", key="tml-ann"), random_tokens(70, seed=0)

    def cached_through_openai(model, key):
        body = {"model": model, "prompt": prompt, "max_tokens": 1}
        reply = server.http.post(f"{OPENAI_PREFIX}/completions", json=body, headers={"X-API-Key": key})
        return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    with server.client("tml-ann") as ann, server.client("tml-bob") as bob:
        samplers = [each.create_sampling_client(base_model=server.model).result() for each in (ann, bob)]
        assert [sample(each, prompt).prompt_cache_hit_tokens for each in samplers * 2] == [0, 0, 64, 64]

        path = (
            ann.create_lora_training_client(server.model, rank=2).result().save_weights_for_sampler("v").result().path
        )
        ann.create_rest_client().publish_checkpoint_from_tinker_path(path).result()
        assert [cached_through_openai(path, key) for key in ("tml-ann", "tml-bob") * 2] == [0, 0, 64, 64]
