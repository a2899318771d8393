"""Quantized checkpoints stay quantized in memory, and compute what their unquantized copies do."""

import json

import pytest
import torch

from tests import tiny
from tests.quantized import save_random_nvfp4
from tests.worker.harness import Rig, gradient_error
from tests.worker.model.test_checkpoint_files import assert_matches_the_oracle

pytestmark = pytest.mark.slow


def save_with_head(folder, plain):
    return tiny.quantize_to_fp8(tiny.add_mtp_head(tiny.save_qwen3_5_moe(folder)), plain=plain)


@pytest.mark.parametrize("save", [tiny.save_gpt_oss, save_with_head])
def test_a_full_fine_tune_starts_from_the_values_that_the_codes_stand_for(save, tmp_path):
    rig = Rig(save(tmp_path / "model", plain=tmp_path / "plain"), tmp_path)
    plain = Rig(tmp_path / "plain", tmp_path)
    torch.testing.assert_close(*(each.state(each.tenant(0, steps=0)[0]) for each in (rig, plain)), atol=0, rtol=0)
    rig.base = tmp_path / "plain"
    for rank in (0, 4):
        tenant = rig.tenant(rank)
        oracle = assert_matches_the_oracle(rig, tenant)
        assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-3


@pytest.mark.parametrize("save", [tiny.save_qwen3_5_moe, tiny.save_gpt_oss, tiny.save_nemotron_h])
def test_random_nvfp4_codes_pass_the_start_up_check(save, tmp_path):
    config = json.loads((save(tmp_path / "plain") / "config.json").read_text())
    model = Rig(save_random_nvfp4(tmp_path / "model", config), tmp_path, kv_cache_dtype="fp8").worker.model
    projections = [each for name, each in model.module.named_parameters() if name.endswith(("_proj", "_proj.weight"))]
    assert projections and all(each.untyped_storage().nbytes() <= 4 for each in projections)
