"""Qwen3-VL has no class without its tower, and its experts are published transposed."""

import pytest
import torch

from tests.adapters.oracle import logprobs_of, peft_logprobs, published, save_peft_adapter
from tests.tiny import save_qwen3_vl_moe

pytestmark = pytest.mark.slow


def test_an_adapter_goes_in_and_comes_out_as_an_adapter_and_as_a_model(warmloop, tmp_path):
    base, data = save_qwen3_vl_moe(tmp_path / "base"), ("--data-dir", tmp_path / "data")
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    expected = save_peft_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], target_parameters=experts)
    path = warmloop("import", tmp_path / "adapter", "--base-model", base, *data)

    adapter = warmloop("export", path, tmp_path / "again", *data)
    merged = warmloop("export", path, tmp_path / "merged", "--merge", *data)

    for found in (peft_logprobs(base, adapter), logprobs_of(published(merged))):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
