"""Computes floors: the times that no server could beat on a GPU, from the model's shape alone.

Training takes 4 FLOP for each active weight and token, and prefill 2. A decoding step reads weights, adapters and cache
once. It reads recurrent state in bfloat16, and rewrites it in float32 once in a chunk.

Attention's own arithmetic is left out. Quantized weights count with their own size, and matmuls in FP8 at twice the
speed of bfloat16.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from engine.bench.model import adapted_linears, expert_modules, skeleton
from engine.bench.presets import DecodingShape, Preset, RolloutShape
from engine.bench.report import RATE, SECONDS, Figure
from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.model.backends import experts_per_token
from engine.worker.model.ngram_tables import ngram_tables

FLOOR = "floor"

_BFLOAT16_BYTES = 2
_FLOAT32_BYTES = 4
# An H100 and an H200 have an L2 cache of this size.
_L2_BYTES = 50 << 20
_EXPERT_BYTES = {"fp8": 1, "mxfp4": 17 / 32, "nvfp4": 9 / 16}
_LAYER_BYTES = {"fp8": 1, "nvfp4": 9 / 16}


@dataclass(frozen=True)
class Card:
    """A GPU's speeds: that which cuBLAS sustains on bfloat16 matmuls of a layer's size, and that of a large copy."""

    flop_a_second: float
    bytes_a_second: float


# An H100 reaches 800 TFLOP/s only in a burst. The H200 has the same cores, and is given the H100's measured rate.
_SUSTAINED_FLOP_A_SECOND = 686e12

CARDS = {"H100 80GB HBM3": Card(_SUSTAINED_FLOP_A_SECOND, 3.0e12), "H200": Card(_SUSTAINED_FLOP_A_SECOND, 4.3e12)}


class Floors:
    def __init__(self, source: str, card: Card, server_flags: Sequence[str] = ()) -> None:
        parser = argparse.ArgumentParser(allow_abbrev=False)
        parser.add_argument("--quantize")
        parser.add_argument("--kv-cache-dtype")
        settings, _ = parser.parse_known_args(server_flags)
        self._expert_bytes = _EXPERT_BYTES.get(settings.quantize, _BFLOAT16_BYTES)
        self._key_bytes = 1 if settings.kv_cache_dtype == "fp8" else _BFLOAT16_BYTES
        model = skeleton(source)
        self._card = card
        self._config = config = model.config.get_text_config()
        self._layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        experts = list(expert_modules(model).values())
        self._expert_weights = sum(map(_weights, experts))
        choices = experts_per_token(config)
        self._routed_share = choices / len(experts[0].down_proj) if experts else 0
        self._layer_share = 0.5 if settings.quantize == "fp8" else 1
        # Weights count as the bfloat16 weights that would cost as much. Embeddings are only looked up.
        layers = model.get_decoder().layers
        layer_weights = _weights(layers) - self._expert_weights - sum(map(_weights, ngram_tables(layers)))
        # These are never quantized. Gemma 4's E series has the second, which makes its per-layer inputs.
        outer = model.lm_head, getattr(model.get_decoder(), "per_layer_model_projection", None)
        outer_weights = sum(_weights(module) for module in outer if module is not None)
        self._dense_weights = self._layer_share * layer_weights + outer_weights
        self._dense_bytes = _LAYER_BYTES.get(settings.quantize, _BFLOAT16_BYTES) * layer_weights
        self._dense_bytes += _BFLOAT16_BYTES * outer_weights
        self._adapter_weights_a_rank = sum(
            linear.in_features + linear.out_features for linear in adapted_linears(model).values()
        ) + sum(_expert_adapter_weights_a_rank(each, config.hidden_size) for each in experts)

    def figures(self, preset: Preset) -> Iterator[Figure]:
        """Yields the floor of each workload that has one."""
        for workload in ("tenants", "solo", "crowd"):
            yield Figure(workload, FLOOR, RATE, [1 / self._training_s(1)])
        yield Figure("decode", FLOOR, RATE, [self._decoding_rate(preset.decode, preset.rank)])
        for workload, shapes in {"ladder": preset.ladder, "deep": preset.deep, "deepest": preset.deepest}.items():
            for shape in shapes:
                yield Figure(workload, shape.label(FLOOR), RATE, [self._decoding_rate(shape, preset.rank)])
        yield Figure("reason", FLOOR, SECONDS, [self._rl_step_s(preset.reason, preset.rank)])
        yield Figure("agent", FLOOR, SECONDS, [self._rl_step_s(preset.agent, preset.rank)])

    def _training_s(self, tokens: int) -> float:
        active = self._dense_weights + self._layer_share * self._routed_share * self._expert_weights
        return 4 * active * tokens / self._card.flop_a_second

    def _decoding_rate(self, shape: DecodingShape, rank: int) -> float:
        rollouts = RolloutShape(shape.sequences, 1, shape.prompt_tokens, shape.new_tokens)
        return shape.sequences / self._decoding_step_s(rollouts, shape.adapters * (shape.rank or rank))

    def _rl_step_s(self, shape: RolloutShape, rank: int) -> float:
        """Returns the time of one RL step.

        A prompt is computed once for all its samples, in sampling and in training.
        """
        prompt_tokens = shape.prompts * shape.prompt_tokens
        new_tokens = shape.prompts * shape.samples * shape.new_tokens
        sampling_s = self._training_s(prompt_tokens) / 2 + shape.new_tokens * self._decoding_step_s(shape, rank)
        return sampling_s + self._training_s(prompt_tokens + new_tokens)

    def _decoding_step_s(self, shape: RolloutShape, total_rank: int) -> float:
        """Returns the time of a decoding step halfway through the answers, with tokens routed evenly among experts."""
        sequences = shape.prompts * shape.samples
        experts_read = 1 - (1 - self._routed_share) ** sequences
        moved = self._dense_bytes + _BFLOAT16_BYTES * total_rank * self._adapter_weights_a_rank
        moved += self._expert_bytes * experts_read * self._expert_weights
        # Gemma 4's last layers may share the cache of earlier ones. Each reads again what does not fit in L2.
        cache_bytes = [self._cache_bytes(layer, shape) for layer in range(len(self._layer_types))]
        owners = len(cache_bytes) - getattr(self._config, "num_kv_shared_layers", 0)
        moved += sum(cache_bytes[:owners]) + sum(max(each - _L2_BYTES, 0) for each in cache_bytes[owners:])
        return max(moved / self._card.bytes_a_second, self._training_s(sequences) / 2)

    def _cache_bytes(self, layer: int, shape: RolloutShape) -> float:
        config, layer_type = self._config.per_layer_config[layer], self._layer_types[layer]
        sequences = shape.prompts * shape.samples
        if layer_type == "linear_attention":
            state: int = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
            return sequences * state * (_BFLOAT16_BYTES + 2 * _FLOAT32_BYTES / CHUNK_TOKENS)
        shared = float(shape.prompt_tokens)
        own = shape.new_tokens / 2
        if layer_type == "sliding_attention":
            own = min(own, config.sliding_window)
            shared = min(shared, config.sliding_window - own)
        if layer_type == "indexed_attention":
            # A sequence reads only its budget, at best all from the prompt that it shares.
            shared = min(shared, config.indexer_budget)
            own = min(own, config.indexer_budget - shared)
        width: int = 2 * config.num_key_value_heads * config.head_dim
        return (shape.prompts * shared + sequences * own) * width * self._key_bytes


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _expert_adapter_weights_a_rank(experts: Any, hidden: int) -> int:
    """Returns the adapter's weights for each unit of rank.

    Gate, up and down each have one shared factor on the hidden side, and one for each expert.
    """
    return 3 * (hidden + int(experts.down_proj.numel()) // hidden)
