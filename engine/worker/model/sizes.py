"""Works out how much memory the base model's weights take, and which settings would make them fit."""

from copy import copy
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from engine.base_model.families import family_of
from engine.records.errors import StartupError
from engine.records.launch import DEFAULT_RAM_SHARE, WorkerSettings
from engine.system.host import memory_bytes
from engine.worker.device import Device
from engine.worker.kernels.quantized import scratch_shape
from engine.worker.layers.head import vocabulary_pieces
from engine.worker.model.backends import keeps_quantized, why_not_native
from engine.worker.model.layer_stream import decoder_layers
from engine.worker.model.loading import kept_quantized, load_skeleton
from engine.worker.model.mtp_weights import MtpModule, head_skeleton, quantized_in_head
from engine.worker.model.ngram_tables import ngram_tables
from engine.worker.model.quantized_parameters import estimated_bits
from engine.worker.model.stored import local_weight_files, quantization_of
from engine.worker.model.vision import tower_bytes

# A CPU keeps a second copy of the weights only if they take more than these bytes, and less than this share of the
# worker's memory.
_LEAST_PACKED_BYTES = 1 << 24
_PACKED_SHARE = 0.2
# One weight takes this many bytes, with its share of the scales and the padding.
_NVFP4_BYTES = 0.567
_MXFP4_BYTES = 0.55
# A block's other linear layers read the same input, and are fused.
_LAST_LINEARS = ("o_proj", "out_proj", "down_proj")


def weight_bytes(settings: WorkerSettings, device: Device) -> int:
    """Returns what the weights take on each device. It is known before anything large is read."""
    skeleton, config = load_skeleton(settings, device)
    return _weight_bytes(skeleton, config, settings, device)


def packs_weights(skeleton: Any, settings: WorkerSettings, device: Device) -> bool:
    """Returns whether a CPU keeps a second copy of the weights, in the layout that decodes fastest."""
    size_bytes = sum(parameter.nbytes for parameter in skeleton.parameters())
    is_plain_float32 = not device.is_gpu and device.dtype == torch.float32 and not settings.quantize
    usable_bytes = memory_bytes() * (settings.memory_fraction or DEFAULT_RAM_SHARE)
    most_bytes = usable_bytes * _PACKED_SHARE / settings.trainer_replicas
    return is_plain_float32 and _LEAST_PACKED_BYTES < size_bytes < most_bytes


def is_tied(model: Any) -> bool:
    """Returns whether the model's output layer is its embeddings."""
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def flags_that_fit(settings: WorkerSettings, device: Device, most_bytes: float) -> list[str]:
    """Returns each shortest set of flags that the model supports and that brings its weights within `most_bytes`."""
    skeleton, config = load_skeleton(settings, device)
    text = config.get_text_config()
    formats: list[str] = []
    splits: list[int] = []
    if not why_not_native(text):
        if device.has_fp8:
            formats.append("fp8")
        if _experts(decoder_layers(skeleton)):
            formats.append("mxfp4")
        formats.append("nvfp4")
        # On a CPU, the shards would only divide the same memory.
        splits = [ranks for ranks in (2, 4, 8) if device.is_gpu and _divides_heads(text, ranks)]
        if family_of(text.model_type).layer == "gated_streams":
            splits = []
    found: dict[frozenset[str], str] = {}
    for dtype, quantize, ranks in product([None, "bfloat16"], [None, *formats], [None, *splits]):
        given = {"dtype": dtype, "quantize": quantize, "tensor_parallel_size": ranks}
        changes = {key: value for key, value in given.items() if value}
        changed = copy(device)
        changed.dtype = torch.bfloat16 if dtype else device.dtype
        if changes and _weight_bytes(skeleton, config, settings.model_copy(update=changes), changed) <= most_bytes:
            flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in changes.items())
            found.setdefault(frozenset(changes), flags)
    # A flag that changes nothing is in no shortest set, since the set fits without it too.
    return [flags for keys, flags in found.items() if not any(other < keys for other in found)]


def stored_bytes(skeleton: Any, head: MtpModule | None, settings: WorkerSettings) -> dict[Tensor, int]:
    """Returns the size of each parameter of the skeleton, and of its MTP head, that stays as its checkpoint has it.

    The files' headers tell that exactly. Without the files, it is estimated from the config.
    """
    quantization = quantization_of(settings)
    if not quantization or not keeps_quantized(skeleton.config.get_text_config()):
        return {}
    sizes: dict[Tensor, int] = {}
    if local_weight_files(settings):
        sizes = {
            skeleton.get_parameter(name): own.like.nbytes for name, own in kept_quantized(skeleton, settings).items()
        }
        if head:
            sizes |= {
                head.get_parameter(name): own.like.nbytes for name, own in quantized_in_head(head, settings).items()
            }
    else:
        for name, parameter in skeleton.named_parameters():
            if bits := estimated_bits(name, quantization):
                sizes[parameter] = int(parameter.numel() * bits / 8)
    # `--quantize` rounds again what is stored in 8 bits, but never what is stored in 4.
    rounded = set(_experts(skeleton) + _experts(head or nn.Module())) if settings.quantize == "mxfp4" else sizes
    in_8_bits = {each for each in sizes if sizes[each] >= each.numel()} if settings.quantize else set()
    return {each: size for each, size in sizes.items() if not (each in rounded and each in in_8_bits)}


def _weight_bytes(skeleton: Any, config: Any, settings: WorkerSettings, device: Device) -> int:
    size = device.dtype.itemsize * (2 if packs_weights(skeleton, settings, device) else 1)
    head = head_skeleton(skeleton, settings)
    layers = nn.ModuleList([*decoder_layers(skeleton), *(head.layers if head else ())])
    total = sum(parameter.numel() for parameter in nn.ModuleList([skeleton, head] if head else [skeleton]).parameters())
    # These are never quantized.
    auxiliary = family_of(config.model_type).auxiliary_modules
    plain = {parameter for name, parameter in layers.named_parameters() if auxiliary.intersection(name.split("."))}
    matrices = sum(each.numel() for each in layers.parameters() if each.dim() > 1 and each not in plain)
    if device.is_gpu:
        total -= sum(table.weight.numel() for table in ngram_tables(layers))
    if device.has_kernels:
        # The kernels of gated streams keep a second copy of their first matmul.
        total += sum(each.numel() for name, each in layers.named_parameters() if ".input_mix_weight_down." in name)
    ranks = settings.tensor_parallel_size
    stored = stored_bytes(skeleton, head, settings)
    held = sum(
        parameter.numel() / _divisor(name, config.get_text_config(), ranks)
        for name, parameter in layers.named_parameters()
        if parameter.dim() > 1 and parameter not in stored and parameter not in plain
    )
    matrix_bytes = held * {"fp8": 1, "nvfp4": _NVFP4_BYTES}.get(settings.quantize or "", size)
    matrix_bytes += sum(
        stored[parameter] / _divisor(name, config.get_text_config(), ranks)
        for name, parameter in layers.named_parameters()
        if parameter in stored
    )
    if settings.quantize == "mxfp4":
        if not _experts(layers):
            raise StartupError("--quantize mxfp4 is for experts, and this model has none: leave it out")
        matrix_bytes += (
            sum(each.numel() for each in _experts(layers) if each not in stored) * (_MXFP4_BYTES - size) / ranks
        )
    if device.has_kernels:
        rounded = {"nvfp4": layers.parameters(), "mxfp4": _experts(layers)}.get(settings.quantize or "", ())
        matrix_bytes += size * _scratch_weights(layers, {*stored, *rounded} - plain, ranks)
    others_bytes = (total - matrices) * size
    if not is_tied(skeleton):
        output = skeleton.get_output_embeddings().weight
        others_bytes -= (output.numel() - output.numel() // vocabulary_pieces(len(output), ranks)) * size
    return tower_bytes(settings, config, device) + int(others_bytes + matrix_bytes)


def _scratch_weights(layers: nn.Module, quantized: set[Tensor], ranks: int) -> int:
    """Returns how many weights the kernels unpack at once: the largest fused matrix, or some of a stack's experts."""
    sizes = [0]
    for module in layers.modules():
        linears = {name: child.weight for name, child in module.named_children() if isinstance(child, nn.Linear)}
        if not quantized.isdisjoint(linears.values()):
            fused = [weight.numel() for name, weight in linears.items() if name not in _LAST_LINEARS]
            sizes += [sum(fused) // ranks, max(weight.numel() for weight in linears.values()) // ranks]
    for stack in quantized.intersection(_experts(layers)):
        sizes.append(scratch_shape(stack[: max(1, len(stack) // ranks)].shape).numel())
    return max(sizes)


def _divisor(name: str, config: Any, ranks: int) -> float:
    """Returns how many times smaller one rank's share of a layer's matrix is than the whole."""
    match name.split(".")[-2] if ranks > 1 else None:
        case "k_proj" | "v_proj":
            return min(ranks, _kv_heads(config)[min(int(name.partition(".")[0]), config.num_hidden_layers - 1)])
        case "in_proj":
            return int(min(ranks, config.n_groups))
        case "in_proj_qkv":
            keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
            values = config.linear_num_value_heads * config.linear_value_head_dim
            return float((keys + values) / (keys / min(ranks, config.linear_num_key_heads) + values / ranks))
        case "gate" | "router" | "shared_expert_gate" | "fc1_latent_proj" | "conv1d":
            return 1
    return ranks


def _divides_heads(config: Any, ranks: int) -> bool:
    """Returns whether so many ranks can split the attention heads, and can split or repeat the key-value heads."""
    takes_kv_heads = all(count % ranks == 0 or ranks % count == 0 for count in _kv_heads(config))
    return bool(config.num_attention_heads % ranks == 0 and takes_kv_heads)


def _kv_heads(config: Any) -> list[int]:
    """Returns each layer's number of key-value heads. Gemma 4's global layers have fewer than its others."""
    return [layer.num_key_value_heads for layer in config.per_layer_config]


def _experts(layers: nn.Module) -> list[Tensor]:
    """Returns the stacks of experts' matrices."""
    return [parameter for name, parameter in layers.named_parameters() if ".experts." in name and parameter.dim() == 3]
