"""Experts in 4 bits: a checkpoint in MXFP4 loses nothing by them, in torch or in the kernels."""

import numpy as np
import pytest

from engine.records.errors import StartupError
from engine.records.training import Attach
from tests import tiny
from tests.worker.harness import Rig, backpropagate, completion_logprobs, gradient_error, sample, train
from tests.worker.kernels.interpreter import kernel_rig
from tests.worker.kernels.test_kernels import GRADIENT_ERROR, LOGPROB_ERROR

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize("make_rig", [Rig, kernel_rig])
def test_a_published_gpt_oss_trains_and_samples_as_peft_does_on_its_plain_weights(make_rig, tmp_path):
    published = tiny.save_gpt_oss(tmp_path / "model", plain=tmp_path / "plain")
    plain = Rig(tmp_path / "plain", tmp_path / "rig")
    rig = make_rig(published, tmp_path, quantize="mxfp4", micro_batch_tokens=128)
    name, spec = plain.tenant(expert_layout="shared_outer")
    rig.do(Attach(name, spec, plain.save(name)))
    batch, request = train(name, [12, 5]), sample(rig.publish(name, spec), 6, max_tokens=2)

    scored, sampled = rig.run(batch, request)

    oracle, (completion,) = plain.oracle(name, spec), sampled.completions
    assert np.abs(scored.logprobs - backpropagate(oracle, batch).numpy()).mean() < LOGPROB_ERROR
    assert gradient_error(rig.gradients(name), oracle) < GRADIENT_ERROR
    assert np.abs(completion.logprobs - completion_logprobs(oracle, request.prompt, completion)).mean() < LOGPROB_ERROR
    stacks = [each for each in rig.worker.model.module.parameters() if each.dim() == 3]
    assert all(each.untyped_storage().nbytes() <= 4 for each in stacks)  # no second copy of the experts


def test_a_model_without_experts_is_refused_by_name(tiny_model, tmp_path):
    with pytest.raises(StartupError, match="mxfp4 is for experts"):
        Rig(tiny_model, tmp_path, quantize="mxfp4")
