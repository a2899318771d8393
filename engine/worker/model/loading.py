"""Reads the base model with transformers, and puts it on the device.

Whatever the checkpoint's quantization, the model has ordinary weights. Each tensor goes from its memory-mapped file to
the device, and is dequantized or stacked there.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from engine.checkpoint_files import check_quantization, fingerprint
from engine.host import memory_bytes
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker.device import Device
from engine.worker.model.layer_stream import LayerStream, decoder_layers
from engine.worker.model.random_weights import randomize
from engine.worker.model.vision import tower_bytes

_LEAST_PACKED_BYTES = 1 << 24
_PACKED_SHARE = 0.2  # of the memory that the worker may use
_MXFP4_BYTES = 0.55  # of a weight, with its share of the scales and the padding
_WITHOUT_TEXT_CLASS = ("qwen3_vl", "qwen3_vl_moe")  # transformers has only the class with the tower


def weight_bytes(settings: WorkerSettings, device: Device) -> int:
    """On each device, known before anything large is read."""
    (skeleton, config), size = load_skeleton(settings, device), device.dtype.itemsize
    total = sum(parameter.numel() for parameter in skeleton.parameters())
    size *= 2 if packs_weights(skeleton, settings, device) else 1
    matrices = sum(parameter.numel() for parameter in decoder_layers(skeleton).parameters() if parameter.dim() > 1)
    matrix_bytes = matrices * (1 if settings.quantize == "fp8" else size)
    if settings.quantize == "mxfp4":
        if not (counts := _expert_sizes(skeleton)):
            raise StartupError("--quantize mxfp4 is for experts, and this model has none: use --quantize fp8")
        # A backward pass unpacks one at a time, in a graph and outside one.
        matrix_bytes += int(sum(counts) * (_MXFP4_BYTES - size)) + 2 * max(counts) * size
    others_bytes = (total - matrices) * size
    return tower_bytes(settings, config, device) + int(others_bytes + matrix_bytes // settings.tensor_parallel_size)


def packs_weights(skeleton: Any, settings: WorkerSettings, device: Device) -> bool:
    """Whether a CPU keeps a second copy of the weights, in the layout that decodes fastest."""
    size_bytes = sum(parameter.nbytes for parameter in skeleton.parameters())
    is_plain_float32 = not device.is_gpu and device.dtype == torch.float32 and not settings.quantize
    most_bytes = memory_bytes() * (settings.memory_fraction or 0.5) * _PACKED_SHARE / settings.trainer_replicas
    return is_plain_float32 and _LEAST_PACKED_BYTES < size_bytes < most_bytes


def load_skeleton(settings: WorkerSettings, device: Device) -> tuple[Any, Any]:
    """The model's shapes without its weights, and its config as published."""
    config = _read_config(settings)
    return text_model(config, dtype=device.dtype), config


def text_model(config: Any, **options: Any) -> Any:
    """On the meta device, without any vision tower. `options` go to `from_config`."""
    with torch.device("meta"):
        return _without_tower(_auto_class(config).from_config(config, **options))


def load_model(
    settings: WorkerSettings,
    device: Device,
    convert_layer: Callable[[int, nn.Module], None] | None = None,
) -> Any:
    """`convert_layer(index, layer)` may change each decoder layer in place, once it is on the device.

    It is called before the next layer is read, so the unconverted model never has to fit.
    """
    config = _read_config(settings)

    def finish(index: int, layer: nn.Module) -> None:
        _cast_dequantized(layer, config, device.dtype)
        if convert_layer:
            convert_layer(index, layer.requires_grad_(False))

    stream = LayerStream(finish)
    if settings.random_weights:
        model = text_model(config, dtype=device.dtype)
        randomize(model, device.where, stream)
    elif convert_layer:
        with stream.watching(), _reserving_only_what_fits(settings):
            model = _read_weights(settings, config, device)
    else:
        model = _read_weights(settings, config, device)
    _cast_dequantized(model, config, device.dtype)
    stream.close(model)
    torch.cuda.empty_cache()  # transformers reserves room for the whole unconverted model
    return model.eval().requires_grad_(False)


def random_model(config: Any, where: torch.device, **options: Any) -> Any:
    """The weights that `load_model` makes up, for the benchmark's baselines. `options` go to `from_config`."""
    model = text_model(config, **options)
    stream = LayerStream(lambda index, layer: None)
    randomize(model, where, stream)
    stream.close(model)
    return model


def load_tokenizer(settings: WorkerSettings) -> Any | None:
    """Only stop strings need it, so a model without one still serves."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(settings.base_model, revision=settings.revision)
    except (OSError, ValueError):
        return None
    # Where the files are missing, some classes make up a vocabulary of their special tokens alone.
    ordinary = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    return tokenizer if any(token.isalnum() for token in ordinary) else None


def _expert_sizes(skeleton: Any) -> list[int]:
    """Of each stack of matrices."""
    parameters = decoder_layers(skeleton).named_parameters()
    return [parameter.numel() for name, parameter in parameters if ".experts." in name and parameter.dim() == 3]


def _read_config(settings: WorkerSettings) -> Any:
    config = AutoConfig.from_pretrained(settings.base_model, revision=settings.revision)
    text_config = config.get_text_config()
    quantization = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
    if quantization and not settings.random_weights:
        check_quantization(settings.base_model, quantization)
        # Otherwise transformers would keep it quantized on a GPU, in layers of its own that cannot be adapted.
        config.quantization_config = text_config.quantization_config = quantization | {"dequantize": True}
    if getattr(text_config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # transformers 5.17 would take SDPA, which leaves the cap out
    return config


def _auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if config.model_type in _WITHOUT_TEXT_CLASS else AutoModelForCausalLM


def _without_tower(model: Any) -> Any:
    """No run trains or stores it, so it is loaded by itself."""
    if model.config.model_type in _WITHOUT_TEXT_CLASS:
        del model.model.visual
    return model


def _read_weights(settings: WorkerSettings, config: Any, device: Device) -> Any:
    folder = Path(settings.base_model)
    if settings.fingerprint and fingerprint(folder) not in (None, settings.fingerprint):
        raise StartupError(f"the weights in {folder} have changed since the server started: put the old ones back")
    model, report = _auto_class(config).from_pretrained(
        settings.base_model,
        revision=settings.revision,
        config=config,
        dtype=device.dtype,
        device_map={"": device.where},
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise StartupError(f"{settings.base_model} lacks {len(missing)} of its weights, such as {missing[0]}")
    # Weights that were read without their scales would be nonsense.
    if scales := sorted(name for name in report["unexpected_keys"] if name.endswith(("_scale", "_scale_inv"))):
        raise StartupError(f"{settings.base_model} has scales that its config does not explain, such as {scales[0]}")
    return _without_tower(model)


def _reserving_only_what_fits(settings: WorkerSettings) -> AbstractContextManager[object]:
    """Keeps transformers from reserving the whole unconverted model on the GPU, if the converted one is smaller.

    That reservation speeds loading up, but may be over the allocator's cap, and transformers has no switch for it.
    """
    if settings.quantize or settings.tensor_parallel_size > 1:
        return patch("transformers.modeling_utils.caching_allocator_warmup", lambda *_, **__: None)
    return nullcontext()


def _cast_dequantized(module: nn.Module, config: Any, dtype: torch.dtype) -> None:
    """transformers 5.17 leaves parts of a quantized checkpoint in their stored type, and MXFP4 in bfloat16."""
    if getattr(config, "quantization_config", None):
        for parameter in module.parameters():
            parameter.data = parameter.data.to(dtype)
