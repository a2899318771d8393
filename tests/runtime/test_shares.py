import json
from pathlib import Path

import pytest

from engine import Config
from engine.bench import shapes
from engine.lifecycle.arbiter import overfull
from engine.records.errors import StartupError
from engine.records.launch import LogStyle
from engine.runtime.cluster.local import LocalCluster
from engine.runtime.factory import ModelToPlace, open_placements
from engine.runtime.plan import PlacementPlan
from engine.runtime.shares import divide, memory_demand
from engine.system.host import memory_bytes
from tests.runtime.rig import never_asked


def plan(**settings):
    config = Config(**{"device": "cuda"} | settings)
    return PlacementPlan.of(config, config, Path("versions"), Path("scratch"))


def demands(*models):
    plans = divide([plan(**model) for model in models])
    return [memory_demand(each, each.worker.device == "cuda") for each in plans]


@pytest.mark.parametrize(
    ("models", "expected", "fit"),
    [
        ([{}], [{"GPU 0": 0.95}], True),
        ([{}, {}, {}], [{"GPU 0": 0.3}] * 3, True),
        ([{"device": "cpu"}] * 2, [{"RAM": 0.25}] * 2, True),
        ([{}, {"device": "cpu"}], [{"GPU 0": 0.95}, {"RAM": 0.5}], True),
        ([{}, {"devices": [1]}], [{"GPU 0": 0.95}, {"GPU 1": 0.95}], True),
        ([{"memory_fraction": 0.6}, {}], [{"GPU 0": 0.6}, {"GPU 0": 0.3}], True),
        ([{"memory_fraction": 0.85}, {}, {}], [{"GPU 0": 0.85}, {"GPU 0": 0.45}, {"GPU 0": 0.45}], False),
        ([{"memory_fraction": 0.6}] * 2, [{"GPU 0": 0.6}] * 2, False),
        ([{"tensor_parallel_size": 2}, {"devices": [1]}], [{"GPU 0": 0.45, "GPU 1": 0.45}, {"GPU 1": 0.45}], True),
        ([{"sampler": "vllm"}, {}], [{"GPU 0": 0.45}] * 2, True),
        ([{"placement": "ray"}] * 2, [{}, {}], True),
    ],
)
def test_models_divide_what_is_left_of_a_device(models, expected, fit):
    found = demands(*models)
    assert found == [pytest.approx(each) for each in expected]
    assert fit == (not overfull(found))


def test_one_model_keeps_its_plan_and_several_divide_the_host_cache():
    assert divide([alone := plan()]) == [alone]
    caches = [each.worker.host_cache_gb for each in divide([plan(), plan(host_cache_gb=3)])]
    assert caches == [pytest.approx(memory_bytes() / 8 / 2**30), 3]


@pytest.mark.anyio
async def test_bundles_take_the_models_own_gpus():
    own = plan(devices="6,7,2,3", tensor_parallel_size=2, sampler="vllm", sampler_gpus="separate")
    assert [bundle.first_device for bundle in (await LocalCluster(own).reserve()).bundles] == [6, 2]
    assert memory_demand(own, True) == {"GPU 6": 0.95, "GPU 7": 0.95, "GPU 2": 0.9, "GPU 3": 0.9}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": [1], "trainer_replicas": 2}, "too few.* need 2"),
        ({"devices": [1, 1]}, "different numbers"),
        ({"devices": [-1]}, "from 0 up"),
        ({"devices": [0, 2], "tensor_parallel_size": 2}, "consecutive"),
        ({"devices": [1], "placement": "ray"}, "Ray chooses"),
    ],
)
def test_devices_that_cannot_work_are_refused(settings, message):
    with pytest.raises(StartupError, match=message):
        plan(**settings)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_model_too_large_for_an_equal_share_asks_for_a_whole_one_next(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.runtime.shares._TOGETHER", {False: 2e-4})
    (tmp_path / "config.json").write_text(json.dumps(shapes.QWEN3_8B))
    configs = [Config(base_model=str(folder), device="cpu", random_weights=True) for folder in (tmp_path, tiny_model)]
    folders = {"versions_dir": tmp_path / "versions", "scratch_dir": tmp_path / "scratch"}
    async with open_placements([ModelToPlace(each, each) for each in configs], **folders, logs=LogStyle()) as both:
        with pytest.raises(StartupError, match="too large"):
            await both[0].start(1, never_asked)
        assert [await placement.demand() for placement in both] == [{"RAM": 0.5}, {"RAM": 1e-4}]
