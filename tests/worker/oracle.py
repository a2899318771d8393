"""A checkpoint on transformers' published class, in float32, with PEFT's gradients."""

import json
from unittest.mock import patch

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

# PEFT refuses Mamba's `out_proj`, which `mamba_ssm`'s fused kernel would skip. The oracles never run that kernel.
ADAPTING_OUT_PROJ = patch("peft.tuners.tuners_utils._check_lora_target_modules_mamba", lambda *_: None)


class SharedOuter(nn.Module):
    """PEFT has no such layout, so the experts' weights are written out as W + B A."""

    def __init__(self, experts, pairs, scale):
        super().__init__()
        self.pairs, self.scale = pairs, scale
        self.is_transposed, self.is_concatenated = experts.is_transposed, experts.is_concatenated

    def forward(self, weight):
        updates = [self.scale * b @ a for a, b in self.pairs]
        update = torch.cat(updates, 1) if self.is_concatenated else torch.stack(updates, 2).flatten(1, 2)
        return weight + (update.mT if self.is_transposed else update)


def in_float32(folder, device="cpu"):
    config = AutoConfig.from_pretrained(folder)
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None  # SDPA has no cap
    auto_class = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    return auto_class.from_pretrained(
        folder, dtype=torch.float32, device_map=device, attn_implementation=attention, use_kernels=False
    )


@ADAPTING_OUT_PROJ
def with_adapter(base, folder, device="cpu"):
    model = in_float32(base, device)
    tensors = load_file(folder / "adapter_model.safetensors", device)
    shared = {name: tensor.requires_grad_() for name, tensor in tensors.items() if tensor.dim() == 3}
    if not shared:
        return PeftModel.from_pretrained(model, folder, is_trainable=True).to(device)
    described = json.loads((folder / "adapter_config.json").read_text())
    modules = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in tensors.keys() - shared}
    model = get_peft_model(model, LoraConfig(r=described["r"], lora_alpha=32, target_modules=list(modules)))
    for name, parameter in trained(model).items():
        parameter.data.copy_(tensors[name])
    for path in {name.partition(".w")[0] for name in shared}:
        experts = model.get_submodule(path)
        first = ("gate_up_proj", "13") if experts.has_gate else ("up_proj", "1")
        for parameter, parts in (first, ("down_proj", "2")):
            pairs = [[shared[f"{path}.w{part}.lora_{factor}.weight"] for factor in "AB"] for part in parts]
            parametrize.register_parametrization(experts, parameter, SharedOuter(experts, pairs, 32 / described["r"]))
    model.shared_outer = shared
    return model


def trained(oracle):
    """By the names in a checkpoint."""
    own = {name.replace(".default", ""): each for name, each in oracle.named_parameters() if each.requires_grad}
    return own | vars(oracle).get("shared_outer", {})
