"""Reads the base model with transformers, and puts it on the device.

Whatever the checkpoint's quantization, the model has ordinary weights. Each tensor goes from its memory-mapped file to
the device, and is dequantized or stacked there.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from engine.base_model.families import family_of
from engine.base_model.files import CONFIG_FILE, check_quantization, fingerprint
from engine.base_model.tokenizer import read_tokenizer
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker.device import Device
from engine.worker.model.layer_stream import LayerStream
from engine.worker.model.random_weights import randomize
from engine.worker.model.refusals import check_loading_report, check_text_config, refusing_on_failure
from engine.worker.model.stored import HIDE_STACKED_SCALES, StoredTensors, local_weight_files


def load_skeleton(settings: WorkerSettings, device: Device) -> tuple[Any, Any]:
    """Returns the model with its shapes but no weights, and its config as published."""
    config = _read_config(settings)
    return text_model(config, dtype=device.dtype), config


def text_model(config: Any, **options: Any) -> Any:
    """Returns the language model on the meta device, without any vision tower. `options` go to `from_config`."""
    with torch.device("meta"), refusing_on_failure(config.model_type, "as transformers builds it"):
        return _without_tower(_auto_class(config).from_config(config, trust_remote_code=False, **options))


def load_model(
    settings: WorkerSettings,
    device: Device,
    convert_layer: Callable[[int, nn.Module], None] | None = None,
) -> Any:
    """Returns transformers' model, with frozen weights on the device.

    `convert_layer(index, layer)` may change each decoder layer in place once it is on the device. It is called in
    order, and before the next layer is read, so the unconverted model never has to fit.
    """
    config = _read_config(settings)
    # The files are opened late, because those of a Hub model only arrive while transformers loads it.
    stored = cache(lambda: StoredTensors(settings))

    def finish(index: int, layer: nn.Module) -> None:
        _cast_dequantized(layer, config, device.dtype)
        if _is_fp8(config) and not settings.random_weights:
            stored().scale_stacked_experts(index, layer)
        if convert_layer:
            convert_layer(index, layer.requires_grad_(False))

    stream = LayerStream(finish)
    if settings.random_weights:
        model = text_model(config, dtype=device.dtype)
        randomize(model, device.where, stream)
    elif convert_layer:
        with stream.watching(), _reserving_only_what_fits(settings):
            model = _read_weights(settings, config, device.dtype, device.where)
    else:
        model = _read_weights(settings, config, device.dtype, device.where)
    _cast_dequantized(model, config, device.dtype)
    stream.close(model)
    # This gives back the room that transformers reserves for the whole unconverted model.
    torch.cuda.empty_cache()
    return model.eval().requires_grad_(False)


def check_weights(settings: WorkerSettings, dtype: torch.dtype) -> None:
    """Refuses the files that `load_model` would refuse, by loading them to the meta device, which reads no values."""
    with without_warnings():
        _read_weights(settings, _read_config(settings), dtype, torch.device("meta"))


def random_model(config: Any, where: torch.device, **options: Any) -> Any:
    """Returns a model with the random weights that `load_model` makes, for the benchmark's baselines.

    `options` go to `from_config`.
    """
    model = text_model(config, **options)
    stream = LayerStream(lambda index, layer: None)
    randomize(model, where, stream)
    stream.close(model)
    return model


def load_tokenizer(settings: WorkerSettings) -> Any | None:
    """Returns the tokenizer, or None if there is none. Only stop strings need it, so the model can still serve."""
    try:
        return read_tokenizer(settings.base_model, settings.revision)
    except (OSError, ValueError, TypeError, ImportError):
        # Some classes of tokenizer raise the last two for a missing file or library.
        return None


@contextmanager
def without_warnings() -> Iterator[None]:
    """Holds back transformers' warnings, for calls in which they would mislead."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _read_config(settings: WorkerSettings) -> Any:
    with refusing_on_failure(settings.base_model, f"as transformers reads its {CONFIG_FILE}"):
        config = AutoConfig.from_pretrained(settings.base_model, revision=settings.revision, trust_remote_code=False)
        text_config = config.get_text_config()
    check_text_config(text_config)
    if not settings.random_weights and StoredTensors(settings).has_own_head():
        # transformers does not tie them either when the stored weights differ.
        config.tie_word_embeddings = text_config.tie_word_embeddings = False
    quantization = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
    if quantization and not settings.random_weights:
        check_quantization(settings.base_model, quantization)
        # Otherwise transformers would keep it quantized on a GPU, in layers of its own that cannot be adapted.
        config.quantization_config = text_config.quantization_config = quantization | {"dequantize": True}
    if getattr(text_config, "attn_logit_softcapping", None):
        # transformers 5.17 would choose SDPA, which leaves the soft cap out.
        config._attn_implementation = "eager"
    return config


def _is_fp8(config: Any) -> bool:
    return bool(_quantization(config).get("quant_method") == "fp8")


def _quantization(config: Any) -> dict[str, Any]:
    """Returns the config's quantization settings, which transformers may have turned into an object."""
    return dict(getattr(config, "quantization_config", None) or {})


def _auto_class(config: Any) -> Any:
    if not getattr(config, "is_encoder_decoder", False):
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not _always_has_tower(config):
            return AutoModelForCausalLM
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise StartupError(f"{config.model_type} is not supported: it is not a causal language model")


def _always_has_tower(config: Any) -> bool:
    """Returns whether transformers can build this checkpoint's language model only together with its vision tower."""
    family = family_of(config.model_type)
    return config.model_type == family.multimodal_type and not family.has_text_class


def _without_tower(model: Any) -> Any:
    """Returns the model without its vision tower. No run trains or stores that, so it is loaded separately."""
    if _always_has_tower(model.config):
        del model.model.visual
    return model


def _read_weights(settings: WorkerSettings, config: Any, dtype: torch.dtype, where: torch.device) -> Any:
    folder = Path(settings.base_model)
    if settings.fingerprint and fingerprint(folder) not in (None, settings.fingerprint):
        raise StartupError(f"the weights in {folder} have changed since the server started: put the old ones back")
    if folder.is_dir() and not local_weight_files(settings):
        raise StartupError(f"{folder} holds no weights: it has neither model.safetensors nor an index of shards")
    is_fp8 = _is_fp8(config)
    with refusing_on_failure(f"the checkpoint in {settings.base_model}", "as transformers reads its weights"):
        model, report = _auto_class(config).from_pretrained(
            settings.base_model,
            revision=settings.revision,
            config=config,
            dtype=dtype,
            device_map={"": where},
            key_mapping=HIDE_STACKED_SCALES if is_fp8 else None,
            use_kernels=False,
            trust_remote_code=False,
            # `check_loading_report` refuses these, and names them.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    check_loading_report(settings.base_model, config.get_text_config(), report)
    if is_fp8:
        StoredTensors(settings).check_fp8(_quantization(config).get("weight_block_size"))
    return _without_tower(model)


def _reserving_only_what_fits(settings: WorkerSettings) -> AbstractContextManager[object]:
    """Keeps transformers from reserving the whole unconverted model on the GPU, if the converted one is smaller.

    That reservation speeds loading up, but may be over the allocator's cap, and transformers has no switch for it.
    """
    if settings.quantize or settings.tensor_parallel_size > 1:
        return patch("transformers.modeling_utils.caching_allocator_warmup", lambda *_, **__: None)
    return nullcontext()


def _cast_dequantized(module: nn.Module, config: Any, dtype: torch.dtype) -> None:
    """Casts a quantized checkpoint's weights to `dtype`.

    transformers 5.17 leaves some of them in their stored type, and dequantizes MXFP4 to bfloat16.
    """
    if getattr(config, "quantization_config", None):
        for parameter in module.parameters():
            parameter.data = parameter.data.to(dtype)
