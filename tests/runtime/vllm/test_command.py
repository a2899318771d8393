import pytest

from engine.bench import shapes
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.runtime.settings import PlacementSettings
from engine.runtime.vllm.command import ReplicaLaunch, arguments, environment
from engine.runtime.vllm.slots import VllmSlots
from tests.runtime.rig import placement_for


def launch_for(first_device=0, shape=shapes.QWEN3_8B, **given):
    settings, worker = PlacementSettings(vllm_executable="sh", **given), WorkerSettings(**given)
    place = {"host": "127.0.0.1", "first_device": first_device, "blank_adapter": "blank"}
    return ReplicaLaunch(
        settings=settings, worker=worker, secret="s", slots=VllmSlots.of(settings, worker, shape), **place
    )


@pytest.mark.anyio
async def test_a_missing_vllm_is_one_line_with_the_install_command(tmp_path):
    with pytest.raises(StartupError, match=r"^there is no vLLM executable 'no-vllm'; run `make vllm`.*$"):
        async with placement_for("any", tmp_path, sampler="vllm", vllm_executable="no-vllm"):
            pass


@pytest.mark.parametrize(("ours", "vllms"), [(1, 8), (8, 8), (9, 16), (257, 320), (512, 512)])
def test_the_rank_limit_is_rounded_up_to_one_that_vllm_takes(ours, vllms):
    assert f"--max-lora-rank={vllms}" in arguments(launch_for(max_lora_rank=ours), 1)


@pytest.mark.parametrize(
    ("shape", "given", "slots", "rank"),
    [
        (shapes.QWEN3_8B, {}, 8, 128),
        (shapes.QWEN3_30B_A3B, {}, 2, 32),  # 6.6 GB, where 8 of rank 128 would take 106
        (shapes.QWEN3_30B_A3B, {"max_lora_rank": 8}, 8, 8),
        (shapes.QWEN3_30B_A3B, {"tensor_parallel_size": 8}, 8, 64),
        (shapes.GPT_OSS_20B, {"max_lora_rank": 16}, 8, 32),  # gate and up together have twice the rank
        (shapes.QWEN3_6_35B_A3B, {}, 1, 32),
    ],
)
def test_slots_for_experts_are_cut_to_fit_a_device(shape, given, slots, rank):
    found = arguments(launch_for(shape=shape, **given), 1)
    assert {f"--max-loras={slots}", f"--max-lora-rank={rank}"} <= set(found)
    assert "--enable-mixed-moe-lora-format" not in found


def test_vllm_converts_stacked_experts_for_a_family_that_does_not_take_them():
    shape = shapes.GPT_OSS_20B | {"model_type": "mixtral"}
    assert "--enable-mixed-moe-lora-format" in arguments(launch_for(shape=shape), 1)


@pytest.mark.parametrize(
    "layers",
    [
        {"hybrid_override_pattern": "ME" * 23 + "*" * 6},
        {"layers_block_type": ["mamba", "moe"] * 23 + ["attention"] * 6},
    ],
)
def test_nemotrons_slots_count_only_its_layers_with_experts(layers):
    shape = {"model_type": "nemotron_h", "hidden_size": 2688, "moe_intermediate_size": 1856, "n_routed_experts": 128}
    found = arguments(launch_for(shape=shape | layers), 1)
    assert {"--max-loras=3", "--max-lora-rank=32"} <= set(found)
    assert "--enable-mixed-moe-lora-format" not in found
    assert launch_for(shape=shape | {"hybrid_override_pattern": "M-M*"}).slots == VllmSlots(8, 128)


def test_a_size_that_the_config_lacks_is_named():
    with pytest.raises(StartupError, match=r"config\.json has no hidden_size"):
        launch_for(shape={"model_type": "mixtral", "num_local_experts": 8})


def test_the_users_arguments_come_last_so_that_they_win():
    assert arguments(launch_for(vllm_args="""--a '{"b": 1}'"""), 1)[-2:] == ["--a", '{"b": 1}']


def test_a_replica_sees_only_its_own_gpus(monkeypatch):
    launch = launch_for(first_device=2, device="cuda", tensor_parallel_size=2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert environment(launch)["CUDA_VISIBLE_DEVICES"] == "2,3"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7,6")
    assert environment(launch)["CUDA_VISIBLE_DEVICES"] == "7,6"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    with pytest.raises(StartupError, match="GPU 3, but CUDA_VISIBLE_DEVICES names only 3"):
        environment(launch)
