"""As much of a split model as one GPU can show. NCCL refuses two ranks on one GPU, so no test has it move a tensor."""

import os

import pytest
import torch.distributed as dist

from engine.worker import worker
from engine.worker.distributed.peers import Peers
from engine.worker.layers import sharding
from engine.worker.process import serving
from tests.tiny import save_tiny_model
from tests.worker.distributed.ranks import Ranks, check_bits_and_gradient, only_in_graphs
from tests.worker.harness import needs_gpu

pytestmark = [pytest.mark.slow, pytest.mark.gpu, needs_gpu]

SETTINGS = {"device": "cuda", "numerics": "exact", "memory_fraction": 0.05, "micro_batch_tokens": 256}


@pytest.fixture
def model(tmp_path):
    """Two ranks both hold its one key-value head."""
    return save_tiny_model(tmp_path / "model", "qwen3", num_key_value_heads=1)


def over_gloo():
    start = dist.init_process_group
    dist.init_process_group = lambda _, **options: start("gloo", **options)
    serving.warm_up = lambda _: None


def test_two_ranks_that_share_the_gpu_have_the_same_bits_in_sampling_and_training(model, tmp_path):
    with Ranks(model, tmp_path, 2, over_gloo, compile=False, **SETTINGS) as split:
        check_bits_and_gradient(split, prompt=150, max_tokens=20, tolerance=0.1)


class AloneUnderNccl(Peers):
    def __init__(self, launch, device):
        super().__init__(launch, device)
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        self.shard = sharding.Shard(group=dist.group.WORLD)


def under_nccl():
    """Decoding takes the all-gather, and larger passes the all-to-all."""
    only_in_graphs()
    worker.Peers, sharding._SCATTERED_BYTES = AloneUnderNccl, 1 << 14


def test_the_graphs_capture_nccls_collectives_forward_and_backward(model, tmp_path):
    with Ranks(model, tmp_path, 1, under_nccl, **SETTINGS) as alone:
        check_bits_and_gradient(alone, prompt=150, max_tokens=20, tolerance=0.1)
