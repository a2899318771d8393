"""A version gives its own answers wherever it has been, or says that it is gone."""

import os
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from engine.records.training import AdamParams, Detach, OptimStep
from engine.records.weights import NEWEST_VERSIONS, Version
from engine.records.wire import Cancel, Inspect
from engine.system.folders import verify
from tests.worker.harness import Rig, sample, train


def logprobs(rig, version):
    return rig.do(sample(version, 20, params={"temperature": 0.0})).completions[0].logprobs


def history(rig, count):
    name, spec = rig.tenant()
    for _ in range(count):
        rig.do(train(name, [9]), OptimStep(name, AdamParams(1e-2)))
        version = rig.publish(name, spec)
        yield version, logprobs(rig, version)


def cramped(tiny_model, folder, **settings):
    """Room for one version on the device."""
    return Rig(tiny_model, folder, {"version_bytes": 1}, **settings)


@pytest.mark.parametrize("host_cache_gb", [1, 0], ids=["host", "disk"])
def test_evicted_versions_answer_as_before_however_training_goes_on(tiny_model, tmp_path, host_cache_gb):
    rig = cramped(tiny_model, tmp_path, host_cache_gb=host_cache_gb)
    published = list(history(rig, 3))
    together = rig.run(*(sample(version, 20, params={"temperature": 0.0}) for version, _ in published))
    for (_, expected), found in zip(published, together, strict=True):
        np.testing.assert_allclose(found.completions[0].logprobs, expected, atol=1e-5)
    assert not np.allclose(published[0][1], published[1][1], atol=1e-2)
    assert Path(published[0][0].folder).exists() == (host_cache_gb == 0)


def test_a_version_comes_back_though_making_room_for_it_pushes_it_out_of_host_memory(tiny_model, tmp_path):
    rig = cramped(tiny_model, tmp_path, host_cache_gb=1.5 * 42e3 / 2**30)
    (on_host, expected), _ = history(rig, 2)
    np.testing.assert_allclose(logprobs(rig, on_host), expected, atol=1e-5)


def test_past_its_share_of_the_disk_a_run_keeps_its_first_version_and_those_that_it_came_back_to(tiny_model, tmp_path):
    budgets = {"host_cache_gb": (NEWEST_VERSIONS + 2) * 42e3 / 2**30, "version_disk_gb": 7 * 42e3 / 2**30}
    rig = cramped(tiny_model, tmp_path, **budgets)
    versions = history(rig, 4 * NEWEST_VERSIONS)
    first, revisited, (abandoned, _), *_ = (next(versions) for _ in range(NEWEST_VERSIONS + 2))
    logprobs(rig, revisited[0])
    list(versions)
    assert {folder.name for folder in tmp_path.glob("versions/*/*")} == {first[0].id, revisited[0].id}
    for version, expected in (first, revisited):
        np.testing.assert_allclose(logprobs(rig, version), expected, atol=1e-5)
    (gone,) = rig.run(sample(abandoned, 5))
    assert (gone.kind, "weights are gone" in gone.message) == ("user", True)


@pytest.mark.parametrize("host_cache_gb", [1, 0])
def test_within_its_share_of_the_disk_every_version_outlives_a_snapshot_and_its_worker(
    rig, tiny_model, tmp_path, host_cache_gb
):
    lost = cramped(tiny_model, tmp_path, host_cache_gb=host_cache_gb)
    published = list(history(lost, 2 * NEWEST_VERSIONS))
    [tenant] = lost.worker.trainer.slots.specs
    lost.save(tenant, versions="recent")
    for version, expected in published:
        np.testing.assert_allclose(logprobs(rig, version), expected, atol=1e-5)


def test_a_snapshot_writes_the_first_and_the_newest_of_versions_that_exceed_the_share(tiny_model, tmp_path):
    rig = Rig(tiny_model, tmp_path, version_disk_gb=7 * 42e3 / 2**30)
    name, spec = rig.tenant()
    versions = [rig.publish(name, spec) for _ in range(15)]
    rig.save(name, versions="recent")
    assert [index for index, version in enumerate(versions) if Path(version.folder).exists()] == [0, 11, 12, 13, 14]


def test_a_publish_that_runs_out_of_memory_once_ages_no_version_twice(tiny_model, tmp_path, monkeypatch):
    rig = Rig(tiny_model, tmp_path, version_disk_gb=7 * 42e3 / 2**30)
    tenant, cache = rig.tenant(), rig.worker.versions
    versions = [rig.publish(*tenant) for _ in range(NEWEST_VERSIONS + 1)]
    monkeypatch.setattr(cache, "_make_room", Mock(side_effect=[torch.OutOfMemoryError, True]))
    versions.append(rig.publish(*tenant))
    rig.save(tenant[0], versions="recent")
    assert all(Path(version.folder).exists() for version in versions[-NEWEST_VERSIONS:])


def test_the_disk_keeps_to_its_budget_at_the_cost_of_the_run_that_holds_most(tiny_model, tmp_path):
    rig = Rig(tiny_model, tmp_path, version_disk_gb=210e3 / 2**30)
    modest, busy = rig.tenant(), rig.tenant()
    versions = [rig.publish(*tenant, write=True) for tenant in [modest] + 7 * [busy]]
    assert [index for index, version in enumerate(versions) if Path(version.folder).exists()] == [0, 1, 6, 7]


def test_pruning_spares_what_another_replica_is_writing_but_not_what_a_crash_has_left(tiny_model, tmp_path):
    rig = Rig(tiny_model, tmp_path, version_disk_gb=100e3 / 2**30)
    being_written, left = (tmp_path / "versions" / "elsewhere" / f"{name}.partial" for name in "ab")
    for folder in (being_written, left):
        folder.mkdir(parents=True)
        (folder / "weights").write_bytes(bytes(200_000))
    os.utime(left, (0, 0))
    rig.publish(*rig.tenant(), write=True)
    assert being_written.exists() and not left.exists()


def test_versions_saved_with_a_snapshot_and_named_checkpoints_serve_in_the_next_worker(rig, tiny_model, tmp_path):
    name, spec = rig.tenant()
    unnamed, stored = rig.publish(name, spec), rig.save(name, "weights", versions="all")
    successor = Rig(tiny_model, tmp_path)
    for version in (unnamed, Version("named", spec, stored.folder, stored.checksum)):
        np.testing.assert_allclose(logprobs(successor, version), logprobs(rig, unnamed), atol=1e-5)


def test_a_version_leaves_with_its_last_holder(rig):
    leaving, staying = rig.tenant(), rig.tenant()
    shared, own, other = rig.publish(*leaving), rig.publish(*leaving), rig.publish(*staying)
    rig.do(sample(shared, 3, tenant="reader"), Detach(leaving[0]))
    assert {shared.id, own.id, other.id} & set(rig.do(Inspect()).versions) == {shared.id, other.id}
    rig.do(Detach("reader"))
    assert shared.id not in rig.do(Inspect()).versions


@pytest.fixture
def slow_disk(rig, monkeypatch):
    """Two checkpoints that only the disk has. Checking one goes on until the event is set."""
    name, spec = rig.tenant()
    saved = [rig.save(name, "weights") for _ in range(2)]
    proceed, begun = threading.Event(), []

    def slowly(folder, checksum):
        begun.append(folder)
        assert proceed.wait(30)
        verify(folder, checksum)

    monkeypatch.setattr("engine.worker.weights.version_disk.verify", slowly)
    cold = [Version(each.folder, spec, each.folder, each.checksum) for each in saved]
    yield cold, logprobs(rig, rig.publish(name, spec)), proceed, begun
    proceed.set()


def test_other_work_goes_on_while_a_cold_version_is_read(rig, slow_disk):
    cold, expected, proceed, begun = slow_disk
    waiting, others, (busy, _) = [], [], rig.tenant()
    requests = [sample(version, 20, params={"temperature": 0.0}, num_samples=2) for version in (*cold, cold[0])]
    rig.submit(*((request, waiting.append) for request in requests))
    rig.submit((sample(None, 5), others.append), (train(busy, [9]), others.append))
    while len(others) < 2:
        rig.worker.step()
    assert (waiting, {type(each).__name__ for each in others}) == ([], {"Samples", "Logprobs"})

    proceed.set()
    rig.run()

    assert len(begun) == 2
    found = [each.logprobs for samples in waiting for each in samples.completions]
    np.testing.assert_allclose(found, [expected] * 6, atol=1e-5)


def test_a_sample_that_waits_for_its_version_can_be_cancelled(rig, slow_disk):
    (version, _), expected, proceed, _ = slow_disk
    heard = []
    (request_id,) = rig.submit((sample(version, 20), heard.append))
    rig.submit()
    rig.submit((Cancel(request_id), heard.append))
    assert (heard[0].message, rig.worker.has_work) == ("the request was cancelled", False)
    proceed.set()
    np.testing.assert_allclose(logprobs(rig, version), expected, atol=1e-5)
