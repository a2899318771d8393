"""What one run of the benchmark was asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

from engine.bench.presets import Preset


@dataclass(frozen=True)
class Plan:
    preset: Preset
    names: tuple[str, ...]  # of workloads and baselines, in order
    output: Path
    timeout_s: float  # for one lap, or one script
    server_flags: tuple[str, ...] = ()
    compile_cache: Path | None = None  # None starts from an empty one
    laps: dict[str, int] = field(default_factory=dict)  # by name, in place of the preset's
