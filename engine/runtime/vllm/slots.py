"""How many adapters vLLM keeps on the device, and of what rank. It allocates every slot in full when it starts."""

from typing import Any, NamedTuple

from engine.base_model.families import family_of
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.runtime.settings import PlacementSettings

REGISTERED_PER_BATCHED = 4

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes, but for 1
_SDK_RANK = 32  # what a client gets unless it asks for another
_EXPERT_SLOTS_BYTES = 8 << 30  # on each device
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class Slots(NamedTuple):
    adapters: int
    rank: int
    converts_experts: bool = False

    @classmethod
    def of(cls, settings: PlacementSettings, worker: WorkerSettings, config: dict[str, Any]) -> "Slots":
        """`config` is the base model's. An adapter whose rank is left out is sampled by the trainer."""
        adapters, rank_bytes = settings.vllm_max_adapters, _expert_bytes(config.get("text_config") or config)
        if not rank_bytes:
            return cls(adapters, _round_up(worker.max_lora_rank))
        family = family_of(config["model_type"])
        is_read_as_staged = family.vllm_reads_staged_experts and config["model_type"] == family.published_type
        # Unless each expert is staged with pairs of its own, gate and up may be one pair of twice the rank.
        widening = 1 if family.exports_pair_for_each_expert or not family.has_gates else 2
        room = _EXPERT_SLOTS_BYTES * worker.tensor_parallel_size // rank_bytes  # in ranks, over all slots
        ranks = [rank for rank in _RANKS if rank <= _round_up(worker.max_lora_rank * widening)]
        # Ranks above the usual one are given up first, then slots, and then the usual rank.
        usual = max(room // adapters, min(_SDK_RANK * widening, room))
        rank = max((rank for rank in ranks if rank <= usual), default=ranks[0])
        return cls(max(1, min(adapters, room // rank)), rank, not is_read_as_staged)

    @property
    def registered(self) -> int:
        return self.adapters * REGISTERED_PER_BATCHED


def _round_up(rank: int) -> int:
    return next((taken for taken in _RANKS if taken >= rank), _RANKS[-1])


def _expert_bytes(config: dict[str, Any]) -> int:
    """Of rank 1 in bfloat16: three pairs for each expert, whether or not its factors are shared."""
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
    """Nemotron's config lists its layers' kinds in one of three ways, and need not state their number."""
    if family_of(config.get("model_type", "")).layer != "one_block":
        return int(config["num_hidden_layers"])
    kinds = config.get("layers_block_type") or config.get("layer_types") or config["hybrid_override_pattern"]
    return sum(kind in ("moe", "E") for kind in kinds)
