"""Reads an `adapter_config.json`, and refuses by name whatever is not plain LoRA."""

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

# These shaped the training, or say what the tensors show anyway. Any other key that is set may change what the
# tensors mean, as `use_dora` does, so one that a later PEFT adds is refused too.
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config", "lora_dropout"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("fan_in_fan_out", "ensure_weight_tying", "megatron_core", "qalora_group_size", "eva_config"),
}
# The others, such as PiSSA, OLoRA and LoftQ, change the base weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class PeftConfig(BaseModel, extra="allow", allow_inf_nan=False):
    """With PEFT's defaults."""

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
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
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
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise UserError(
            f"init_lora_weights is {config.init_lora_weights!r}, which changes the base weights: save the adapter "
            "again with PEFT's `path_initial_model_for_weight_conversion`, or serve the merged model"
        )
    if refused := [key for key, value in (config.model_extra or {}).items() if value and key not in _WITHOUT_EFFECT]:
        raise UserError(
            f"{path.name} sets {', '.join(refused)}, which plain LoRA cannot represent: "
            "check the spelling, or merge the adapter with PEFT and serve that model"
        )
    return config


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
    """As in PEFT, a pattern matches the whole name or an end of it that follows a dot."""
    matches = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
    return next(matches, default)
