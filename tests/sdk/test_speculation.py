import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.sdk.steps import assert_same, prompt
from tests.server import Server, wait_until

pytestmark = pytest.mark.slow


def test_drafts_are_counted_and_a_killed_worker_changes_no_drafted_reply(tiny_model, tmp_path):
    import tinker

    # A tiny model's greedy reply soon repeats itself.
    params = tinker.SamplingParams(max_tokens=600, temperature=0, stop=[])
    with Server(tmp_path, tiny_model) as server, server.client() as service:
        sampler = service.create_sampling_client(base_model=str(tiny_model)).result()
        [expected] = sampler.sample(prompt(), 1, params).result().sequences

        usage = server.status()["usage"]
        families = {family.name: family for family in text_string_to_metric_families(server.http.get("/metrics").text)}
        for name in ("drafts", "drafted_tokens", "accepted_tokens"):
            assert {each.labels["drafter"]: each.value for each in families[f"warmloop_{name}"].samples} == usage[name]
        assert usage["drafts"]["lookup"] < usage["accepted_tokens"]["lookup"] <= usage["drafted_tokens"]["lookup"]

        future = sampler.sample(prompt(), 8, params)
        wait_until(lambda: server.status()["usage"]["drafts"] != usage["drafts"])
        server.kill_worker()
        for sequence in future.result().sequences:
            assert sequence.tokens == expected.tokens
            assert_same(sequence.logprobs, expected.logprobs)
