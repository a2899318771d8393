"""Chooses the number and rank of vLLM's adapter slots, all of which it allocates in full at its start."""

from typing import Any, NamedTuple

from engine.base_model.families import family_of
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.runtime.settings import PlacementSettings

REGISTERED_PER_BATCHED = 4

# These are the values that vLLM's --max-lora-rank takes, except for 1.
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# A client gets this rank unless it asks for another.
_SDK_RANK = 32
# The slots of a model with experts may take this much of each device.
_EXPERT_SLOTS_BYTES = 8 << 30
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class VllmSlots(NamedTuple):
    """The number and rank of vLLM's adapter slots. The trainer samples an adapter whose rank does not fit."""

    adapters: int
    rank: int
    converts_experts: bool = False

    @classmethod
    def of(cls, settings: PlacementSettings, worker: WorkerSettings, config: dict[str, Any]) -> "VllmSlots":
        """Returns the slots that fit a model, given the content of its `config.json`."""
        adapters = settings.vllm_max_adapters
        rank_bytes = _expert_bytes(config.get("text_config") or config)
        if not rank_bytes:
            return cls(adapters, slot_rank(worker.max_lora_rank))
        family = family_of(config["model_type"])
        is_read_as_staged = family.vllm_reads_staged_experts and config["model_type"] == family.published_type
        # Unless each expert is staged with pairs of its own, gate and up may be one pair of twice the rank.
        widening = 1 if family.exports_pair_for_each_expert or not family.has_gates else 2
        # The ranks of all slots may add up to this.
        room = _EXPERT_SLOTS_BYTES * worker.tensor_parallel_size // rank_bytes
        ranks = [rank for rank in _RANKS if rank <= slot_rank(worker.max_lora_rank * widening)]
        # Ranks above the usual one are given up first, then slots, and then the usual rank.
        usual = max(room // adapters, min(_SDK_RANK * widening, room))
        rank = max((rank for rank in ranks if rank <= usual), default=ranks[0])
        return cls(max(1, min(adapters, room // rank)), rank, not is_read_as_staged)

    @property
    def registered(self) -> int:
        return self.adapters * REGISTERED_PER_BATCHED


def slot_rank(rank: int) -> int:
    """Returns the smallest rank of vLLM's that holds this one, or else its largest."""
    return next((taken for taken in _RANKS if taken >= rank), _RANKS[-1])


def _expert_bytes(config: dict[str, Any]) -> int:
    """Returns the bytes of the experts' factors at rank 1 in bfloat16.

    vLLM keeps three pairs of factors for each expert, whether or not the adapter shares them.
    """
    experts = next((config[name] for name in _EXPERT_COUNTS if config.get(name)), 0)
    if not experts:
        return 0
    try:
        width = config["hidden_size"] + (config.get("moe_intermediate_size") or config["intermediate_size"])
        return int(_layers_with_experts(config) * experts * 3 * width * 2)
    except KeyError as error:
        raise StartupError(
            f"the base model's config.json has no {error.args[0]}, which sizes vLLM's adapter slots: "
            "add it, or pass --sampler builtin"
        ) from None


def _layers_with_experts(config: dict[str, Any]) -> int:
    """Returns how many layers have experts.

    Nemotron's config lists its layers' kinds in one of three ways, and need not state their number.
    """
    if family_of(config.get("model_type", "")).layer != "one_block":
        return int(config["num_hidden_layers"])
    kinds = config.get("layers_block_type") or config.get("layer_types") or config["hybrid_override_pattern"]
    return sum(kind in ("moe", "E") for kind in kinds)
