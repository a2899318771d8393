"""The baselines that run under another Python. Unsloth needs a GPU, so PEFT stands in for it behind its interface."""

from dataclasses import replace
from pathlib import Path

import pytest

from engine.bench.baselines.unsloth import unsloth
from engine.bench.baselines.vllm import vllm
from engine.bench.children import BenchError
from engine.bench.model import prepare_model
from engine.bench.presets import PRESETS, Plan
from engine.bench.rig import Rig
from tests.runtime.rig import VLLM, needs_vllm

pytestmark = pytest.mark.slow

STAND_IN = """
import peft, transformers

class FastLanguageModel:
    def from_pretrained(name, dtype, **_):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), tokenizer

    def get_peft_model(model, use_gradient_checkpointing, **lora):
        return peft.get_peft_model(model, peft.LoraConfig(**lora))
"""


def rig_for(folder, *names, **options):
    # vLLM's CPU build has no attention for smaller heads.
    preset = replace(PRESETS["tiny"], laps=2, source=PRESETS["tiny"].source | {"head_dim": 32})
    model = prepare_model(preset, folder / "model", shared_weights=False, timeout_s=300)
    return Rig(Plan(preset, names, folder / "bench.json", timeout_s=300, **options), model, folder)


def test_unsloths_program_trains_on_a_saved_checkpoint(tmp_path, monkeypatch):
    (tmp_path / "unsloth.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    rig = rig_for(tmp_path)
    figures = list(unsloth(rig, 4, {"tenants": rig.preset.tenants, "solo": rig.preset.solo}))
    assert [(each.workload, each.name, len(each.values)) for each in figures] == [
        ("tenants", "Unsloth", 2),
        ("solo", "Unsloth", 2),
    ]


def test_a_peers_own_error_is_the_failure(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("raise ImportError('no CUDA driver')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(BenchError, match=r"ImportError: no CUDA driver; see .*sample_with_vllm\.log"):
        list(vllm(rig_for(tmp_path)))


@needs_vllm
def test_vllm_is_measured_on_the_decoding_workloads_that_were_asked_for(tmp_path):
    small = {"enforce_eager": True, "kv_cache_memory_bytes": 16 << 20, "gpu_memory_utilization": 0.1}
    python = str(Path(VLLM).with_name("python"))
    figures = list(vllm(rig_for(tmp_path, "ladder", "deepest", vllm_python=python, vllm_options=small)))
    assert [(each.workload, each.name) for each in figures] == [
        ("ladder", "vLLM, 1 sequence"),
        ("ladder", "vLLM, 4 sequences"),
        ("deepest", "vLLM, 1 sequence, prefill"),
        ("deepest", "vLLM, 1 sequence"),
    ]
