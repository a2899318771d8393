"""The training graphs' pool fills a GPU's spare memory, under a cap that binds, and must not overrun it."""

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


def test_uneven_tenants_never_overrun_memory_that_the_budget_does_not_know_of(rig):
    names, rng = [f"run-{index}" for index in range(6)], np.random.default_rng(0)
    graphs, failures = rig.worker.trainer.passes.graphs, torch.cuda.memory_stats()["num_ooms"]
    rig.do(OpenTrainer(), *(Attach(name, AdapterSpec(32, 0)) for name in names))
    rig.do(*(OptimStep(name, AdamParams()) for name in names))
    rig.worker.budget.make_room(float("inf"), Cost.NOTHING)
    # A pass without a graph relies on the budget alone, so the very first must get one.
    graphs._suitable_passes = graphs._patience
    # This stands for a workspace that is larger than planned, and for the gaps between the weights.
    stray = torch.empty(7 * GIB // 4, dtype=torch.uint8, device="cuda")

    with capture_logs() as logs:
        for _ in range(8):
            batches = [train(name, rng.integers(64, 385, 4).tolist()) for name in names]
            rig.do(*batches, *(OptimStep(name, AdamParams()) for name in names))

    captures = [each for each in logs if each["event"] == "captured a training graph"]
    story = "\n".join(map(str, logs))
    assert torch.cuda.memory_stats()["num_ooms"] == failures and not rig.worker.trainer.slots.paged_out, story
    assert 0 < len(captures) <= 8 and 0 < captures[-1]["missing_bytes"] < 2 * stray.nbytes, story
