"""A context that the worker's memory cannot hold is lowered, and clients are told."""

import pytest

from engine.system.host import memory_bytes
from tests.scheduling.clients import create, data, logprobs, same
from tests.tiny import CONTEXT_LENGTH


@pytest.mark.slow
def test_the_stated_context_trains_and_samples_and_one_more_token_is_refused(start_server, tiny_model):
    import tinker

    server = start_server("--memory-fraction", 16e6 / memory_bytes())
    with server.client() as service:
        trainer = create(service, tiny_model)
        context = server.http.get("/api/v1/get_server_capabilities").json()["supported_models"][0]["max_context_length"]
        assert 100 < context < CONTEXT_LENGTH

        assert len(logprobs(trainer.forward_backward(data(0, 1, context + 1), "cross_entropy"))) == context
        sampler, params = trainer.save_weights_and_get_sampling_client().result(), tinker.SamplingParams(stop=[])
        assert len(sampler.sample(data(0, 1, context - 2)[0].model_input, 1, params).result().sequences[0].tokens) == 3
        whole = data(0, 1, context + 1)
        trained = logprobs(trainer.forward(whole, "cross_entropy"))
        same(sampler.compute_logprobs(whole[0].model_input).result()[1:], trained[:-1])
        with pytest.raises(Exception, match="no room"):
            sampler.compute_logprobs(data(0, 1, context + 2)[0].model_input).result()
        with pytest.raises(Exception, match=f"a sequence has 1 to {context}"):
            trainer.forward_backward(data(0, 1, context + 2), "cross_entropy").result()
