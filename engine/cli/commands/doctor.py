"""`warmloop doctor` takes the settings of `warmloop serve`, and says how that server would fare on this machine."""

import argparse
from collections.abc import Iterator
from itertools import chain

from engine.base_model.info import read_model_info
from engine.cli.doctor.finding import Finding
from engine.cli.flags import add_settings, config_from
from engine.cli.gc_pause import gc_paused
from engine.config import Config
from engine.config.models import model_configs
from engine.lifecycle.arbiter import overfull
from engine.records.errors import StartupError, UserError
from engine.records.launch import TOO_LARGE, LogStyle
from engine.runtime.interface import Demand
from engine.runtime.plan import PlacementPlan
from engine.runtime.shares import divide, memory_demand
from engine.service import worker_settings
from engine.system.logs import configure_logs
from engine.system.toolchain import ADA


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A model is looked at only if --base-model or --extra-model is set. Nothing is loaded."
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
        if finding.verdict == "fail":
            failures.append(finding.topic)
    if failures:
        raise StartupError(f"the server would not work here: see {', '.join(failures)}")


def _examine(config: Config, gpu_gib: float | None) -> Iterator[Finding]:
    configs = model_configs(config)
    plans = [PlacementPlan.of(each, each, config.data_dir, config.data_dir) for each in configs]
    with gc_paused():
        # This imports torch, which `--help` should not wait for.
        from engine.cli.doctor.machine import Gpu, examine_machine, find_gpus

    gpus = find_gpus()
    # Each model's settings are looked at, and a finding that they share is shown once.
    of_machine = (examine_machine(each, plan, gpus) for each, plan in zip(configs, plans, strict=True))
    yield from dict.fromkeys(chain.from_iterable(of_machine))
    if "base_model" not in config.model_fields_set and not config.extra_model:
        return
    try:
        infos = list(map(read_model_info, configs))
    except StartupError as error:
        yield Finding("fail", "model", str(error))
        return
    with gc_paused():
        from engine.cli.doctor.model import examine_model

    workers = map(worker_settings, configs, infos)
    alone = [PlacementPlan.of(c, w, config.data_dir, config.data_dir) for c, w in zip(configs, workers, strict=True)]
    demands = []
    for each, info, plan, plan_alone in zip(configs, infos, divide(alone, bool(gpus or gpu_gib)), alone, strict=True):
        own = [gpu for index, gpu in enumerate(gpus) if index in each.devices] or gpus
        gpu = min(own, key=lambda one: one.memory_bytes) if own and each.device != "cpu" else None
        if gpu_gib:
            gpu = Gpu(f"a GPU of {gpu_gib:g} GiB", int(gpu_gib * (1 << 30)), ADA, is_in_this_machine=False)
        is_length_given = "max_sequence_length" in each.model_fields_set
        findings = list(examine_model(info, plan, gpu, is_length_given))
        if TOO_LARGE in findings[0].text and plan.worker.memory_fraction != plan_alone.worker.memory_fraction:
            # The model does not fit in its share, so it gets the whole device, as it would in the server.
            plan = plan_alone
            findings = list(examine_model(info, plan, gpu, is_length_given))
        demands.append(memory_demand(plan, gpu is not None))
        yield from findings
    if len(configs) > 1:
        yield _sharing({each.served_name: demand for each, demand in zip(configs, demands, strict=True)})


def _sharing(demands: dict[str, Demand]) -> Finding:
    """Returns whether the models can all be warm at once, or which of them would take turns."""
    if not any(demands.values()):
        return Finding("ok", "sharing", "Ray places each model, and they take turns if the cluster is too small")
    if not (devices := overfull(demands.values())):
        return Finding("ok", "sharing", "all models can be warm at once")
    rivals = ", ".join(name for name, demand in demands.items() if devices & demand.keys())
    return Finding("warn", "sharing", f"{rivals} take turns: their shares of {min(devices)} add up to more than 1")
