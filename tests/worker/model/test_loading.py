"""Checkpoints in their published layouts become ordinary text models."""

import json
import math
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from engine.base_model.files import fingerprint
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker.device import Device
from engine.worker.model.layer_stream import decoder_layers
from engine.worker.model.loading import load_model, load_tokenizer, random_model
from engine.worker.model.sizes import weight_bytes
from tests import tiny
from tests.worker.families import NATIVE, save_family
from tests.worker.harness import needs_gpu

TOKENS = torch.arange(3, 27)[None]
QUANTIZED = {
    "gpt_oss": tiny.save_gpt_oss,
    "qwen3_fp8": tiny.save_qwen3_fp8,
    "qwen3_moe_fp8": lambda folder, plain: tiny.quantize_to_fp8(tiny.save_qwen3_moe(folder), plain=plain),
    "qwen3_5_moe_fp8": lambda folder, plain: tiny.quantize_to_fp8(tiny.save_qwen3_5_moe(folder), plain=plain),
}
FAMILIES = [each for each in tiny.PUBLISHED | QUANTIZED if each in QUANTIZED or each in CONFIG_MAPPING]
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each family's folder, and beside it `FAMILY.plain` with the same weights unquantized."""
    root = tmp_path_factory.mktemp("published")
    for family in FAMILIES:
        if family in QUANTIZED:
            QUANTIZED[family](root / family, plain=root / f"{family}.plain")
        else:
            (root / f"{family}.plain").symlink_to(tiny.PUBLISHED[family](root / family))
    return root


def load(folder, convert_layer=None, **given):
    settings = WorkerSettings(base_model=str(folder), **{"device": "cpu", "dtype": "float32"} | given)
    return load_model(settings, Device(settings), convert_layer)


def edit_config(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_text_model_gives_the_published_class_s_logits(models, family, device):
    published = AutoModelForImageTextToText if family.startswith("qwen3_5") else AutoModelForCausalLM
    expected = published.from_pretrained(models / f"{family}.plain", use_kernels=False)(TOKENS).logits

    model = load(models / family, device=device)

    assert type(model).__name__.endswith("ForCausalLM")
    assert {(tensor.device.type, tensor.dtype) for tensor in model.parameters()} == {(device, torch.float32)}
    torch.testing.assert_close(model.cpu()(TOKENS).logits, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_weights_are_rounded_once_and_take_the_bytes_foretold(models, family, device):
    exact = AutoModelForCausalLM.from_pretrained(models / f"{family}.plain", use_kernels=False).state_dict()
    settings = WorkerSettings(base_model=str(models / family), device=device, dtype="bfloat16")

    model = load_model(settings, Device(settings))

    stored = load_file(models / family / "model.safetensors")
    tower_bytes = sum(tensor.numel() * 2 for name, tensor in stored.items() if name.startswith("model.visual."))
    # A GPU holds no n-gram table.
    if family not in QUANTIZED and (family, device) != ("qwen4_moe", "cuda"):
        assert 2 * model.num_parameters() + tower_bytes == weight_bytes(settings, Device(settings))
    # Which parts of Nemotron-H's routers stay in float32 depends on the release of transformers.
    found = model.cpu().state_dict()
    rounded = {name: exact[name].to(found[name].dtype if ".mixer.gate." in name else torch.bfloat16) for name in exact}
    rounded |= {name: each for name, each in exact.items() if not each.is_floating_point()}
    torch.testing.assert_close(found, rounded, atol=0, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("random_weights", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss", "qwen3_moe", "qwen3_5_moe_fp8"])
def test_each_layer_is_converted_before_the_next_is_read(models, family, random_weights, device):
    layers_made, seen = [], []

    def double(index, layer):
        """Replaces a module, as a quantizer would."""
        seen.append((index, [all(not tensor.is_meta for tensor in made.parameters()) for made in layers_made[-2:]]))
        old = layer.input_layernorm.weight
        layer.added = nn.Linear(len(old), 1, bias=False, device=old.device)
        layer.added.weight = nn.Parameter(2 * old[None])

    def note(parent, name, child):
        if name == "layers":
            layers_made.extend(child)

    with nn.modules.module.register_module_module_registration_hook(note):
        model = load(models / family, double, random_weights=random_weights, device=device)

    assert seen == [(0, [True, False]), (1, [True, True])]
    for layer in decoder_layers(model):
        assert torch.equal(layer.added.weight[0], 2 * layer.input_layernorm.weight)
    unconverted = load(models / family, random_weights=random_weights, device=device)
    if not random_weights:  # making `added` draws random numbers
        assert torch.equal(model.cpu()(TOKENS).logits, unconverted.cpu()(TOKENS).logits)


@pytest.mark.parametrize("family", [*NATIVE, "qwen3_vl", "qwen3_vl_moe", "published_nemotron_h"])
def test_no_packed_family_needs_room_for_its_unconverted_model(family, tmp_path):
    savers = {"qwen3_vl": tiny.save_qwen3_vl, "qwen3_vl_moe": tiny.save_qwen3_vl_moe}
    save = (savers | {"published_nemotron_h": tiny.save_nemotron_h}).get(
        family, partial(save_family, model_type=family)
    )
    layers_made, loaded = [], []

    def note(parent, name, child):
        if name == "layers":
            layers_made[:] = child

    def count_loaded(index, layer):
        loaded.append(sum(any(not tensor.is_meta for tensor in made.parameters()) for made in layers_made))

    folder = save(tmp_path)
    with nn.modules.module.register_module_module_registration_hook(note):
        load(folder, count_loaded)
    assert loaded == list(range(1, len(layers_made) + 1))


@pytest.mark.parametrize(
    ("settings", "reserves"), [({}, True), ({"quantize": "fp8"}, False), ({"tensor_parallel_size": 2}, False)]
)
def test_the_unconverted_size_is_reserved_only_if_the_model_keeps_it(models, monkeypatch, settings, reserves):
    calls = []
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *given: calls.append(given))
    load(models / "qwen3_moe", lambda index, layer: None, **settings)
    assert bool(calls) == reserves


@pytest.mark.parametrize("family", tiny.PUBLISHED)
def test_random_weights_need_only_a_config_and_are_always_the_same(models, family, tmp_path):
    shutil.copy(models / family / "config.json", tmp_path)
    first, real = load(tmp_path, random_weights=True), load(models / family)
    second = random_model(AutoConfig.from_pretrained(tmp_path), torch.device("cpu"), dtype=torch.float32)

    logits = first(TOKENS).logits
    assert logits.isfinite().all() and logits.std() > 0.1 and torch.equal(logits, second(TOKENS).logits)
    assert [name for name, _ in first.named_parameters()] == [name for name, _ in real.named_parameters()]
    for name, buffer in real.named_buffers():
        if name.endswith("e_score_correction_bias"):  # Nemotron-H learns it, so no config gives it
            buffer.zero_()
    torch.testing.assert_close(dict(first.named_buffers()), dict(real.named_buffers()))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text"])
def test_random_routers_spread_tokens_over_the_experts_even_in_the_last_layer(model_type, tmp_path):
    # As wide a spread of activations as at a hidden size of 2,048.
    shape = tiny.SHAPE | tiny.GATED_DELTA_NET | {"num_hidden_layers": 24, "initializer_range": 0.02 * math.sqrt(32)}
    shape |= {"num_experts": 32, "num_local_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    shape["layer_types"] = ["linear_attention" if model_type.startswith("qwen3_5") else "full_attention"] * 23
    shape["layer_types"].append("full_attention")
    (tmp_path / "config.json").write_text(json.dumps(shape | {"model_type": model_type}))

    output = load(tmp_path, random_weights=True)(torch.arange(256)[None], output_router_logits=True, use_cache=False)

    tokens_per_expert = output.router_logits[-1].topk(4).indices.flatten().bincount(minlength=32)
    assert tokens_per_expert.min() > 0 and tokens_per_expert.max() < 3 * tokens_per_expert.float().mean()


def test_a_random_delta_net_remembers(models):
    net = decoder_layers(load(models / "qwen3_5", random_weights=True))[0].linear_attn
    kept_per_token = (-net.A_log.exp() * nn.functional.softplus(net.dt_bias)).exp()
    assert kept_per_token.min() > 0.2 and kept_per_token.max() < 1


def test_another_quantization_is_refused_by_name(models, tmp_path):
    shutil.copy(models / "qwen3_fp8" / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "awq", "bits": 3})
    with pytest.raises(StartupError, match="quantized with awq in 3 bits"):
        load(tmp_path)


def test_fp8_weights_are_never_read_without_their_scales(models, tmp_path):
    folder = shutil.copytree(models / "qwen3_fp8", tmp_path / "model")
    shutil.copy(models / "qwen3_fp8.plain" / "config.json", folder)
    with pytest.raises(StartupError, match=r"scales that its config does not explain, such as .*weight_scale_inv"):
        load(folder)


@pytest.mark.parametrize("convert_layer", [None, lambda index, layer: None])
def test_a_missing_weight_is_named(models, tmp_path, convert_layer):
    folder = shutil.copytree(models / "qwen3_5", tmp_path / "model")
    tensors = load_file(models / "qwen3_5" / "model.safetensors")
    del tensors["model.language_model.layers.0.linear_attn.A_log"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks 1 of its weights, such as model.layers.0.linear_attn.A_log"):
        load(folder, convert_layer)


def test_weights_that_changed_under_a_running_server_are_refused(models):
    expected = fingerprint(models / "qwen3_fp8")
    load(models / "qwen3_fp8", fingerprint=expected)
    with pytest.raises(StartupError, match="have changed since the server started"):
        load(models / "qwen3_fp8.plain", fingerprint=expected)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5", "gpt_oss", "llama", "gemma", "gemma3_text", "mistral"])
def test_a_folder_without_tokenizer_files_has_no_tokenizer(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert load_tokenizer(WorkerSettings(base_model=str(tmp_path))) is None


def test_a_folder_with_tokenizer_files_has_its_own(models):
    assert load_tokenizer(WorkerSettings(base_model=str(models / "qwen3_5"))).eos_token_id == tiny.EOS
