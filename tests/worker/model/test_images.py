"""Images on the native backend, against transformers with its own image processor."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from engine.records.errors import Failure
from engine.worker.batch.packed import Mode
from engine.worker.model.stepwise import Recompute
from tests import tiny
from tests.photos import photo
from tests.worker.harness import Rig, record_passes, rows_of, sample, train
from tests.worker.images import check_bits, errors_against_peft, record_eager_passes, sampling, training

pytestmark = pytest.mark.slow

SAVERS = {
    name: getattr(tiny, f"save_{name}") for name in ("qwen3_5", "qwen3_5_moe", "qwen4_moe", "qwen3_vl", "qwen3_vl_moe")
}
# 70 tokens each; then one that is scaled up to 6 tokens, and one that is scaled down to 240.
CAT, DOG, DOT, POSTER = photo(0, 29, 41), photo(1, 29, 41), photo(2, 5, 3), photo(3, 150, 90)
TEXT = np.random.default_rng(0).integers(0, 256, 64).tolist()


@pytest.fixture(scope="module")
def rigs(tmp_path_factory):
    made = {}

    def rig_of(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            made[family] = Rig(SAVERS[family](folder / "model"), folder, micro_batch_tokens=200)
        return made[family]

    return rig_of


@pytest.mark.parametrize("family", SAVERS)
def test_training_and_sampling_match_peft(rigs, family):
    rig = rigs(family)
    tenant, neighbour = rig.tenant(expert_layout="shared_outer"), rig.tenant(seed=1)
    sequences = [
        [TEXT[:3], CAT, TEXT[:9]],
        [TEXT[:3], CAT, TEXT[20:25], DOT, TEXT[:2]],  # shares a prefix that ends inside the image
        [TEXT[:3], DOG, TEXT[:9]],  # the same token ids as the first
        [TEXT[:11]],
        [DOT],
    ]
    # The last is prefilled in two passes.
    prompts = [sequences[0], sequences[2], [TEXT[:5], DOT], [TEXT[:7]], [TEXT[:2], DOT, TEXT[:1], POSTER, TEXT[:4]]]
    company = [train(neighbour[0], [12]), sample(None, 9)]

    trained, sampled, gradient = errors_against_peft(rig, tenant, sequences, prompts, company)

    assert max(trained.max(), sampled.max(), gradient) < 1e-4


def test_recomputed_layers_add_their_image_features_again(rigs, monkeypatch):
    rig = rigs("qwen3_vl")
    monkeypatch.setattr(rig.worker.trainer.passes, "_choose_memory", lambda *_: (Recompute(2, nested=True), 0))
    assert errors_against_peft(rig, rig.tenant(), [[TEXT[:3], DOT, TEXT[:9]]], [[DOT]])[2] < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_a_groups_image_is_encoded_and_computed_once_and_another_shares_nothing(rigs, family, monkeypatch):
    rig, encoded = rigs(family), []
    tower, (tenant, spec) = rig.worker.model.tower, rig.tenant()
    version = rig.publish(tenant, spec)
    monkeypatch.setattr(tower, "encode", lambda *given, encode=tower.encode: encoded.append(given[1]) or encode(*given))
    first, second = photo(10, 29, 41), photo(11, 29, 41)
    passes = record_passes(rig)

    def cached(image):
        return rig.do(sampling(rig, version, [TEXT[:3], image, TEXT[:27]], num_samples=4)).cached_tokens

    assert [cached(first), cached(first), cached(second)] == [0, 96, 0]
    rig.do(training(rig, tenant, [[TEXT[:3], first, TEXT[:23], [token] * 5] for token in range(4)]))
    assert encoded == [first, second]
    assert rows_of(passes, Mode.TRAIN) == 96 + 4 * 5


def test_a_full_fine_tune_takes_images_and_leaves_the_tower_out(rigs):
    rig, parts = rigs("qwen3_vl"), [TEXT[:3], DOT, TEXT[:9]]
    (full, _), (lora, _) = rig.tenant(rank=0, steps=0), rig.tenant(steps=0)

    found, expected = (rig.do(training(rig, name, [parts])).logprobs for name in (full, lora))

    np.testing.assert_allclose(found, expected, atol=1e-5)
    gradients = rig.gradients(full)
    assert all(each.any() for each in gradients.values()) and not any("visual" in name for name in gradients)


def test_on_kernels_decoding_stays_on_graphs_and_the_bits_are_exact(tmp_path):
    from tests.worker.kernels.interpreter import kernel_rig

    model = tiny.save_qwen3_vl(tmp_path / "model", num_attention_heads=2, num_key_value_heads=1)
    rig, parts = kernel_rig(model, tmp_path, numerics="exact"), [TEXT[:2], DOT, TEXT[:3]]
    eager = record_eager_passes(rig)

    check_bits(rig, rig.tenant(steps=0), parts, [sampling(rig, None, [photo(4, 8, 8), [1]], max_tokens=1)], 2)

    assert Mode.PREFILL in eager and Mode.DECODE not in eager


def test_the_towers_memory_is_planned_and_an_image_beyond_it_is_refused(rigs, tmp_path):
    rig = Rig(rigs("qwen3_5").base, tmp_path, plan={"largest_image": 70, "image_cache_bytes": 80 * 64 * 4})
    tenant, _ = rig.tenant(steps=0)

    refused = rig.run(training(rig, tenant, [[POSTER]]), sampling(rig, None, [POSTER]))
    rig.do(training(rig, tenant, [[CAT], [DOG]]))

    assert all("240 tokens, but the server's memory can encode 70" in each.message for each in refused)
    assert rig.worker.images.device_bytes == 70 * 64 * 4  # the newest alone


def test_a_checkpoint_without_its_tower_serves_text_and_says_so(rigs, tmp_path):
    file = shutil.copytree(rigs("qwen3_5").base, tmp_path / "model") / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items() if "visual" not in name}, file)
    rig = Rig(file.parent, tmp_path)

    refused, served = rig.run(sampling(rig, None, [DOT]), sample(None, 5))

    assert isinstance(refused, Failure) and "without its vision tower" in refused.message
    assert served.completions
