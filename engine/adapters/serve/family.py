"""What a base model's `config.json` says about the names and layout of its adapters."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.adapters.serve.pairs import DOWN, GATE, PROJECTIONS
from engine.records.errors import ServerError
from engine.records.weights import ADAPTER_CONFIG

CONFIG_FILE = "config.json"


def read_config(source: str, revision: str | None = None) -> dict[str, Any]:
    """`source` is a folder, or a Hub name that `read_model_info` has fetched."""
    from huggingface_hub import try_to_load_from_cache  # slow to import, and the server starts without it

    try:
        local = Path(source).is_dir()
        file = Path(source, CONFIG_FILE) if local else try_to_load_from_cache(source, CONFIG_FILE, None, revision)
        config: dict[str, Any] = json.loads(Path(str(file)).read_bytes())
    except (OSError, ValueError):
        raise ServerError(f"the {CONFIG_FILE} of the base model {source} is not on this machine") from None
    return config


@dataclass(frozen=True)
class Family:
    model_type: str
    has_vision_tower: bool
    may_be_tied: bool  # a config may leave it to its class's default

    @classmethod
    def of(cls, source: str, revision: str | None = None) -> "Family":
        config = read_config(source, revision)
        tied = [part.get("tie_word_embeddings") for part in (config, config.get("text_config") or {})]
        return cls(config["model_type"], "vision_config" in config, True in tied or False not in tied)

    @classmethod
    def of_adapter(cls, folder: Path) -> "Family | None":
        """That of the base model that a stored adapter names, if it is still on this machine."""
        try:
            return cls.of(json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])
        except ServerError:
            return None

    @property
    def interleaves_experts(self) -> bool:
        """Whether the outputs of `gate_up_proj` alternate between gate and up, and its inputs come first."""
        return self.model_type == "gpt_oss"

    @property
    def has_gates(self) -> bool:
        """Whether its MLPs and experts do. Without them, new runs have only the `shared_outer` layout."""
        return self.model_type != "nemotron_h"

    @property
    def projections(self) -> dict[str, str]:
        """An expert's layers, by hosted Tinker's names. Without a gate, up takes its name."""
        return PROJECTIONS if self.has_gates else {GATE: "up_proj", DOWN: "down_proj"}

    def part(self, name: str) -> str:
        """Hosted Tinker's name for an expert's layer, given that or transformers'."""
        return next((part for part, projection in self.projections.items() if name == projection), name)
