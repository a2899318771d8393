"""Images on the path that serves on a GPU, at Qwen3-VL-8B's widths: against float32 PEFT, and bit for bit."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from engine.worker.batch.packed import Mode
from tests.photos import photo
from tests.tiny import DEEPSTACK, IMAGE_PROCESSOR, config_with_tower
from tests.worker.harness import Rig, needs_gpu, sample, train
from tests.worker.images import check_bits, errors_against_peft, record_eager_passes, sampling
from tests.worker.widths import WIDTHS

pytestmark = [pytest.mark.slow, pytest.mark.gpu, needs_gpu]

TOWER = DEEPSTACK | {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
TOWER |= {"num_position_embeddings": 2304, "initializer_range": 0.02}
PROCESSOR = IMAGE_PROCESSOR | {"patch_size": 16, "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}


@pytest.fixture
def rig(tmp_path):
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = config_with_tower("qwen3_vl", WIDTHS["qwen3"], TOWER)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_(std=0.5)
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    del model
    settings = {"numerics": "exact", "micro_batch_tokens": 512, "memory_fraction": 0.15}
    rig = Rig(tmp_path / "model", tmp_path, device="cuda", **settings)
    torch.cuda.set_per_process_memory_fraction(1.0)  # the oracle shares this process
    return rig


def test_images_match_float32_peft_decode_on_graphs_and_keep_their_bits(rig):
    own, neighbour = (rig.tenant(rank, learning_rate=1e-4) for rank in (32, 7))
    small, other, large, text = photo(0, 300, 410), photo(1, 300, 410), photo(2, 900, 700), list(range(40))
    sequences = [[text[:3], small, text], [text[:3], small, text[9:], other, text[:2]], [text[:3], other, text], [text]]
    long = [text[:5], large, text[:9]]  # prefilled in two passes
    company = [train(neighbour[0], [77]), sample(rig.publish(*neighbour), 9, max_tokens=30)]

    found = errors_against_peft(rig, own, sequences, [long, [text, small]], company, "cuda", max_tokens=20)

    errors = [np.mean(each) for each in found]
    print("logprobs {:.4f}, sampler {:.4f}, gradient {:.4f}".format(*errors))
    np.testing.assert_array_less(errors, [0.03, 0.03, 0.05])
    eager = record_eager_passes(rig)
    check_bits(rig, own, long, [*company, sampling(rig, None, [photo(3, 200, 500), text], num_samples=9)], 30)
    assert Mode.DECODE not in eager
