"""Repeats a run's workloads with several numbers of replicas, and compares each number's figures with the first's."""

from dataclasses import replace

from engine.bench.presets import Preset
from engine.bench.report import Figure

_RL_STEPS = ("reason", "agent", "tail", "turns")
# These workloads can be run with several numbers of replicas.
SCALED_WORKLOADS = ("decode", "tenants", "solo", *_RL_STEPS, "rollouts", "ladder", "requests")


def sized_for(preset: Preset, replicas: int | None) -> Preset:
    """Returns the preset, whose workloads are multiplied by the number of replicas if it asks for weak scaling."""
    if not (replicas and preset.weak_scaling):
        return preset
    decode, tenants, solo = preset.decode, preset.tenants, preset.solo
    steps = {name: getattr(preset, name) for name in _RL_STEPS}
    return replace(
        preset,
        decode=replace(decode, adapters=replicas * decode.adapters, sequences=replicas * decode.sequences),
        tenants=replace(tenants, tenants=replicas * tenants.tenants),
        solo=replace(solo, sequences=replicas * solo.sequences),
        **{name: replace(shape, prompts=replicas * shape.prompts) for name, shape in steps.items()},
    )


def labelled(figure: Figure, replicas: int, first_replicas: int) -> Figure:
    """Returns the figure under a name with its number of replicas. A rate is compared with that of the first number."""
    is_rate = figure.unit.endswith("/s")
    against = (_label(figure, first_replicas),) if is_rate else ()
    return replace(figure, name=_label(figure, replicas), against=against)


def _label(figure: Figure, replicas: int) -> str:
    return f"{figure.name}, 1 replica" if replicas == 1 else f"{figure.name}, {replicas} replicas"
