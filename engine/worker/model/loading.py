"""Reads the base model with transformers, and puts it on the device.

Each tensor goes from its memory-mapped file to the device. transformers never learns that a checkpoint is quantized: it
is given the tensors of an unquantized one, with placeholders for the parameters that the native layers keep quantized.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import structlog
import torch
import transformers
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)

from engine.base_model.families import family_of
from engine.base_model.files import CONFIG_FILE, fingerprint, reachable_source
from engine.base_model.quantization import QUANTIZATION_KEYS
from engine.base_model.tokenizer import read_tokenizer
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker.device import Device
from engine.worker.model.backends import keeps_quantized, why_not_native
from engine.worker.model.layer_stream import LayerStream, decoder_layers
from engine.worker.model.ngram_tables import is_in_table, read_tables, with_placeholders
from engine.worker.model.quantized_parameters import QuantizedParameter, placeholder, quantized_parameters, renaming
from engine.worker.model.random_weights import randomize
from engine.worker.model.refusals import check_loading_report, check_text_config, is_needless, refusing_on_failure
from engine.worker.model.stored import StoredTensors, fetch_quantized_weights, fetch_weights, local_weight_files

log = structlog.get_logger()


@dataclass(frozen=True)
class DeferredTensor:
    """A stored tensor that is read, and dequantized if need be, when transformers indexes it as it would a slice."""

    stored: StoredTensors
    name: str
    where: torch.device
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        return self.stored.read(self.name, self.where, self.dtype)[index]


def load_skeleton(settings: WorkerSettings, device: Device) -> tuple[Any, Any]:
    """Returns the model with its shapes but no weights, and its config as published."""
    # `doctor`, which builds its model on the meta device, downloads no weights.
    if device.where.type != "meta":
        fetch_quantized_weights(settings)
    config = _read_config(settings)
    return text_model(config, dtype=device.dtype), config


def kept_quantized(skeleton: Any, settings: WorkerSettings) -> dict[str, QuantizedParameter]:
    """Returns the parameters that the model holds as its checkpoint has quantized them."""
    if not keeps_quantized(skeleton.config.get_text_config()):
        return {}
    kept = quantized_parameters(skeleton, StoredTensors.of(settings))
    if why_not_native(skeleton.config.get_text_config()):
        return {name: parameter for name, parameter in kept.items() if len(parameter.shape) == 3}
    if settings.tensor_parallel_size > 1 and any(parameter.like.order is not None for parameter in kept.values()):
        raise StartupError("--tensor-parallel-size cannot split a checkpoint in act-order (desc_act): leave it out")
    return kept


def text_model(config: Any, **options: Any) -> Any:
    """Returns the language model on the meta device, without any vision tower. `options` go to `from_config`."""
    with torch.device("meta"), refusing_on_failure(config.model_type, "as transformers builds it"):
        return _without_tower(_auto_class(config).from_config(config, trust_remote_code=False, **options))


def load_model(
    settings: WorkerSettings,
    device: Device,
    convert_layer: Callable[[int, nn.Module], None] | None = None,
    kept: Mapping[str, QuantizedParameter] = {},
) -> Any:
    """Returns transformers' model, with frozen weights on the device.

    `convert_layer(index, layer)` may change each decoder layer in place once it is on the device. It is called in
    order, and before the next layer is read, so the unconverted model never has to fit.

    The parameters in `kept` are left as placeholders, and any other quantized weight is dequantized.
    """
    fetch_quantized_weights(settings)
    config = _read_config(settings)
    if reads_tables := _has_ngram_tables(config) and not settings.random_weights:
        fetch_weights(settings)
        stored = StoredTensors.of(settings)

    def finish(index: int, layer: nn.Module) -> None:
        if reads_tables:
            read_tables(layer, index, stored)
        if convert_layer:
            convert_layer(index, layer.requires_grad_(False))

    stream = LayerStream(finish)
    if settings.random_weights:
        model = text_model(config, dtype=device.dtype)
        randomize(model, device.where, stream)
    else:
        watching = stream.watching() if convert_layer else nullcontext()
        with watching, _reserving_only_what_fits(settings, takes_less=bool(kept) or reads_tables):
            model = _read_weights(settings, config, device.dtype, device.where, kept)
    stream.close(model)
    # This gives back the room that transformers reserves for the whole unconverted model.
    torch.cuda.empty_cache()
    return model.eval().requires_grad_(False)


def check_weights(settings: WorkerSettings, dtype: torch.dtype) -> None:
    """Refuses the files that `load_model` would refuse, by loading them to the meta device, which reads no values."""
    with without_warnings():
        config = _read_config(settings)
        _read_weights(settings, config, dtype, torch.device("meta"), kept_quantized(text_model(config), settings))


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
    """Returns the tokenizer, or None if there is none. Only stop strings and grammars need it."""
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
    if StoredTensors.of(settings).has_own_head():
        # transformers does not tie them either when the stored weights differ.
        config.tie_word_embeddings = text_config.tie_word_embeddings = False
    # transformers would build quantized layers of its own, which need other libraries and cannot be adapted.
    for key in QUANTIZATION_KEYS:
        vars(config).pop(key, None)
        vars(text_config).pop(key, None)
    if getattr(text_config, "attn_logit_softcapping", None):
        # transformers 5.17 would choose SDPA, which leaves the soft cap out.
        config._attn_implementation = "eager"
    return config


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


def _has_ngram_tables(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "ple_layer_ids", None))


def _without_tower(model: Any) -> Any:
    """Returns the model without its vision tower. No run trains or stores that, so it is loaded separately."""
    if _always_has_tower(model.config):
        del model.model.visual
    return model


def _read_weights(
    settings: WorkerSettings,
    config: Any,
    dtype: torch.dtype,
    where: torch.device,
    kept: Mapping[str, QuantizedParameter] = {},
) -> Any:
    folder = Path(settings.base_model)
    if settings.fingerprint and fingerprint(folder) not in (None, settings.fingerprint):
        raise StartupError(f"the weights in {folder} have changed since the server started: put the old ones back")
    if folder.is_dir() and not local_weight_files(settings):
        raise StartupError(f"{folder} holds no weights: it has neither model.safetensors nor an index of shards")
    stored = StoredTensors.of(settings)
    with refusing_on_failure(f"the checkpoint in {settings.base_model}", "as transformers reads its weights"):
        if stored.quantization or _has_ngram_tables(config):
            stored.check_codes(lambda name: not (is_needless(name, config.get_text_config()) or is_in_table(name)))
            skeleton = text_model(config)
            read = partial(
                type(skeleton).from_pretrained,
                None,
                config=skeleton.config,
                state_dict=_state_dict(skeleton, stored, where, dtype, kept),
                generation_config=_generation_config(settings, config),
            )
        else:
            source = reachable_source(settings.base_model, settings.revision)
            read = partial(_auto_class(config).from_pretrained, source, revision=settings.revision, config=config)
        model, report = read(
            dtype=dtype,
            device_map={"": where},
            use_kernels=False,
            trust_remote_code=False,
            # `check_loading_report` refuses these, and names them.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    check_loading_report(settings.base_model, config.get_text_config(), report)
    return _without_tower(model)


def _state_dict(
    skeleton: Any,
    stored: StoredTensors,
    where: torch.device,
    dtype: torch.dtype,
    kept: Mapping[str, QuantizedParameter],
) -> dict[str, Any]:
    """Returns what transformers is to read in place of the files of a quantized checkpoint, or one with tables."""
    rename, known = renaming(skeleton), skeleton.state_dict()
    replaced = {matrix.name for parameter in kept.values() for row in parameter.matrices for matrix in row}
    text_config = skeleton.config.get_text_config()
    others = sorted(name for name in stored.matrices.keys() - replaced if not is_needless(name, text_config))
    if others and where.type != "meta":
        log.info("dequantizing the weights that cannot be used as stored", count=len(others), such_as=others[0])
    tensors: dict[str, Any] = {
        name: DeferredTensor(stored, name, where, dtype)
        for name in stored.files
        if name not in replaced and not (stored.is_filler_bias(name) and rename(name) not in known)
    }
    tensors = with_placeholders(tensors, decoder_layers(skeleton), where, dtype)
    return tensors | {parameter.stored_name: placeholder(parameter.shape, where, dtype) for parameter in kept.values()}


def _generation_config(settings: WorkerSettings, config: Any) -> Any:
    """Returns what transformers would read beside the weights, if it read those itself. It lists the end tokens."""
    source = reachable_source(settings.base_model, settings.revision)
    with suppress(OSError):
        return GenerationConfig.from_pretrained(source, revision=settings.revision)
    return GenerationConfig.from_model_config(config)


def _reserving_only_what_fits(settings: WorkerSettings, takes_less: bool) -> AbstractContextManager[object]:
    """Keeps transformers from reserving the whole unconverted model on the GPU, if the converted one is smaller.

    That reservation speeds loading up, but may be over the allocator's cap, and transformers has no switch for it.
    """
    if takes_less or settings.quantize or settings.tensor_parallel_size > 1:
        return patch("transformers.modeling_utils.caching_allocator_warmup", lambda *_, **__: None)
    return nullcontext()
