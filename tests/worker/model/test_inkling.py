"""Inkling-2-Mini in its published layout. transformers is the oracle, and reads that layout with its own code."""

import hashlib
import json

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText

from engine.adapters.convert.skeleton import Skeleton
from engine.adapters.serve.family import Family
from engine.base_model.info import read_model_info
from engine.base_model.quantization import read_quantization
from engine.cli import main
from engine.config import Config
from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.worker.device import Device
from engine.worker.memory.activations import Activations
from engine.worker.model.quantized_parameters import estimated_bits
from engine.worker.model.sizes import weight_bytes
from engine.worker.model.stepwise import Recompute
from engine.worker.model.transformers_backend import relative_attention
from tests import tiny
from tests.adapters.oracle import CLOSE, logprobs_of, peft_logprobs, published, save_adapter
from tests.worker.harness import (
    Rig,
    backpropagate,
    completion_logprobs,
    gradient_error,
    launch_for,
    needs_gpu,
    sample,
    train,
)
from tests.worker.oracle import in_float32, trained, with_adapter

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::peft"),
    pytest.mark.skipif(not hasattr(transformers, "Inkling2LoopConfig"), reason="transformers is too old"),
]

TEXT = tiny.SHAPE | {
    "vocab_size": tiny.VOCAB_SIZE + 16,
    "unpadded_vocab_size": tiny.VOCAB_SIZE,
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid"] * 2,
    "n_layers_per_attn_res_block": 1,
    "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 8},
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 32,
    "sliding_window_size": 8,
    "rel_extent": 12,
    "log_scaling_n_floor": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "route_scale": 2.0,
}
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "projection_hidden_dim": 16}
DENOMINATOR = 6.0 * 448


def to_nvfp4(name, weight):
    amax, values = weight.abs().amax((1, 2)), torch.tensor(tiny.FP4_VALUES[:8])
    groups = (weight * DENOMINATOR / amax[:, None, None]).unflatten(-1, (-1, 16))
    scales = (groups.abs().amax(-1) / 6).clamp(max=448).to(torch.float8_e4m3fn)
    scaled = (groups / scales.float()[..., None]).flatten(-2)
    codes = torch.bucketize(scaled.abs(), (values[:-1] + values[1:]) / 2) + 8 * (scaled < 0)
    return {
        name: (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8),
        f"{name}_scale": scales,
        f"{name}_amax": amax,
        f"{name}_outer_scale_denominator": torch.tensor([DENOMINATOR]),
    }


def to_mxfp8(name, weight):
    groups = weight.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1) / 448).log2().ceil()
    codes = (groups / exponents.exp2()[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale": (exponents + 127).to(torch.uint8)}


def as_published(config):
    """The published config has other names for some sizes, and claims that all weights are in ModelOpt's NVFP4."""
    text = config["text_config"]
    text["model_max_length"] = text.pop("max_position_embeddings")
    text["intermediate_size"] = text.pop("moe_intermediate_size")
    text["sconv_kernel_size"] = text.pop("conv_kernel_size")
    del config["transformers_version"]
    return config | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The last layer's experts are in MXFP8, and the others' in NVFP4."""
    folder = tmp_path_factory.mktemp("inkling")
    tower = TOWER | {"text_hidden_size": TEXT["hidden_size"]}
    tiny._save(
        folder,
        AutoModelForImageTextToText,
        tiny.config_for("inkling2_loop", text_config=TEXT, vision_config=tower),
    )
    groups = {"nvfp4": [], "mxfp8": []}

    def change(tensors):
        for name in sorted(tensors):
            if name.endswith(("w13_weight", "w2_weight")):
                kind, encode = ("mxfp8", to_mxfp8) if ".layers.3." in name else ("nvfp4", to_nvfp4)
                tensors |= encode(name, tensors[name])
                groups[kind].append(name)
            elif ".llm." in name and tensors[name].std() == 0:  # A constant would hide a wrong index.
                tensors[name] += torch.randn_like(tensors[name]) / 4

    tiny._rewrite(folder, change)
    listed = [{"compute_dtype": kind, "tensors": names} for kind, names in groups.items()]
    described = {"quant_method": "inkling2", "model": {"parameter_groups": listed}}
    (folder / "hf_quant_config.json").write_text(json.dumps(described))
    (folder / "config.json").write_text(json.dumps(as_published(json.loads((folder / "config.json").read_text()))))
    return folder


def oracle_of(rig, tenant):
    """PEFT skips the adapters on `weight_proj` when it loads, even ones that it saved, so this copies them in."""
    oracle, state = rig.oracle(*tenant), rig.state(tenant[0])
    for name, parameter in trained(oracle).items():
        parameter.data.copy_(state[name])
    return oracle


@pytest.mark.parametrize("recomputed", [0, 3])
def test_tenants_train_and_sample_together_with_transformers_logprobs(base, recomputed, tmp_path, monkeypatch):
    monkeypatch.setattr(Activations, "choices", [Recompute(recomputed)])
    monkeypatch.setattr(relative_attention, "_PIECE_QUERIES", 5)
    rig = Rig(base, tmp_path)
    tenants = [rig.tenant(rank=3, expert_layout="shared_outer"), rig.tenant(rank=2, seed=1)]
    batches = [train(name, lengths) for (name, _), lengths in zip(tenants, ([21, 3], [19, 20]), strict=True)]
    samples = [sample(rig.publish(*each), 5 + 9 * at, num_samples=2) for at, each in enumerate(tenants)]

    outcomes = rig.run(*batches, *samples)

    for tenant, batch, request, scored, sampled in zip(
        tenants, batches, samples, outcomes[:2], outcomes[2:], strict=True
    ):
        oracle = oracle_of(rig, tenant)
        np.testing.assert_allclose(scored.logprobs, backpropagate(oracle, batch), atol=2e-4)
        assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-3
        for completion in sampled.completions:
            expected = completion_logprobs(oracle, request.prompt, completion)
            np.testing.assert_allclose(completion.logprobs, expected, atol=2e-4)


def test_experts_are_never_held_unquantized_in_bfloat16(base, tmp_path):
    rig = Rig(base, tmp_path, dtype="bfloat16")
    model = rig.worker.model
    stacks = [each for name, each in model.module.named_parameters() if ".experts." in name]
    assert len(stacks) == 8 and all(each.untyped_storage().nbytes() == 2 for each in stacks)
    shapes, saved = {tuple(each.shape[1:]) for each in stacks}, set()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.add(tuple(each.shape)) or each, lambda each: each):
        rig.do(train(rig.tenant(expert_layout="shared_outer")[0], [7]))
    assert saved and not saved & (shapes | {shape[::-1] for shape in shapes})
    settings = launch_for(base, tmp_path, dtype="bfloat16").settings
    others = sum(2 * each.numel() for each in model.module.parameters() if each not in model.emptied)
    assert 0 < weight_bytes(settings, Device(settings)) - others < sum(2 * each.numel() for each in stacks) * 0.7


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
@pytest.mark.parametrize("layout", ["shared_outer", "per_expert"])
def test_bfloat16_stays_near_float32(base, device, layout, tmp_path):
    on_gpu = {"device": device, "memory_fraction": 0.05} if device == "cuda" else {}
    rig = Rig(base, tmp_path, dtype="bfloat16", **on_gpu)
    tenant = rig.tenant(expert_layout=layout)
    batch, request = train(tenant[0], [70, 66]), sample(rig.publish(*tenant), 30, num_samples=4)
    oracle = oracle_of(rig, tenant)
    scored, sampled = rig.run(batch, request)
    # A token that bfloat16 sends to another expert is far off, so this compares medians.
    assert np.median(np.abs(scored.logprobs - np.asarray(backpropagate(oracle, batch)))) < 0.1
    expected = np.concatenate([completion_logprobs(oracle, request.prompt, each) for each in sampled.completions])
    assert np.median(np.abs(np.concatenate([each.logprobs for each in sampled.completions]) - expected)) < 0.1


def test_full_fine_tuning_needs_float32(base, tmp_path):
    [outcome] = Rig(base, tmp_path, dtype="bfloat16").run(Attach("full", AdapterSpec(0, 0)))
    assert "full fine-tuning of inkling2_loop_text needs a server with --dtype float32" in str(outcome)
    rig, batch = Rig(base, tmp_path), train("full", [21])
    scored, oracle = rig.do(Attach("full", AdapterSpec(0, 0)), batch), in_float32(base)
    np.testing.assert_allclose(scored.logprobs, backpropagate(oracle, batch), atol=2e-4)
    name = "layers.1.mlp.experts.down_proj"
    [gradient] = [each for own, each in rig.gradients("full").items() if own.endswith(name)]
    torch.testing.assert_close(gradient, oracle.get_decoder().get_parameter(name).grad, atol=1e-4, rtol=1e-3)


def test_a_run_from_release_0_2_starts_from_the_same_weights_and_keeps_all_its_linear_layers(tmp_path):
    """That release served the model if it was saved for text alone. It gave the numbers below."""
    skeleton = Skeleton(str(tiny.save_tiny_model(tmp_path, "inkling2_loop_text", **TEXT)))
    tensors = {name: each for name, each in skeleton.initial(AdapterSpec(2, 7)).items() if "lora_A" in name}
    assert "base_model.model.model.layers.1.self_attn.sink_proj.lora_A.weight" in tensors
    digest = hashlib.sha256(b"".join(name.encode() + tensors[name].numpy().tobytes() for name in sorted(tensors)))
    assert (len(tensors), digest.hexdigest()[:16]) == (65, "e92098f7689a0175")


def test_the_vocabulary_is_that_of_the_output_layer(base):
    info = read_model_info(Config(base_model=str(base)))
    assert (info.vocab_size, info.expert_layout, info.vision) == (tiny.VOCAB_SIZE, "shared_outer", None)
    assert not Family.of(str(base)).may_be_tied


def test_before_a_download_only_the_experts_count_as_quantized_and_each_in_its_own_format(base):
    quantization = read_quantization(str(base), None, json.loads((base / "config.json").read_text()))
    names = ("0.self_attn.o_proj.weight", "0.mlp.experts.down_proj", "3.mlp.experts.gate_up_proj")
    assert [estimated_bits(f"model.layers.{name}", quantization) for name in names] == [None, 4.5, 8.25]


def test_adapters_have_the_cookbooks_sizes(tmp_path):
    """The cookbook's count for the output layer includes its 966 rows of padding."""
    tiny.config_for("inkling2_loop").save_pretrained(tmp_path)
    skeleton = Skeleton(str(tmp_path))
    specs = (AdapterSpec(1, 0, *(at == own for at in range(3)), "shared_outer") for own in range(3))
    counts = [sum(shape.numel() for shape in skeleton.shapes(spec).values()) for spec in specs]
    assert counts == [611_328, 10_782_720, 203_328 - 966]


def test_an_adapter_is_imported_exported_and_merged(base, tmp_path, capsys):
    torch.manual_seed(0)
    shapes = Skeleton(str(base)).shapes(AdapterSpec(2, 0, expert_layout="shared_outer"))
    save_adapter(
        tmp_path / "adapter", {name: 0.03 * torch.randn(shape) for name, shape in shapes.items()}, r=2, lora_alpha=32
    )
    expected = logprobs_of(with_adapter(base, tmp_path / "adapter"))
    assert (expected - logprobs_of(published(base))).abs().max() > 0.1
    place = ["--data-dir", str(tmp_path / "data"), "--base-model", str(base)]
    main(["import", str(tmp_path / "adapter"), *place])
    export = ["export", capsys.readouterr().out.strip(), "--no-compare", *place]
    main([*export, str(tmp_path / "peft")])
    main([*export, str(tmp_path / "merged"), "--merge", "--dtype", "float32"])

    torch.testing.assert_close(peft_logprobs(base, tmp_path / "peft"), expected, **CLOSE)
    torch.testing.assert_close(logprobs_of(published(tmp_path / "merged")), expected, **CLOSE)
    assert not (tmp_path / "merged" / "hf_quant_config.json").exists()
    assert "quantization_config" not in json.loads((tmp_path / "merged" / "config.json").read_text())
