"""Refuses, by name, a model that would not be served as its files describe it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from engine.records.errors import StartupError

# These are the parts of a model for images and sound, which text never passes through.
_TOWER = re.compile(
    r"(^|\.)(visual|(vision|audio|image)_\w+|multi_modal_projector|embed_(vision|audio)|connector|mm_projector)\."
)
# These heads predict further tokens for speculative decoding. Some checkpoints number them after the last layer.
_MTP = re.compile(r"(^|\.)mtp(_\w+)?\.")
_LAYER = re.compile(r"\.layers\.(\d+)\.")
# With these keys a model scales what enters or leaves its output layer, which our `Head` does not do.
_LOGIT_SCALES = ("logits_scaling", "logit_scale", "lm_head_multiplier")


def check_text_config(config: Any) -> None:
    for key in _LOGIT_SCALES:
        if (value := getattr(config, key, None)) not in (None, 1):
            raise StartupError(f"{config.model_type} is not supported: it scales its logits, by a {key} of {value}")


def check_loading_report(source: str, config: Any, report: dict[str, Any]) -> None:
    """Refuses a checkpoint whose weights transformers has made up or left out. `config` is the text model's."""
    ignored = sorted(name for name in report["unexpected_keys"] if not is_needless(name, config))
    # Weights that were read without their scales would be nonsense.
    if scales := [name for name in ignored if name.endswith(("_scale", "_scale_inv", "scales"))]:
        raise StartupError(f"{source} has scales that its config does not explain, such as {scales[0]}")
    if missing := sorted(name for name in report["missing_keys"] if not _TOWER.search(name)):
        raise StartupError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}")
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, expected = mismatched[0]
        raise StartupError(
            f"{source} holds {name} with the shape {list(stored)}, but its config.json describes {list(expected)}"
        )
    if ignored:
        raise StartupError(
            f"{source} holds {len(ignored)} weights that the language model in its config.json would ignore, such as "
            f"{ignored[0]}: give --base-model a causal language model, saved without them"
        )


@contextmanager
def refusing_on_failure(model_type: str, stage: str) -> Iterator[None]:
    """Turns what an unknown architecture raises in transformers' code, or in our calls of it, into a refusal."""
    try:
        yield
    except (StartupError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        first, second, *_ = *str(error).strip().splitlines(), "", ""
        # A config's validation error names the field on its first line, and says what is wrong on its second.
        cause = f"{type(error).__name__}: {first}" + (f" {second.strip()}" if first.endswith(":") else "")
        raise StartupError(
            f"{model_type} is not supported: it fails {stage} ({cause}); choose another --base-model"
        ) from error


def is_needless(name: str, config: Any) -> bool:
    """Returns whether a stored tensor may be ignored without changing the model's logprobs for text."""
    layer = _LAYER.search(name)
    mtp_layers = getattr(config, "num_nextn_predict_layers", None) or 0
    is_mtp_layer = layer and mtp_layers and 0 <= int(layer[1]) - config.num_hidden_layers < mtp_layers
    return bool(_TOWER.search(name) or _MTP.search(name) or is_mtp_layer)
