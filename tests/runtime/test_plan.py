from pathlib import Path

import pytest

from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.runtime.plan import PlacementPlan, vllm_share
from engine.runtime.settings import PlacementSettings


def plan_for(**settings):
    return PlacementPlan.of(
        PlacementSettings(**settings), WorkerSettings(**settings), Path("versions"), Path("scratch")
    )


@pytest.mark.parametrize(
    ("settings", "bundles", "vllm_bundles"),
    [
        ({"trainer_replicas": 3, "tensor_parallel_size": 2}, 3, []),
        ({"sampler": "vllm", "trainer_replicas": 3}, 3, [0]),
        ({"sampler": "vllm", "sampler_replicas": 2}, 2, [0, 1]),
        ({"sampler": "vllm", "sampler_replicas": 2, "trainer_replicas": 3, "sampler_gpus": "separate"}, 5, [3, 4]),
    ],
)
def test_vllm_shares_the_trainers_bundles_or_follows_them(settings, bundles, vllm_bundles):
    plan = plan_for(**settings)
    assert (plan.bundles, list(plan.vllm_bundles)) == (bundles, vllm_bundles)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, (0.5, 0.4)),
        ({"vllm_memory_fraction": 0.6}, (0.3, 0.6)),
        ({"vllm_memory_fraction": 0.7, "memory_fraction": 0.3}, (0.3, 0.7)),
        ({"sampler_gpus": "separate"}, (None, 0.9)),
    ],
)
def test_a_shared_gpu_is_split_explicitly(settings, shares):
    plan = plan_for(sampler="vllm", **settings)
    assert (plan.worker.memory_fraction, vllm_share(plan.settings)) == shares


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": "vllm", "memory_fraction": 0.61}, "0.4 leaves no room for --memory-fraction 0.61"),
        ({"sampler": "vllm", "vllm_memory_fraction": 0.9}, "0.9 leaves no room for the trainer"),
        ({"sampler": "vllm", "vllm_args": "--a 'b"}, "--vllm-args .* closing quotation"),
        ({"sampler": "vllm", "numerics": "exact"}, "--numerics exact needs --sampler builtin"),
        ({"sampler": "vllm", "quantize": "fp8"}, "--quantize needs --sampler builtin"),
        ({"sampler": "vllm", "kv_cache_dtype": "fp8"}, "--kv-cache-dtype needs --sampler builtin"),
        ({"ray_address": "127.0.0.1:6379"}, "needs --placement ray"),
        ({"ray_gpu_share": 0.5}, "--ray-gpu-share needs --placement ray"),
        ({"placement": "ray", "ray_gpu_share": 0.5, "memory_fraction": 0.6}, "0.6 is more than --ray-gpu-share 0.5"),
        ({"sampler_replicas": 2}, "needs --sampler vllm"),
        ({"sampler_gpus": "separate"}, "needs --sampler vllm"),
    ],
)
def test_settings_that_clash_are_refused_by_name(settings, message):
    with pytest.raises(StartupError, match=message):
        plan_for(**settings)


def test_replicas_that_share_a_gpu_divide_its_memory():
    assert plan_for(placement="ray", ray_gpu_share=0.5).worker.memory_fraction == 0.45


def test_a_worker_beside_vllm_claims_no_exact_numerics():
    assert (plan_for().worker.numerics, plan_for(sampler="vllm").worker.numerics) == ("auto", "fast")


def test_paths_mean_the_same_in_any_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    plan = plan_for(base_model="model")
    assert (plan.worker.base_model, plan.versions_dir) == (str(tmp_path / "model"), tmp_path / "versions")
    assert plan_for(base_model="owner/name").worker.base_model == "owner/name"
