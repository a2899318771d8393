"""Run by vLLM's Python. Writes the updates that vLLM's own loader makes of an adapter on Nemotron's four experts.

vLLM runs adapters on experts only on a GPU, so its manager is given the little that it would learn from the model.
"""

import os
import sys

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}

import torch
from safetensors.torch import save_file
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.peft_helper import PEFTHelper

folder, holder, output = sys.argv[1:]
parts = [f"{expert}.{part}" for expert in range(4) for part in ("up_proj", "down_proj")]
expected = {f"experts.{part}" for part in parts} | {"lm_head"}
expected |= {f"{name}_proj" for name in ("q", "k", "v", "o", "in", "out", "up", "down")}
helper = PEFTHelper.from_local_dir(folder, None)
adapter = LoRAModel.from_local_checkpoint(folder, expected, helper, lora_model_id=1, device="cpu", dtype=torch.float32)

manager = LoRAModelManager.__new__(LoRAModelManager)
manager.modules, manager.packed_modules = {}, {holder: [f"{holder}.{part}" for part in parts]}
manager.is_pooling_model, manager._enable_moe_shared_loras, manager._is_non_gated_moe = False, False, True
manager._create_merged_loras_inplace(adapter)

packed = adapter.loras[holder]
save_file({name: packed.lora_b[index] @ packed.lora_a[index] for index, name in enumerate(["w1", "w2"])}, output)
