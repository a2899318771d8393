"""Lists the models that are measured and each workload's size on them, and describes one run of the benchmark."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engine.bench import shapes
from engine.records.launch import WorkerSettings


@dataclass(frozen=True)
class TrainingShape:
    """The size of a training workload. Each step of each tenant is one `forward_backward` and one `optim_step`."""

    tenants: int
    sequences: int
    shortest: int
    longest: int
    # If this is set, it replaces the preset's rank.
    rank: int | None = None


@dataclass(frozen=True)
class DecodingShape:
    """The size of a decoding workload. Each sequence has its own prompt, and the prefill is timed too."""

    adapters: int
    sequences: int
    prompt_tokens: int
    new_tokens: int
    # If this is set, it replaces the preset's rank.
    rank: int | None = None
    top_p: float = 1

    def label(self, by: str = "") -> str:
        """Returns the name of this shape's figure among several, for the server or else for a floor or baseline."""
        sequences = "1 sequence" if self.sequences == 1 else f"{self.sequences} sequences"
        return f"{by}, {sequences}" if by else sequences


@dataclass(frozen=True)
class RolloutShape:
    """The size of the sampling in one RL step."""

    prompts: int
    samples: int
    prompt_tokens: int
    # This is the length of each turn's reply, or the median length if they are uneven.
    new_tokens: int
    uneven: bool = False
    fewest_tokens: int = 1
    turns: int = 1
    # A tool's result of this length follows each turn but the last.
    tool_tokens: int = 0
    temperature: float = 1


@dataclass(frozen=True)
class Preset:
    name: str
    # This is a Hub name or a folder, or else a config.json, whose weights are then random.
    source: str | shapes.Shape
    device: str
    dtype: str
    rank: int
    tenants: TrainingShape
    solo: TrainingShape
    decode: DecodingShape
    # PEFT generates this many tokens instead of `decode.new_tokens`, which would take it minutes.
    generated_tokens: int
    # The `ladder` workload is `decode` with each of these numbers of sequences.
    ladder_sequences: tuple[int, ...]
    deep: tuple[DecodingShape, ...]
    deepest: tuple[DecodingShape, ...]
    reason: RolloutShape
    agent: RolloutShape
    tail: RolloutShape
    turns: RolloutShape
    rl: RolloutShape
    rl_tenants: tuple[int, ...]
    sweep_tenants: tuple[int, ...]
    # The `longest` workload tries these lengths.
    long_sequences: tuple[int, ...]
    crowd_tenants: int
    # These are pairs of a rank and a length that a warm runtime has not met.
    new_shapes: tuple[tuple[int, int], ...]
    # These workloads and baselines run unless others are asked for.
    measurements: tuple[str, ...]
    laps: int = 3
    lap_s: float = 1.5
    # This is true if a float32 copy fits beside the server, and PEFT has the layout of its adapters.
    oracle_fits: bool = True
    server_flags: tuple[str, ...] = ()
    # If these are given, the workloads run once with each of these numbers of replicas.
    replicas: tuple[int, ...] = ()
    # Each workload is then multiplied by the number of replicas.
    weak_scaling: bool = False
    # An RL step's episodes are played by so many client processes.
    agent_processes: int = 1
    # The server and its workers are then confined to one core for each replica.
    has_one_core_each: bool = False
    # The workers compute nothing, and take an H100's time instead.
    is_simulated: bool = False

    @property
    def ladder(self) -> tuple[DecodingShape, ...]:
        decode = self.decode
        return tuple(replace(decode, sequences=n, adapters=min(n, decode.adapters)) for n in self.ladder_sequences)


def _deep(*sequences: int, prompt_tokens: int, new_tokens: int) -> tuple[DecodingShape, ...]:
    return tuple(DecodingShape(1, count, prompt_tokens, new_tokens) for count in sequences)


_CORE = ("latency", "numerics", "tenants", "solo", "decode")
_STEPS = ("top-p", "ladder", "deep", "tools", "reason", "agent", "tail", "turns", "rollouts")
_PEFT = ("peft", "tuned-peft", "generate")
# These baselines are named after their packages, and run by default only where those are installed.
PEERS = ("vllm", "unsloth")

MEASUREMENT_NAMES = (
    "start",
    *_CORE,
    *_STEPS,
    "deepest",
    "copy",
    "rl",
    "sweep",
    "growth",
    "requests",
    "neighbours",
    "longest",
    "crowd",
    "memory",
    "restart",
    "durability",
    "routing",
    *_PEFT,
    *PEERS,
    "vllm-sampler",
)

_SMALL = Preset(
    name="qwen3-0.6b",
    source=shapes.QWEN3_0_6B,
    device="cuda",
    dtype="bfloat16",
    rank=32,
    tenants=TrainingShape(tenants=8, sequences=4, shortest=64, longest=384),
    solo=TrainingShape(tenants=1, sequences=4, shortest=1024, longest=1024),
    decode=DecodingShape(adapters=8, sequences=64, prompt_tokens=128, new_tokens=256),
    generated_tokens=32,
    ladder_sequences=(1, 8, 64, 256),
    deep=_deep(1, 4, prompt_tokens=30_000, new_tokens=256),
    deepest=_deep(1, prompt_tokens=100_000, new_tokens=64),
    tail=RolloutShape(prompts=16, samples=8, prompt_tokens=256, new_tokens=600, uneven=True, fewest_tokens=32),
    turns=RolloutShape(prompts=8, samples=8, prompt_tokens=1024, new_tokens=96, turns=6, tool_tokens=384),
    reason=RolloutShape(prompts=32, samples=8, prompt_tokens=256, new_tokens=1024),
    agent=RolloutShape(prompts=4, samples=16, prompt_tokens=2048, new_tokens=128),
    rl=RolloutShape(prompts=4, samples=8, prompt_tokens=64, new_tokens=64),
    rl_tenants=(1, 8, 32),
    sweep_tenants=(1, 2, 4, 8, 16, 32),
    long_sequences=(32768,),
    crowd_tenants=64,
    new_shapes=((1, 3), (7, 97), (16, 333), (48, 1500), (128, 700), (32, 5000)),
    measurements=(*_CORE, *_STEPS, "rl", "sweep", "growth", "requests", "restart", "durability", *_PEFT, *PEERS),
)

_LARGE = replace(
    _SMALL,
    name="qwen3-8b",
    source=shapes.QWEN3_8B,
    rl_tenants=(1, 8),
    sweep_tenants=(1, 2, 4, 8, 16),
    long_sequences=(32768, 98304),
    measurements=(*_CORE, *_STEPS, "deepest", "neighbours", "longest", "crowd", "restart", *_PEFT, *PEERS),
    lap_s=2,
    oracle_fits=False,
    server_flags=("--host-cache-gb", "64"),
)

_HYBRID = replace(
    _LARGE,
    name="qwen3.5-9b",
    source=shapes.QWEN3_5_9B,
    measurements=(*_CORE, *_STEPS, "deepest", "longest", *_PEFT, *PEERS),
)

_EXPERTS = replace(
    _LARGE,
    name="qwen3-30b-a3b",
    source=shapes.QWEN3_30B_A3B,
    tenants=replace(_LARGE.tenants, rank=8),
    decode=replace(_LARGE.decode, rank=8),
    long_sequences=(32768,),
    measurements=("start", "numerics", "tenants", "solo", "decode", *_STEPS, "routing", *_PEFT, *PEERS),
)

# On one H100 its weights leave room for one small adapter at a time, and for no baseline.
_LARGEST_EXPERTS = replace(
    _EXPERTS,
    name="gpt-oss-120b",
    source=shapes.GPT_OSS_120B,
    rank=8,
    decode=replace(_EXPERTS.decode, adapters=1),
    measurements=("start", "numerics", "solo", "decode"),
    server_flags=(*_EXPERTS.server_flags, "--quantize", "mxfp4"),
)

_CPU = Preset(
    name="cpu",
    source=WorkerSettings().base_model,
    device="cpu",
    dtype="float32",
    rank=8,
    tenants=TrainingShape(tenants=4, sequences=4, shortest=32, longest=192),
    solo=TrainingShape(tenants=1, sequences=4, shortest=256, longest=256),
    decode=DecodingShape(adapters=4, sequences=32, prompt_tokens=32, new_tokens=64),
    generated_tokens=64,
    ladder_sequences=(1, 8, 32),
    deep=_deep(1, 4, prompt_tokens=1024, new_tokens=32),
    deepest=_deep(1, prompt_tokens=4096, new_tokens=32),
    tail=RolloutShape(prompts=4, samples=4, prompt_tokens=16, new_tokens=32, uneven=True, fewest_tokens=4),
    turns=RolloutShape(prompts=2, samples=4, prompt_tokens=64, new_tokens=16, turns=4, tool_tokens=32),
    reason=RolloutShape(prompts=4, samples=8, prompt_tokens=16, new_tokens=64),
    agent=RolloutShape(prompts=1, samples=8, prompt_tokens=256, new_tokens=12),
    rl=RolloutShape(prompts=4, samples=8, prompt_tokens=8, new_tokens=8),
    rl_tenants=(1, 8),
    sweep_tenants=(1, 2, 4, 8),
    long_sequences=(4096,),
    crowd_tenants=16,
    new_shapes=((1, 3), (7, 33), (128, 70)),
    measurements=(*_CORE, "peft", "generate", "vllm"),
    lap_s=10,
)

_CPU_REPLICAS = replace(
    _CPU,
    name="cpu-replicas",
    source=shapes.SMOLLM2_135M,
    measurements=("decode", "tenants", "reason"),
    laps=1,
    lap_s=0,
    replicas=(1, 2),
    has_one_core_each=True,
)

_SIMULATED_NODE = replace(
    _HYBRID,
    name="simulated-node",
    source=shapes.NARROW_QWEN3_5,
    device="cpu",
    measurements=("turns", "rollouts"),
    laps=1,
    server_flags=("--speculation", "off", "--micro-batch-tokens", "8192"),
    replicas=(1, 8),
    weak_scaling=True,
    agent_processes=4,
    is_simulated=True,
)

_NOT_ON_TINY = ("start", "copy", "memory", "routing", "vllm-sampler", *PEERS)

_TINY = replace(
    _CPU,
    name="tiny",
    source=shapes.TINY,
    tenants=TrainingShape(tenants=2, sequences=2, shortest=8, longest=24),
    solo=TrainingShape(tenants=1, sequences=2, shortest=32, longest=32),
    decode=DecodingShape(adapters=2, sequences=4, prompt_tokens=8, new_tokens=8),
    generated_tokens=8,
    ladder_sequences=(1, 4),
    deep=_deep(1, 2, prompt_tokens=256, new_tokens=32),
    deepest=_deep(1, prompt_tokens=1024, new_tokens=32),
    tail=RolloutShape(prompts=2, samples=2, prompt_tokens=8, new_tokens=8, uneven=True, fewest_tokens=2),
    turns=RolloutShape(prompts=2, samples=2, prompt_tokens=64, new_tokens=8, turns=3, tool_tokens=24),
    reason=RolloutShape(prompts=2, samples=2, prompt_tokens=8, new_tokens=16),
    agent=RolloutShape(prompts=1, samples=4, prompt_tokens=32, new_tokens=4),
    rl_tenants=(1, 2),
    sweep_tenants=(1, 2),
    long_sequences=(1024,),
    crowd_tenants=6,
    measurements=tuple(name for name in MEASUREMENT_NAMES if name not in _NOT_ON_TINY),
    lap_s=0.5,
    server_flags=("--max-resident-adapters", "4"),
)

_TINY_EXPERTS = replace(
    _TINY,
    tenants=replace(_TINY.tenants, rank=4),
    decode=replace(_TINY.decode, rank=4),
    measurements=tuple(name for name in _EXPERTS.measurements if name not in PEERS),
    oracle_fits=False,
)

PRESETS = {
    preset.name: preset
    for preset in (
        _CPU,
        _CPU_REPLICAS,
        _SIMULATED_NODE,
        _TINY,
        replace(_TINY_EXPERTS, name="tiny-hybrid", source=shapes.TINY_HYBRID),
        replace(_TINY_EXPERTS, name="tiny-gpt-oss", source=shapes.TINY_GPT_OSS),
        replace(_TINY_EXPERTS, name="tiny-gemma4", source=shapes.TINY_GEMMA4),
        _SMALL,
        _LARGE,
        replace(_HYBRID, name="qwen3.5-4b", source=shapes.QWEN3_5_4B),
        _HYBRID,
        replace(_HYBRID, name="qwen3.8-27b", source=shapes.QWEN3_8_27B, long_sequences=(32768,)),
        replace(_HYBRID, name="ministral-3-8b", source=shapes.MINISTRAL_3_8B),
        replace(_HYBRID, name="mistral-small-24b", source=shapes.MISTRAL_SMALL_24B, long_sequences=(32768,)),
        _EXPERTS,
        replace(_EXPERTS, name="qwen3.6-35b-a3b", source=shapes.QWEN3_6_35B_A3B),
        replace(_EXPERTS, name="qwen4-35b-a3b", source=shapes.QWEN4_35B_A3B),
        replace(_EXPERTS, name="gpt-oss-20b", source=shapes.GPT_OSS_20B),
        _LARGEST_EXPERTS,
        replace(_HYBRID, name="gemma4-e4b", source=shapes.GEMMA4_E4B),
        replace(_HYBRID, name="gemma4-31b", source=shapes.GEMMA4_31B, long_sequences=(32768,)),
        replace(_EXPERTS, name="gemma4-26b-a4b", source=shapes.GEMMA4_26B_A4B),
    )
}


@dataclass(frozen=True)
class Plan:
    """What one run of the benchmark was asked to do."""

    preset: Preset
    # These name the workloads and baselines, in the order to run them.
    names: tuple[str, ...]
    output: Path
    # This limits one lap, or one client's script.
    timeout_s: float
    server_flags: tuple[str, ...] = ()
    # With None, the server starts from an empty cache.
    compile_cache: Path | None = None
    # These numbers of laps replace the preset's, by workload.
    laps: dict[str, int] = field(default_factory=dict)
    vllm_python: str = sys.executable
    unsloth_python: str = sys.executable
    # If this is set, the drafts of a random MTP head are accepted at this rate, and all figures are labelled.
    simulated_acceptance: float | None = None
    # These are arguments of vLLM's `LLM`, which overrule the benchmark's own.
    vllm_options: dict[str, Any] = field(default_factory=dict)
