"""What a base model's family and its own `config.json` say about the names and the layout of its adapters."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.adapters.serve.pairs import DOWN, GATE, PROJECTIONS
from engine.base_model.families import family_of
from engine.base_model.family_spec import FamilySpec
from engine.base_model.files import CONFIG_FILE, cached_snapshot
from engine.records.errors import ServerError
from engine.records.weights import ADAPTER_CONFIG


def read_model_config(source: str, revision: str | None = None) -> dict[str, Any]:
    """Returns a base model's `config.json`. `source` is a folder, or a Hub name that the server has fetched."""
    with suppress(OSError, ValueError):
        if folder := Path(source) if Path(source).is_dir() else cached_snapshot(source, revision):
            config: dict[str, Any] = json.loads((folder / CONFIG_FILE).read_bytes())
            return config
    raise ServerError(f"the {CONFIG_FILE} of the base model {source} is not on this machine")


@dataclass(frozen=True)
class Family:
    """A base model's `FamilySpec`, together with the facts that differ among the checkpoints of one family."""

    model_type: str
    has_vision_tower: bool
    # The output layer may share the embeddings' weights. A config can leave that to its class's default.
    may_be_tied: bool

    @classmethod
    def of(cls, source: str, revision: str | None = None) -> "Family":
        config = read_model_config(source, revision)
        tied = [part.get("tie_word_embeddings") for part in (config, config.get("text_config") or {})]
        may_be_tied = family_of(config["model_type"]).can_tie_output_layer and (True in tied or False not in tied)
        return cls(config["model_type"], "vision_config" in config, may_be_tied)

    @classmethod
    def of_adapter(cls, folder: Path) -> "Family | None":
        """Returns the family of the base model that a stored adapter names, if it is still on this machine."""
        try:
            return cls.of(json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])
        except ServerError:
            return None

    @property
    def spec(self) -> FamilySpec:
        return family_of(self.model_type)

    @property
    def interleaves_experts(self) -> bool:
        return self.spec.interleaves_experts

    @property
    def has_gates(self) -> bool:
        return self.spec.has_gates

    @property
    def cookbook_prefix(self) -> str:
        """The prefix under which the Tinker cookbook expects this checkpoint's decoder."""
        return self.spec.cookbook_prefix if self.model_type == self.spec.multimodal_type else "model."

    @property
    def projections(self) -> dict[str, str]:
        """transformers' names for an expert's layers, by hosted Tinker's. Without a gate, up takes the gate's name."""
        return PROJECTIONS if self.has_gates else {GATE: "up_proj", DOWN: "down_proj"}

    def part(self, name: str) -> str:
        """Returns hosted Tinker's name for an expert's layer, given either that name or transformers' name."""
        return next((part for part, projection in self.projections.items() if name == projection), name)
