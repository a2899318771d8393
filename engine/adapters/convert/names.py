"""Brings the names that classes, transformers releases and hosted Tinker give one layer to a single spelling."""

import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

HEAD = "lm_head"
EMBEDDINGS = "embed_tokens"

# These prefixes come from the wrappers of PEFT, DDP and torch.compile, and from classes with a head or a vision tower.
_WRAPPERS = re.compile(r"^((base_model|module|_orig_mod|model|language_model)\.)+")


def bare(name: str) -> str:
    """Returns a name without its wrappers' prefixes, as in `layers.0.self_attn.q_proj` or `lm_head`."""
    return _WRAPPERS.sub("", name)


class Names:
    """Translates the names in published files to those of one model in the installed transformers."""

    def __init__(self, model: Any) -> None:
        conversions = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        # transformers stacks the experts of most families as it reads them, if the files hold them one by one.
        self.reads_single_experts = any("experts.*" in name for each in conversions for name in each.source_patterns)
        self._body: str = model.base_model_prefix
        self._stored = set(map(bare, model.state_dict()))
        full_names = {module: name for name, module in model.named_modules()}
        self.embeddings = f"{full_names[model.get_input_embeddings()]}.weight"
        self.head = f"{full_names[model.get_output_embeddings()]}.weight"

    def current(self, name: str) -> str:
        """Returns a parameter's bare name in this release of transformers, such as `mlp` for `block_sparse_moe`."""
        renamed = bare(rename_source_key(name, self._renamings, [])[0])
        # A model that was saved without its head, as OPT was, lacks the prefix of its body.
        within_body = bare(f"{self._body}.{renamed}")
        return within_body if renamed not in self._stored and within_body in self._stored else renamed
