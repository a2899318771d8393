"""A version gives its own answers wherever it has been, or says that it is gone."""

import threading
from pathlib import Path

import numpy as np
import pytest

from engine.records.folders import verify
from engine.records.training import AdamParams, Detach, OptimStep
from engine.records.weights import Version
from engine.records.wire import Cancel, Inspect
from engine.worker.weights.versions import NEWEST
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


def test_old_versions_are_not_written_out_unless_someone_came_back_to_them(tiny_model, tmp_path):
    rig = cramped(tiny_model, tmp_path, host_cache_gb=(NEWEST + 2) * 42e3 / 2**30)
    versions = history(rig, 4 * NEWEST)
    (reference, expected), (abandoned, _), *_ = (next(versions) for _ in range(NEWEST + 1))
    logprobs(rig, reference)
    list(versions)
    np.testing.assert_allclose(logprobs(rig, reference), expected, atol=1e-5)
    (gone,) = rig.run(sample(abandoned, 5))
    assert (gone.kind, "weights are gone" in gone.message) == ("user", True)
    assert [folder.name for folder in tmp_path.glob("versions/*/*")] == [reference.id]


def test_the_disk_keeps_to_its_budget_newest_first(tiny_model, tmp_path):
    rig = Rig(tiny_model, tmp_path, version_disk_gb=120e3 / 2**30)
    tenant = rig.tenant()
    versions = [rig.publish(*tenant, write=True) for _ in range(5)]
    assert [Path(version.folder).exists() for version in versions] == [False, False, False, True, True]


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

    monkeypatch.setattr("engine.worker.weights.versions.verify", slowly)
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
