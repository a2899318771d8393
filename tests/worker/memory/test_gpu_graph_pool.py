"""Training fills a GPU's spare memory, under a cap that binds, and soon learns how much of it is really there."""

import gc
import json

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs

from engine.bench import shapes
from engine.records.training import AdamParams, Attach, OptimStep
from engine.records.weights import AdapterSpec
from engine.records.wire import OpenTrainer
from engine.worker.memory.budget import Cost
from engine.worker.process.warm_up import warm_up
from tests.worker.harness import Rig, needs_gpu, train

pytestmark = [pytest.mark.slow, pytest.mark.gpu, needs_gpu, pytest.mark.xdist_group("graph pool")]

GIB = 1 << 30


@pytest.fixture
def rig(tmp_path):
    """Eight layers of Qwen3.8-27B in FP8, in 11 GiB."""
    shape = shapes.with_text_config(shapes.first_layers(shapes.QWEN3_8_27B, 8), vocab_size=32768, eos_token_id=0)
    (tmp_path / "config.json").write_text(json.dumps(shape))
    gc.collect()
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.mem_get_info()[1]
    # Earlier tests of this process may have left something behind.
    fraction, left_share = 11 * GIB / total_bytes, torch.cuda.memory_reserved() / total_bytes
    settings = {"random_weights": True, "quantize": "fp8", "speculation": "off", "micro_batch_tokens": 2048}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda _: None)
        rig = Rig(tmp_path, tmp_path, device="cuda", memory_fraction=fraction, **settings)
    torch.cuda.set_per_process_memory_fraction(fraction + left_share)
    warm_up(rig.worker)
    yield rig
    torch.cuda.set_per_process_memory_fraction(1.0)
    del rig.worker


def test_uneven_tenants_soon_stop_overrunning_memory_that_the_budget_does_not_know_of(rig):
    names, rng = [f"run-{index}" for index in range(6)], np.random.default_rng(0)
    rig.do(OpenTrainer(), *(Attach(name, AdapterSpec(32, 0)) for name in names))
    rig.do(*(OptimStep(name, AdamParams()) for name in names))
    rig.worker.budget.make_room(float("inf"), Cost.NOTHING)
    # This stands for a workspace that is larger than planned, or for another process on the card.
    stray = torch.empty(7 * GIB // 4, dtype=torch.uint8, device="cuda")

    def logs_of(rounds):
        with capture_logs() as logs:
            for _ in range(rounds):
                batches = [train(name, rng.integers(64, 385, 4).tolist()) for name in names]
                rig.do(*batches, *(OptimStep(name, AdamParams()) for name in names))
        return logs

    def count(logs, event):
        return sum(each["event"].startswith(event) for each in logs)

    early, late = logs_of(rounds=10), logs_of(rounds=4)

    story = "\n".join(map(str, [*early, "later:", *late]))
    assert count(early, "out of memory") <= 4 and count(late, "out of memory") == 0, story
    # A size that is new may still get a graph, but the pool is not dropped and rebuilt in every round.
    assert count(late, "captured a training graph") <= 6, story
    assert 0 < max(each.get("missing_bytes", 0) for each in early) < 2 * stray.nbytes, story
