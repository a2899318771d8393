"""The top tokens of a row, and logprobs under a temperature."""

import numpy as np
import pytest
import torch

from engine.worker.sampling.logprobs import top_tokens
from tests.worker.harness import all_logprobs, sample


@pytest.mark.parametrize("vocabulary", [272, 1001, 49152])
@pytest.mark.parametrize("count", [1, 8, 100, 272])
def test_top_tokens_are_those_of_a_whole_sort_with_ties_in_order_of_id(vocabulary, count):
    logits = torch.randn(5, vocabulary, generator=torch.Generator().manual_seed(count)).mul(2).round().bfloat16()
    logits[0], logits[1, :-3], logits[2, -1] = 1, -torch.inf, 99
    expected = np.argsort(-logits.float().numpy(), kind="stable")[:, :count]
    np.testing.assert_array_equal(top_tokens(logits, count), expected)


@pytest.mark.parametrize("temperature", [0.01, 0.6, 1.7])
def test_tempered_logprobs_are_under_the_temperature_alone_and_change_nothing_else(rig, temperature):
    tenant = rig.tenant()
    version, params = rig.publish(*tenant), {"temperature": temperature, "top_k": 20}
    commands = [sample(version, 9, params=params, top_logprobs=3, is_tempered=asks) for asks in (True, False)]
    tempered, raw = (each.completions[0] for each in rig.run(*commands))
    assert tempered.tokens.tolist() == raw.tokens.tolist()
    rows = all_logprobs(rig.oracle(*tenant), [*commands[0].prompt, *raw.tokens[:-1]])[8:].detach()
    for found, divisor in ((tempered, temperature), (raw, 1)):
        expected = (rows / divisor).log_softmax(1)
        np.testing.assert_allclose(found.logprobs, expected[range(8), raw.tokens.tolist()], atol=1e-4 / divisor)
        np.testing.assert_allclose(found.top.logprobs, expected.topk(3).values, atol=1e-4 / divisor)
