"""The transformers backend batches what an architecture allows, and company changes no answer."""

import numpy as np
import pytest

from engine.worker.memory.activations import Activations
from engine.worker.model.stepwise import Recompute
from tests.tiny import EXPERTS, GATED_DELTA_NET, save_tiny_model
from tests.worker.families import THROUGH_TRANSFORMERS
from tests.worker.harness import Rig, backpropagate, completion_logprobs, gradient_error, sample, train

pytestmark = pytest.mark.slow

MODELS = {
    "phi3": THROUGH_TRANSFORMERS["phi3"],
    "qwen3_next": GATED_DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32},
}


def record_calls(rig):
    """A list that takes the [sequences, tokens] of each call of transformers' model."""
    shapes = []
    rig.worker.model.module.get_decoder().register_forward_pre_hook(
        lambda _, __, options: shapes.append(tuple(options["inputs_embeds"].shape[:2])), with_kwargs=True
    )
    return shapes


@pytest.mark.parametrize("model_type", MODELS)
def test_sequences_of_any_tenants_join_and_leave_a_batch(model_type, tmp_path, monkeypatch):
    rig = Rig(save_tiny_model(tmp_path / "model", model_type, **MODELS[model_type]), tmp_path)
    tenants, broken = [rig.tenant(rank=3), rig.tenant(rank=3, seed=1)], rig.tenant()
    rig.poison(broken[0])
    oracles, versions = [rig.oracle(*each) for each in tenants], [rig.publish(*each) for each in tenants]
    shapes, answers = record_calls(rig), {}

    monkeypatch.setattr(Activations, "choices", [Recompute(1)])
    batches = [train(tenants[0][0], [20, 17, 3]), train(tenants[1][0], [19, 18])]
    *scored, _ = rig.run(*batches, train(broken[0], [16]))
    assert shapes == [(5, 20), (1, 3)]
    for tenant, oracle, batch, found in zip(tenants, oracles, batches, scored, strict=True):
        np.testing.assert_allclose(found.logprobs, backpropagate(oracle, batch), atol=1e-4)
        assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4

    sizes = [(12, 9), (10, 5), (1, 12), (30, 4), (2, 7), (5, 8)]
    requests = [
        sample(versions[at % 2], length, max_tokens=new, num_samples=2) for at, (length, new) in enumerate(sizes)
    ]
    arrivals = [(each, lambda done, at=at: answers.update({at: done})) for at, each in enumerate(requests)]
    rig.submit(*arrivals[:3], (sample(rig.publish(*broken), 11), lambda _: None))
    for arrival in arrivals[3:]:
        rig.submit(arrival)
    rig.run()
    assert (12, 1) in shapes
    for at, request in enumerate(requests):
        for completion in answers[at].completions:
            expected = completion_logprobs(oracles[at % 2], request.prompt, completion)
            np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


def test_a_sequence_that_changes_the_rotary_frequencies_runs_alone(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
    rope |= {"original_max_position_embeddings": 48, "factor": 4.0}
    rig = Rig(save_tiny_model(tmp_path / "model", rope_parameters=rope), tmp_path)
    tenant = rig.tenant()
    shapes, command = record_calls(rig), train(tenant[0], [49, 48, 47])
    np.testing.assert_allclose(rig.do(command).logprobs, backpropagate(rig.oracle(*tenant), command), atol=1e-4)
    assert shapes == [(1, 49), (2, 48)]
