"""Gemma 4's towers have layers with the names of the language model's, and its experts lie outside its MLPs."""

import pytest
import torch

from tests import tiny
from tests.adapters.oracle import CLOSE, logprobs_of, peft_logprobs, published, save_peft_adapter
from tests.worker.harness import Rig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma4") / "base"
    return tiny.save_gemma4_e_series(folder, attention_k_eq_v=True, **tiny.GEMMA_4_EXPERTS)


@pytest.mark.parametrize("writer", ["peft", "trainer"])
def test_an_adapter_goes_in_and_comes_out_as_an_adapter_and_as_a_model(warmloop, base, writer, tmp_path):
    data, source = ("--data-dir", tmp_path / "data"), tmp_path / "adapter"
    if writer == "peft":
        targets = r".*language_model.*\.([qkv]_proj|per_layer_input_gate|router\.proj)"
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        expected = save_peft_adapter(base, source, target_modules=targets, target_parameters=experts)
    else:
        rig = Rig(base, tmp_path)
        tenant = rig.tenant(expert_layout="shared_outer")
        source, expected = rig.save(tenant[0], "weights").folder, logprobs_of(rig.oracle(*tenant))
    assert (expected - logprobs_of(published(base))).abs().max() > 0.01
    path = warmloop("import", source, "--base-model", base, *data)

    adapter = warmloop("export", path, tmp_path / "again", *data)
    merged = warmloop("export", path, tmp_path / "merged", "--merge", *data)

    for found in (peft_logprobs(base, adapter), logprobs_of(published(merged))):
        torch.testing.assert_close(found, expected, **CLOSE)
