"""Quantized checkpoints stay quantized in memory, and compute what their own libraries unpack from them."""

import gc
import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from engine.adapters.convert import merging
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.records.training import Attach
from engine.worker.batch.packed import Mode, PackedBatch, Segment
from engine.worker.device import Device
from engine.worker.kernels.tables import FreshTables
from engine.worker.layers.sharding import Shard
from engine.worker.model.loading import check_weights
from engine.worker.model.model import Model
from engine.worker.model.sizes import weight_bytes
from engine.worker.model.stored import StoredTensors
from tests import tiny
from tests.adapters.oracle import CLOSE, logprobs_of, published
from tests.quantized import save_random_nvfp4
from tests.quantizers import FORMATS, quantize
from tests.sdk import steps
from tests.sdk.clients import needs_sdks
from tests.worker import bits
from tests.worker.distributed.ranks import Ranks
from tests.worker.harness import Rig, gradient_error, needs_gpu, sample, train
from tests.worker.kernels.interpreter import InterpretedDevice, kernel_rig
from tests.worker.model.test_checkpoint_files import assert_matches_the_oracle, assert_refused, edit_config

pytestmark = pytest.mark.slow

SOURCES = {
    "qwen3_moe": tiny.save_qwen3_moe,
    "qwen3_5_moe": lambda folder: tiny.add_mtp_head(tiny.save_qwen3_5_moe(folder)),
    "gpt_oss": lambda folder: tiny.save_gpt_oss(folder.with_suffix(".mxfp4"), plain=folder),
    "nemotron_h": tiny.save_nemotron_h,
    "gemma4": partial(tiny.save_gemma4_e_series, **tiny.GEMMA_4_EXPERTS | {"moe_intermediate_size": 32}),
    "qwen2": partial(tiny.save_tiny_model, model_type="qwen2", tie_word_embeddings=True),
    "phi3": partial(tiny.save_tiny_model, model_type="phi3"),
}
# Beyond each format on experts, these have a tower and an MTP head, transposed stacks, experts without a gate, real
# biases beside AutoGPTQ's zeros, and the transformers backend.
OTHER_FAMILIES = ["qwen3_5_moe/compressed-mixed", "gpt_oss/modelopt-nvfp4", "gpt_oss/modelopt-fp8"]
OTHER_FAMILIES += ["nemotron_h/compressed-nvfp4", "qwen2/gptq-act-order", "phi3/awq"]
# Gemma 4's routers have parameters that are named like scales, and transformers reads its experts only in stacks.
OTHER_FAMILIES += ["gemma4/compressed-nvfp4"]
CASES = [f"qwen3_moe/{name}" for name in FORMATS] + OTHER_FAMILIES


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """`made / case` is a checkpoint that its library wrote, and `plain_of` that is what the library unpacks from it."""
    root = tmp_path_factory.mktemp("quantized")
    for family, save in SOURCES.items():
        save(root / family / "source")
    quantize(32, [(Path(case).name, (root / case).with_name("source"), root / case) for case in CASES])
    tiny._rewrite(plain_of(root / "gemma4/compressed-nvfp4"), tiny.stack_experts)
    return root


def plain_of(folder):
    return Path(f"{folder}.plain")


def settings_of(folder, **given):
    return WorkerSettings(base_model=str(folder), device="cpu", **given)


def bytes_of(folder, **given):
    return weight_bytes(settings := settings_of(folder, **given), Device(settings))


def projections_in_memory(model):
    named = model.module.get_decoder().named_parameters()
    projections = {name: each for name, each in named if name.endswith(("_proj", "_proj.weight"))}
    assert projections
    return [name for name, each in projections.items() if each.untyped_storage().nbytes() > 4]


@needs_sdks
@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_has_its_library_s_values_and_trains_and_samples_as_peft_does_on_those(case, made, tmp_path):
    folder = made / case
    stored, expected = StoredTensors.of(settings_of(folder)), load_file(plain_of(folder) / "model.safetensors")
    assert len(stored.matrices) >= 8
    if case.startswith("gemma4"):
        tiny._unstack_experts(expected)
    # Dividing by a global scale and multiplying by its reciprocal may differ in float32's last bit.
    tolerance = 3e-7 if "compressed-nvfp4" in case or "mixed" in case else 0
    for name in stored.matrices:
        torch.testing.assert_close(stored.read(name), expected[name], atol=0, rtol=tolerance)

    rig = Rig(folder, tmp_path)
    rig.base = plain_of(folder)
    tenant = rig.tenant(expert_layout="per_expert" if "phi3" in case else "shared_outer")
    oracle = assert_matches_the_oracle(rig, tenant)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-3
    dequantized = projections_in_memory(rig.worker.model)
    if case == "qwen3_moe/gptq-act-order":
        assert all(".experts." in name for name in dequantized)
    else:
        assert bool(dequantized) == case.startswith("phi3")


@needs_sdks
def test_a_quantized_tower_and_mtp_head_have_their_library_s_values(made, tmp_path):
    folder = made / "qwen3_5_moe/compressed-mixed"
    found, expected = (Rig(each, tmp_path).worker.model for each in (folder, plain_of(folder)))
    torch.testing.assert_close(*(each.tower._module.state_dict() for each in (found, expected)))
    torch.manual_seed(0)
    tokens, hidden = torch.randint(256, [9]), torch.randn(9, 64)
    batch = PackedBatch(Mode.SCORE, tokens, np.array([9]), np.array([0]), [Segment(0, 9, None)])

    def run_head(model):
        context = model.mtp_head.context(batch, 9, FreshTables(model.device))
        return model.mtp_head.forward(hidden, tokens, torch.arange(9), context)

    torch.testing.assert_close(run_head(found), run_head(expected))


@needs_sdks
def test_mixed_formats_are_split_over_ranks_but_act_order_is_refused(made, tmp_path):
    folder = made / "qwen3_5_moe/compressed-mixed"
    unsplit = Rig(plain_of(folder), tmp_path / "unsplit")
    name, spec = unsplit.tenant(expert_layout="shared_outer")
    with Ranks(folder, tmp_path, 2) as split:
        split.do(Attach(name, spec, unsplit.save(name)))
        found, expected = ((each.do(train(name, [9, 20])).logprobs, each.gradients(name)) for each in (split, unsplit))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
    with pytest.raises(StartupError, match="cannot split a checkpoint in act-order"):
        check_weights(settings_of(made / "qwen2/gptq-act-order", tensor_parallel_size=2), torch.float32)


@needs_sdks
@pytest.mark.parametrize("case", [*OTHER_FAMILIES, "qwen3_moe/gptq"])
def test_a_merged_model_is_unquantized_and_computes_what_the_run_does(case, made, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_PART_WEIGHTS", 30_000)
    rig = Rig(made / case, tmp_path)
    rig.base, (tenant, spec) = plain_of(made / case), rig.tenant(train_unembed=False)
    (into := tmp_path / "merged").mkdir()

    merging.write_model(Path(rig.save(tenant, "weights").folder), spec, str(made / case), None, "float32", into)

    merged = StoredTensors.of(settings_of(into))
    assert merged.quantization is None and len(set(merged.files.values())) > 1
    assert merged.files.keys() == load_file(rig.base / "model.safetensors").keys()
    torch.testing.assert_close(logprobs_of(published(into)), logprobs_of(rig.oracle(tenant, spec)), **CLOSE)


class Hub(SimpleHTTPRequestHandler):
    """Serves the files of one folder as those of any model."""

    def translate_path(self, path):
        return super().translate_path(path.partition("/resolve/")[2].partition("/")[2] or "absent")

    def end_headers(self):
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        if not Path(self.translate_path(self.path)).exists():
            self.send_header("X-Error-Code", "EntryNotFound")
        super().end_headers()


@needs_sdks
def test_a_run_learns_on_a_hub_model_that_only_modelopt_s_own_file_describes(made, start_server, tmp_path, monkeypatch):
    folder = shutil.copytree(made / "qwen3_moe/modelopt-nvfp4", tmp_path / "model")
    shutil.copy(made / "qwen3_moe/source/config.json", folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Hub, directory=folder)) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub_settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": tmp_path / "cache"}
        for key, value in (hub_settings | {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(key, str(value))
        server = start_server(model="lab/model")
        with server.client() as client:
            run = client.create_lora_training_client("lab/model", rank=4).result()
            reference = published(plain_of(made / "qwen3_moe/modelopt-nvfp4"))
            steps.assert_same(steps.logprobs(run), steps.chosen(reference))
            losses = steps.train(run, 8)
        hub.shutdown()
    assert losses[-1] < losses[0] / 2
    [plan] = (each for each in server.log_records() if each["event"] == "memory plan")
    assert plan["base_bytes"] == bytes_of(folder)


@needs_sdks
@pytest.mark.parametrize(
    ("leaf", "change", "complaint"),
    [
        ("scales", lambda each: each[:, 1:], "scales or zero points do not fit"),
        ("qzeros", lambda each: each[1:], "scales or zero points do not fit"),
        ("g_idx", lambda each: each.clamp(min=1), "g_idx does not make groups of 32"),
        ("qweight", lambda each: each.to(torch.int16), "in I16, without scales in a supported format"),
    ],
)
def test_tensors_that_do_not_fit_each_other_are_named(leaf, change, complaint, made, tmp_path):
    folder, name = shutil.copytree(made / "qwen3_moe/gptq", tmp_path / "model"), "model.layers.1.self_attn.o_proj"
    tiny._rewrite(folder, lambda tensors: tensors.update({f"{name}.{leaf}": change(tensors[f"{name}.{leaf}"])}))
    assert_refused(folder, f"{name}.*{complaint}")


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe"])
def test_a_full_fine_tune_starts_from_the_values_that_the_codes_stand_for(family, tmp_path):
    folder, plain = tmp_path / "model", tmp_path / "plain"
    if family == "gpt_oss":
        tiny.save_gpt_oss(folder, plain=plain)
    else:
        tiny.quantize_to_fp8(SOURCES[family](folder), plain=plain)
    rig = Rig(folder, tmp_path)
    found, expected = (each.state(each.tenant(0, steps=0)[0]) for each in (rig, Rig(plain, tmp_path)))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    rig.base = plain
    # The adapter comes second, to show that the base model is as it was.
    for rank in (0, 4):
        tenant = rig.tenant(rank)
        oracle = assert_matches_the_oracle(rig, tenant)
        assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-3


def test_an_fp8_cache_has_the_scales_that_the_unquantized_copy_gives(tmp_path):
    folders = tiny.save_qwen3_fp8(tmp_path / "model", plain=tmp_path / "plain"), tmp_path / "plain"
    tiny._rewrite(folders[0], lambda tensors: tensors.update({"model.layers.0.self_attn.k_scale": torch.tensor(9.0)}))
    found, expected = (Rig(each, tmp_path, kv_cache_dtype="fp8").worker.model.native.attention for each in folders)
    assert [each.kv_format for each in found] == [each.kv_format for each in expected]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("number", ["fp8", "nvfp4"])
def test_the_kernels_serve_a_checkpoint_that_mixes_plain_and_quantized_matrices_with_equal_bits(number, tmp_path):
    # Each token takes both experts, since in bfloat16 rounding would choose among more.
    folder = tiny.add_mtp_head(tiny.save_qwen3_5_moe(tmp_path / "source", num_experts=2))
    if number == "fp8":
        tiny.quantize_to_fp8(folder)
    else:
        folder = save_random_nvfp4(tmp_path / "model", json.loads((folder / "config.json").read_text()))
    on_cpu, rig = Rig(folder, tmp_path / "cpu"), kernel_rig(folder, tmp_path, micro_batch_tokens=128)
    name, spec = on_cpu.tenant(expert_layout="shared_outer")
    rig.do(Attach(name, spec, on_cpu.save(name)))
    request = sample(rig.publish(name, spec), 9, max_tokens=4)
    samples = rig.do(request)
    command, _ = bits.learning_from(name, request, samples)
    found = rig.do(command).logprobs
    bits.same_bits(found[-4:, 0], samples.completions[0].logprobs)
    assert np.abs(found - on_cpu.do(command).logprobs).mean() < 0.1


class LargestFloats(TorchDispatchMode):
    """Notes the size of the largest floating-point tensor that is made in memory."""

    weights = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if (
            isinstance(result, torch.Tensor)
            and not result.is_meta
            and result.is_floating_point()
            and result.itemsize > 1
        ):
            self.weights = max(self.weights, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.fixture(scope="module", params=[tiny.save_qwen3_5_moe, tiny.save_gpt_oss])
def wide(request, tmp_path_factory):
    """A checkpoint in NVFP4 whose matrices are so wide that they are most of its size."""
    save, tmp_path = request.param, tmp_path_factory.mktemp("wide")
    config = json.loads((save(tmp_path / "plain") / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {"hidden_size": 512, "intermediate_size": 512, "moe_intermediate_size": 512, "num_attention_heads": 16}
    text |= {"shared_expert_intermediate_size": 512}
    config.pop("quantization_config", None)
    return save_random_nvfp4(tmp_path / "model", config)


def live_storages():
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and not each.is_meta)
    storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided)
    return {each.data_ptr(): each for each in storages}


@pytest.mark.parametrize("device_type", [Device, InterpretedDevice])
def test_a_loaded_checkpoint_holds_its_weights_once(wide, device_type):
    settings = settings_of(wide, dtype="bfloat16", max_lora_rank=1)
    device, before = device_type(settings), live_storages()
    model = Model(settings, device, Shard(0, 1))
    held_bytes = sum(storage.nbytes() for address, storage in live_storages().items() if address not in before)
    # The kernels' own tables take 0.6 MB.
    assert 0.9 < (held_bytes - model.has_kernels * 600_000) / weight_bytes(settings, device) < 1.05


def test_no_matrix_is_dequantized_while_it_loads_and_its_size_is_foretold_even_without_the_files(wide, tmp_path):
    settings = settings_of(wide)
    with LargestFloats() as largest:
        model = Model(settings, Device(settings), Shard(0, 1))
    assert largest.weights == tiny.VOCAB_SIZE * 512 and not projections_in_memory(model)

    shutil.copy(wide / "config.json", tmp_path)
    size_of = partial(bytes_of, dtype="bfloat16")
    assert size_of(tmp_path) == pytest.approx(size_of(wide), rel=0.03)
    assert size_of(wide, quantize="fp8") == pytest.approx(size_of(wide), rel=0.03)
    edit_config(tmp_path, quantization_config=None)
    assert size_of(wide) < size_of(tmp_path) / 2
