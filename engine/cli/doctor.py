"""`warmloop doctor`: takes the settings of `warmloop serve`, and says how that server would fare here."""

import argparse
from collections.abc import Iterator

from engine.cli.flags import add_settings, config_from
from engine.cli.imports import gc_paused
from engine.config import Config
from engine.doctor.finding import Finding
from engine.logs import LogStyle, configure_logs
from engine.model_info import read_model_info
from engine.placement.plan import PlacementPlan
from engine.records.errors import StartupError, UserError
from engine.service import worker_settings

_AMPERE = (8, 0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A model is looked at only if --base-model is set. Only its config is read."
    parser.add_argument(
        "--gpu-gib", type=float, metavar="NUMBER", help="Plan for a GPU of this size, as 79.2 for an H100."
    )
    add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.gpu_gib is not None and not 0 < arguments.gpu_gib < 1e6:
        raise UserError(f"--gpu-gib is {arguments.gpu_gib}, but must be a size above 0")
    configure_logs(LogStyle("warning"))
    failures = []
    for finding in _examine(config_from(arguments), arguments.gpu_gib):
        print(f"{finding.verdict:<5} {finding.topic:<15} {finding.text}", flush=True)
        failures += [finding.topic] if finding.verdict == "fail" else []
    if failures:
        raise StartupError(f"the server would not work here: see {', '.join(failures)}")


def _examine(config: Config, gpu_gib: float | None) -> Iterator[Finding]:
    plan = PlacementPlan.of(config, config, config.data_dir, config.data_dir)
    with gc_paused():
        from engine.doctor.machine import Gpu, check_machine, find_gpus  # brings torch

    gpus = find_gpus()
    yield from check_machine(config, plan, gpus)
    if "base_model" not in config.model_fields_set:
        return
    try:
        info = read_model_info(config)
    except StartupError as error:
        yield Finding("fail", "model", str(error))
        return
    with gc_paused():
        from engine.doctor.model import check_model

    gpu = min(gpus, key=lambda each: each.memory_bytes) if gpus and config.device != "cpu" else None
    if gpu_gib:
        gpu = Gpu(f"a GPU of {gpu_gib:g} GiB", int(gpu_gib * (1 << 30)), _AMPERE)
    plan = PlacementPlan.of(config, worker_settings(config, info), config.data_dir, config.data_dir)
    yield from check_model(info, plan, gpu)
