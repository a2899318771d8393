"""PEFT and transformers, as the judges of what an adapter computes."""

import json
import re

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.worker.oracle import ADAPTING_OUT_PROJ

TOKENS = [5, 17, 200, 3, 99, 42, 7, 150, 61]
CLOSE = {"atol": 1e-4, "rtol": 0}


def logprobs_of(model):
    tokens = torch.tensor([TOKENS]) % model.config.get_text_config().vocab_size
    with torch.no_grad():
        return model(tokens[:, :-1]).logits[0].float().log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]


def published(folder):
    """The model in the class that it is published as."""
    has_tower = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    auto_class = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32)


@ADAPTING_OUT_PROJ
def peft_logprobs(base, adapter, load=published):
    return logprobs_of(PeftModel.from_pretrained(load(base), adapter))


def save_peft_adapter(base, folder, load=published, **options):
    """An adapter with random matrices, as PEFT saves it. Returns PEFT's logprobs for `TOKENS`."""
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options)
    model = get_peft_model(load(base), config).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name and "visual" not in name:
            torch.nn.init.normal_(weight, std=0.05)
    model.save_pretrained(folder)
    return logprobs_of(model)


def save_hosted_adapter(base, folder, *, shared=True, split_qkv=True, unembed=True, rank=4):
    """Random matrices in hosted Tinker's layout. Returns the logprobs of a model that has their products added."""
    torch.manual_seed(2)
    model, tensors = published(base).requires_grad_(False), {}
    config = model.config.get_text_config()
    is_gpt_oss = config.model_type == "gpt_oss"

    def adapt(name, weight, shared_side=None):
        """`weight` is a view, [outputs, inputs] after any dimension of experts."""
        *experts, outputs, inputs = weight.shape
        in_a, in_b = ([1] if shared and shared_side == side else experts for side in "AB")
        a, b = 0.1 * torch.randn(*in_a, rank, inputs), 0.02 * torch.randn(*in_b, outputs, rank)
        name = name.replace("language_model.", "").replace("self_attn", "attn" if is_gpt_oss else "self_attn")
        tensors.update({f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b})
        weight += b @ a * 32 / rank

    for name, module in model.named_modules():
        if split_qkv and re.search(r"_hyper_connection\.|\.(ple|indexer)\.", name):
            continue  # Hosted Tinker leaves these frozen. Without `split_qkv`, the adapter is another trainer's.
        if name.endswith(".experts") and not module.has_gate:
            adapt(f"{name}.w1", module.up_proj, "A")
            adapt(f"{name}.w2", module.down_proj, "B")
            tensors |= {f"base_model.model.{name}.w3.lora_{side}.weight": torch.zeros(0) for side in "AB"}
        elif name.endswith("mixer.in_proj") and split_qkv:
            inner = config.mamba_num_heads * config.mamba_head_dim
            for part, weight in zip(("gate", "x"), module.weight[: 2 * inner].chunk(2), strict=True):
                adapt(name.replace("in_proj", f"{part}_proj"), weight)
        elif name.endswith(".experts"):
            gate_up, down = (each.mT if is_gpt_oss else each for each in (module.gate_up_proj, module.down_proj))
            gate, up = (gate_up[:, ::2], gate_up[:, 1::2]) if is_gpt_oss else gate_up.chunk(2, dim=1)
            for part, weight, side in (("w1", gate, "A"), ("w3", up, "A"), ("w2", down, "B")):
                adapt(f"{name}.{part}", weight, side)
        elif name.endswith("in_proj_qkv") and split_qkv:
            keys = config.linear_num_key_heads * config.linear_key_head_dim
            for part, weight in zip("qkv", module.weight.tensor_split([keys, 2 * keys]), strict=True):
                adapt(name.removesuffix("qkv") + part, weight)
        elif ".layers." in name and name.endswith(("_proj", "in_proj_z", "in_proj_qkv")) and hasattr(module, "weight"):
            adapt(name, module.weight)
    if unembed:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
        adapt("model.unembed_tokens", model.lm_head.weight)
    save_adapter(folder, tensors, r=rank, lora_alpha=32, target_modules="all-linear")
    return logprobs_of(model)


def save_adapter(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors"
    )
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
