"""Reads an `adapter_config.json`, and refuses by name whatever is not plain LoRA."""

import difflib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, PositiveInt, ValidationError

from engine.records.errors import UserError
from engine.records.weights import ADAPTER_CONFIG

T = TypeVar("T")

# These keys of PEFT change what the tensors mean, in ways that plain LoRA cannot represent.
_WITH_EFFECT = {"modules_to_save", "trainable_token_indices", "layer_replication", "lora_bias"}
_WITH_EFFECT |= {"alora_invocation_tokens", "enable_lora"}
# PEFT names its variants in these two ways, as in `use_dora` and `arrow_config`, so those of later releases match too.
_VARIANT = re.compile(r"use_.*|.*_config")
# These look like variants, but only shaped the training. Whether a start changed the base is in `init_lora_weights`.
_TRAINING_ONLY = re.compile(
    r"(runtime|eva|loftq|corda|astra|lora_ga|train|training|trainer|optimizer|data|dataset|model|quantization)_config"
    r"|use_(cache|gradient_checkpointing|flash_attn|flash_attention|unsloth|peft|lora|qlora|wandb|bf16|fp16|[48]bit)"
)
# Without `lora_alpha`, PEFT's default would silently stand in for the scale that one of these means.
_SCALE = re.compile(r"alpha|scal(e|ing)")
_CLASSIFYING_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_CLASSIFYING_HEADS = ("score", "classifier", "qa_outputs", "v_head")
# Any other initialisation, such as PiSSA, OLoRA or LoftQ, changes the base weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class PeftConfig(BaseModel, extra="allow", allow_inf_nan=False):
    """The keys of `adapter_config.json` that an import reads, with PEFT's defaults."""

    peft_type: str = "LORA"
    base_model_name_or_path: str = ""
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], float] = {}
    init_lora_weights: bool | str = True

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(folder: Path) -> PeftConfig:
    path = folder / ADAPTER_CONFIG
    try:
        config = PeftConfig.model_validate(_read_keys(path))
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"{fault['loc'][0]} in {path.name} holds {fault['input']!r}: {fault['msg']}") from None
    if config.peft_type.upper() != "LORA":
        raise UserError(f"peft_type is {config.peft_type!r}, but only LORA adapters can be imported")
    _check_generates_text(config.model_extra or {})
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise UserError(
            f"init_lora_weights is {config.init_lora_weights!r}, which changes the base weights: save the adapter "
            "again with PEFT's `path_initial_model_for_weight_conversion`, or serve the merged model"
        )
    if refused := [key for key, value in (config.model_extra or {}).items() if value and _has_effect(key, config)]:
        raise UserError(
            f"{path.name} sets {', '.join(refused)}, which plain LoRA cannot represent: "
            "check the spelling, or merge the adapter with PEFT and serve that model"
        )
    return config


def _check_generates_text(keys: Mapping[str, Any]) -> None:
    """Refuses a classifier's adapter before anything advises merging it, since the result could not be served."""
    saved = keys.get("modules_to_save")
    if keys.get("task_type") in _CLASSIFYING_TASKS:
        evidence = f"task_type is {keys['task_type']!r}"
    elif isinstance(saved, list) and any(str(name).rpartition(".")[2] in _CLASSIFYING_HEADS for name in saved):
        evidence = f"modules_to_save is {saved}"
    else:
        return
    raise UserError(
        f"{evidence} in {ADAPTER_CONFIG}, so the adapter is for a classifier or a reward model. Only models that "
        "generate text are served: use this one with transformers and PEFT"
    )


def _has_effect(key: str, config: PeftConfig) -> bool:
    """Returns whether a key that is not read here is, or was meant to be, more than a label that PEFT ignores."""
    if _VARIANT.fullmatch(key):
        return not _TRAINING_ONLY.fullmatch(key)
    if _SCALE.search(key) and "lora_alpha" not in config.model_fields_set:
        return True
    known = [*_WITH_EFFECT, "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"]
    # This matches a known key itself, or a misspelling of one.
    return bool(difflib.get_close_matches(key, known, cutoff=0.8))


def _read_keys(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path.name} cannot be read ({error.strerror}): name a folder that PEFT saved") from None
    except ValueError as error:
        raise UserError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(table, dict):
        raise UserError(f"{path.name} must hold a JSON object")
    # PEFT writes null for what is unset, but a guess at the rank or alpha would silently change the scale.
    keys = {key.replace("-", "_"): value for key, value in table.items()}
    return {key: value for key, value in keys.items() if value is not None or key in ("r", "lora_alpha")}


def _first_match(patterns: Mapping[re.Pattern[str], T], module: str, default: T) -> T:
    """Returns the value of the first pattern that matches, as in PEFT, the whole name or an end that follows a dot."""
    matches = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
    return next(matches, default)
