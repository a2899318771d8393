import json

import psutil
import pytest
import zstandard

from tests.api.routes import API, Call, result

pytestmark = pytest.mark.slow

MB = 1 << 20
ZSTD = {"Content-Encoding": "zstd"}


def padded(things, size):
    return Call("POST", f"{API}/get_info", json.dumps({"model_id": things.run}).encode().ljust(size))


def test_a_body_may_reach_the_limit_but_not_pass_it(things):
    for size, status in ((MB, 200), (MB + 1, 413)):
        call = padded(things, size)
        assert things.send(call).status_code == status
        assert things.send(call._replace(body=zstandard.compress(call.body)), headers=ZSTD).status_code == status
    assert "--max-body-mb" in things.send(call).text


def test_a_huge_body_is_refused_without_being_held(things):
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    bomb = b"".join(compressor.compress(bytes(MB)) for _ in range(1024)) + compressor.flush()
    server = psutil.Process(things.server.process.pid)
    before = server.memory_info().rss
    assert things.send(Call("POST", f"{API}/forward_backward", bomb), headers=ZSTD).status_code == 413
    unannounced = things.server.http.post(f"{API}/forward_backward", content=(bytes(MB) for _ in range(128)))
    assert unannounced.status_code == 413
    assert server.memory_info().rss - before < 32 * MB


def test_an_encoding_that_is_wrong_or_unknown_is_named(things):
    assert "not valid zstd" in things.send(padded(things, 0), headers=ZSTD).text
    assert things.send(padded(things, 0), headers={"Content-Encoding": "br"}).status_code == 415


def test_nesting_is_limited(things):
    def session(depth):
        body = b'{"sdk_version": "", "user_metadata": {"a": %b}}' % (b"[" * depth + b"]" * depth)
        return things.send(Call("POST", f"{API}/create_session", body))

    assert session(190).status_code == 200
    assert (session(100_000).status_code, "recursion limit" in session(100_000).text) == (400, True)


def test_samples_per_request_are_limited(things):
    assert result(things.server, "/asample", things.sample(num_samples=256))[1].is_success
    refused = things.send(Call("POST", f"{API}/asample", things.sample(num_samples=257)))
    assert (refused.status_code, "--max-samples-per-request" in refused.text) == (400, True)


def test_overload_gets_429_and_leaves_other_users_alone(things):
    long = {"params": {"max_tokens": 1000, "stop": []}, "num_samples": 8}
    replies = [things.send(Call("POST", f"{API}/asample", things.sample(**long))) for _ in range(9)]
    assert [reply.status_code for reply in replies] == [200] * 8 + [429]
    assert "--max-queued-requests" in replies[-1].text
    assert things.send(Call("POST", f"{API}/forward_backward", things.batch())).status_code == 429
    bobs = Call("POST", "/oai/api/v1/completions", {"model": "tiny", "prompt": "a", "max_tokens": 1})
    assert things.send(bobs, "bob").status_code == 200


def test_the_sdk_waits_out_an_overload(keyed_server):
    import tinker

    with keyed_server.client() as service:
        sampler = service.create_sampling_client(base_model="tiny").result()
        params = tinker.SamplingParams(max_tokens=100, stop=[])
        futures = [sampler.sample(tinker.ModelInput.from_ints([n]), 1, params) for n in range(14)]
        assert [len(future.result().sequences[0].tokens) for future in futures] == [100] * 14
        assert service.holder._sample_backoff_until is not None
