"""A save that has no room for a copy on the device holds up its own tenant, and nobody else."""

import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engine.records.training import AdamParams, OptimStep, Save, Stepped
from engine.records.weights import ADAPTER_WEIGHTS
from engine.worker.training import saves
from tests.worker.harness import Rig, needs_gpu, train


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def test_others_train_while_a_slot_is_copied_and_the_checkpoint_has_no_later_step(
    tiny_model, tmp_path, monkeypatch, device
):
    rig = Rig(tiny_model, tmp_path, device=device)
    (saving, _), (other, _) = rig.tenant(), rig.tenant()
    before, may_copy, fetch_all = rig.state(saving), threading.Event(), saves._fetch_all
    monkeypatch.setattr(saves, "_INLINE_BYTES", 0)
    monkeypatch.setattr(saves, "_fetch_all", lambda fetches: may_copy.wait(60) and fetch_all(fetches))
    monkeypatch.setattr(rig.worker.budget, "make_room", lambda *_: False)
    own, others = [], []
    commands = [Save(saving, str(tmp_path / "saved"), "weights"), OptimStep(saving, AdamParams(0.1))]
    rig.submit(*((command, own.append) for command in commands))
    rig.submit(*((command, others.append) for command in (train(other, [9]), OptimStep(other, AdamParams()))))
    while len(others) < 2:
        rig.worker.step()
    assert isinstance(others[1], Stepped) and not own

    may_copy.set()
    after = rig.state(saving)
    saved = load_file(Path(tmp_path / "saved" / ADAPTER_WEIGHTS))
    torch.testing.assert_close(saved, {name: before[name] for name in saved}, atol=0, rtol=0)
    assert not all(torch.equal(saved[name], after[name]) for name in saved)
