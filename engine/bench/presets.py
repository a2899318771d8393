"""The models that are measured, and the size of each workload on them."""

from dataclasses import dataclass, replace

from engine.bench import shapes
from engine.records.launch import WorkerSettings


@dataclass(frozen=True)
class Training:
    """Each step of each tenant is one `forward_backward` and one `optim_step`."""

    tenants: int
    sequences: int
    shortest: int
    longest: int
    rank: int | None = None  # in place of the preset's


@dataclass(frozen=True)
class Decoding:
    """Each sequence has its own prompt, and the prefill is timed too."""

    adapters: int
    sequences: int
    prompt_tokens: int
    new_tokens: int
    rank: int | None = None  # in place of the preset's
    top_p: float = 1


@dataclass(frozen=True)
class Rollouts:
    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Preset:
    name: str
    source: str | shapes.Shape  # a Hub name or folder; or a config.json, whose weights are then random
    device: str
    dtype: str
    rank: int
    tenants: Training
    solo: Training
    decode: Decoding
    generated_tokens: int  # stands in for `decode.new_tokens` in PEFT, where those would take minutes
    reason: Rollouts
    agent: Rollouts
    rl: Rollouts
    rl_tenants: tuple[int, ...]
    sweep_tenants: tuple[int, ...]
    long_sequences: tuple[int, ...]  # the lengths that `longest` tries
    crowd_tenants: int
    new_shapes: tuple[tuple[int, int], ...]  # ranks and lengths that a warm runtime has not met
    measurements: tuple[str, ...]  # the workloads and baselines that run unless others are asked for
    laps: int = 3
    lap_s: float = 1.5
    oracle_fits: bool = True  # whether a float32 copy fits beside the server, and PEFT has its adapters' layout
    server_flags: tuple[str, ...] = ()


_CORE = ("latency", "numerics", "tenants", "solo", "decode")
_STEPS = ("top-p", "reason", "agent")
_PEFT = ("peft", "tuned-peft", "generate")

MEASUREMENT_NAMES = (
    "start",
    *_CORE,
    *_STEPS,
    *("rl", "sweep", "growth", "requests", "neighbours"),
    *("longest", "crowd", "memory", "restart", "durability", "routing"),
    *_PEFT,
    "vllm",
)

_SMALL = Preset(
    name="qwen3-0.6b",
    source=shapes.QWEN3_0_6B,
    device="cuda",
    dtype="bfloat16",
    rank=32,
    tenants=Training(tenants=8, sequences=4, shortest=64, longest=384),
    solo=Training(tenants=1, sequences=4, shortest=1024, longest=1024),
    decode=Decoding(adapters=8, sequences=64, prompt_tokens=128, new_tokens=256),
    generated_tokens=32,
    reason=Rollouts(prompts=32, samples=8, prompt_tokens=256, new_tokens=1024),
    agent=Rollouts(prompts=4, samples=16, prompt_tokens=2048, new_tokens=128),
    rl=Rollouts(prompts=4, samples=8, prompt_tokens=64, new_tokens=64),
    rl_tenants=(1, 8, 32),
    sweep_tenants=(1, 2, 4, 8, 16, 32),
    long_sequences=(32768,),
    crowd_tenants=64,
    new_shapes=((1, 3), (7, 97), (16, 333), (48, 1500), (128, 700), (32, 5000)),
    measurements=(*_CORE, *_STEPS, "rl", "sweep", "growth", "requests", "restart", "durability", *_PEFT),
)

_LARGE = replace(
    _SMALL,
    name="qwen3-8b",
    source=shapes.QWEN3_8B,
    rl_tenants=(1, 8),
    sweep_tenants=(1, 2, 4, 8, 16),
    long_sequences=(32768, 98304),
    measurements=(*_CORE, *_STEPS, "neighbours", "longest", "crowd", "restart", *_PEFT),
    lap_s=2,
    oracle_fits=False,
    server_flags=("--host-cache-gb", "64"),
)

_HYBRID = replace(
    _LARGE,
    name="qwen3.5-9b",
    source=shapes.QWEN3_5_9B,
    measurements=(*_CORE, *_STEPS, "longest", *_PEFT),
)

_EXPERTS = replace(
    _LARGE,
    name="qwen3-30b-a3b",
    source=shapes.QWEN3_30B_A3B,
    tenants=replace(_LARGE.tenants, rank=8),
    decode=replace(_LARGE.decode, rank=8),
    long_sequences=(32768,),
    measurements=("start", "numerics", "tenants", "solo", "decode", *_STEPS, "routing", *_PEFT),
)

_CPU = Preset(
    name="cpu",
    source=WorkerSettings().base_model,
    device="cpu",
    dtype="float32",
    rank=8,
    tenants=Training(tenants=4, sequences=4, shortest=32, longest=192),
    solo=Training(tenants=1, sequences=4, shortest=256, longest=256),
    decode=Decoding(adapters=4, sequences=32, prompt_tokens=32, new_tokens=64),
    generated_tokens=64,
    reason=Rollouts(prompts=4, samples=8, prompt_tokens=16, new_tokens=64),
    agent=Rollouts(prompts=1, samples=8, prompt_tokens=256, new_tokens=12),
    rl=Rollouts(prompts=4, samples=8, prompt_tokens=8, new_tokens=8),
    rl_tenants=(1, 8),
    sweep_tenants=(1, 2, 4, 8),
    long_sequences=(4096,),
    crowd_tenants=16,
    new_shapes=((1, 3), (7, 33), (128, 70)),
    measurements=(*_CORE, "peft", "generate", "vllm"),
    lap_s=10,
)

_TINY = replace(
    _CPU,
    name="tiny",
    source=shapes.TINY,
    tenants=Training(tenants=2, sequences=2, shortest=8, longest=24),
    solo=Training(tenants=1, sequences=2, shortest=32, longest=32),
    decode=Decoding(adapters=2, sequences=4, prompt_tokens=8, new_tokens=8),
    generated_tokens=8,
    reason=Rollouts(prompts=2, samples=2, prompt_tokens=8, new_tokens=16),
    agent=Rollouts(prompts=1, samples=4, prompt_tokens=32, new_tokens=4),
    rl_tenants=(1, 2),
    sweep_tenants=(1, 2),
    long_sequences=(1024,),
    crowd_tenants=6,
    measurements=tuple(name for name in MEASUREMENT_NAMES if name not in ("start", "memory", "routing", "vllm")),
    lap_s=0.5,
    server_flags=("--max-resident-adapters", "4"),
)

_TINY_EXPERTS = replace(
    _TINY,
    tenants=replace(_TINY.tenants, rank=4),
    decode=replace(_TINY.decode, rank=4),
    measurements=_EXPERTS.measurements,
    oracle_fits=False,
)

PRESETS = {
    preset.name: preset
    for preset in (
        _CPU,
        _TINY,
        replace(_TINY_EXPERTS, name="tiny-hybrid", source=shapes.TINY_HYBRID),
        replace(_TINY_EXPERTS, name="tiny-gpt-oss", source=shapes.TINY_GPT_OSS),
        _SMALL,
        _LARGE,
        replace(_HYBRID, name="qwen3.5-4b", source=shapes.QWEN3_5_4B),
        _HYBRID,
        replace(_HYBRID, name="qwen3.8-27b", source=shapes.QWEN3_8_27B, long_sequences=(32768,)),
        _EXPERTS,
        replace(_EXPERTS, name="qwen3.6-35b-a3b", source=shapes.QWEN3_6_35B_A3B),
        replace(_EXPERTS, name="gpt-oss-20b", source=shapes.GPT_OSS_20B),
    )
}
