"""`warmloop chaos` injects random faults into a server of its own, and says whether any tenant could tell."""

import argparse
import logging
import os
import shlex
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from engine.bench.presets import PRESETS
from engine.cli.commands.bench import with_layers
from engine.records.errors import ServerError, UserError, WarmloopError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kills", type=int, default=10, metavar="N", help="Times that a worker or the server is killed. [%(default)s]")
    add("--hangs", type=int, metavar="N", help="Times that a worker is frozen. Unset: one for every five kills.")
    add("--full-disks", type=int, metavar="N", help="Times that no file can be written; Linux only. Unset: as --hangs.")
    add("--tenants", type=int, default=4, metavar="N", help="SDK clients that train and sample. [%(default)s]")
    add("--rl", action="store_true", help="Tenants train on their own stale samples, with stable_reinforce.")
    add("--seed", type=int, default=0, metavar="N", help="Decides the scripts, victims and delays. [%(default)s]")
    add("--preset", choices=PRESETS, help="Serve this model of `warmloop bench`. Unset: a tiny one in float32.")
    add("--layers", type=int, metavar="N", help="Keep only the first layers of the preset's model.")
    add(
        "--serve-flags",
        type=shlex.split,
        default=[],
        metavar="TEXT",
        help="Further flags for the server, as in --serve-flags='--placement ray'.",
    )


def run(arguments: argparse.Namespace) -> None:
    faults = _faults(arguments)
    for name in ("tenants", "layers"):
        if (count := getattr(arguments, name)) is not None and count < 1:
            raise UserError(f"--{name} is {count}, but must be at least 1")
    preset = PRESETS.get(arguments.preset)
    if arguments.layers:
        if not preset:
            raise UserError("--layers cuts a preset's model: name one with --preset")
        preset = with_layers(preset, arguments.layers)
    os.environ["TINKER_TELEMETRY"] = "0"

    # This imports torch, which `--help` should not wait for.
    from engine.bench.chaos import TOLERANCE, run_chaos

    # The SDK would log every pause and refusal.
    logging.getLogger("tinker").setLevel(logging.CRITICAL)
    folder = Path(tempfile.mkdtemp(prefix="warmloop-chaos-"))
    try:
        with Progress(console=Console(stderr=True)) as progress:
            bar = progress.add_task("Faults", total=faults.total())
            report = run_chaos(
                folder,
                preset=preset,
                faults=faults,
                tenants=arguments.tenants,
                seed=arguments.seed,
                reinforces=arguments.rl,
                flags=arguments.serve_flags,
                on_fault=lambda: progress.advance(bar),
            )
        faults, recovery_s = report.faults, report.recovery_s
        print(f"Worker kills: {faults['worker']}. Server kills: {faults['server']}. Drains: {faults['drain']}.")
        print(f"Hangs: {faults['hang']}. Full disks: {faults['full disk']}, which refused {report.refused} requests.")
        print(f"Seconds until all went on: median {statistics.median(recovery_s):.1f}, worst {max(recovery_s):.1f}.")
        print(f"{arguments.tenants} tenants played {report.rounds} rounds. Their largest gap from undisturbed twins:")
        print(f"{report.result_gap:.1e} in results, {report.state_gap:.1e} in final state.")
        if report.exact:
            print(f"Numerics are exact: {report.other_bits:,} of {report.numbers:,} numbers have other bits; none may.")
        else:
            print(f"Numerics are not exact here, so a gap of {TOLERANCE:.0e} is allowed.")
        if not report.twins_agree:
            raise ServerError("a tenant differs from its twin")
    except WarmloopError as error:
        raise ServerError(f"{error}; the logs and data folders are kept in {folder}") from error
    except KeyboardInterrupt:
        shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)
    print(f"Every tenant equals its twin{', bit for bit' if report.exact else ''}.")


def _faults(arguments: argparse.Namespace) -> Counter[str]:
    kills = arguments.kills
    can_fill = sys.platform == "linux"
    hangs = kills // 5 if arguments.hangs is None else arguments.hangs
    default_full_disks = hangs if can_fill else 0
    full_disks = default_full_disks if arguments.full_disks is None else arguments.full_disks
    if min(kills, hangs, full_disks) < 0 or not (kills or hangs or full_disks):
        raise UserError("--kills, --hangs and --full-disks cannot be negative, and one must be at least 1")
    if full_disks and not can_fill:
        raise UserError("--full-disks needs Linux, where a running process's limits can be changed")
    return Counter({"kill": kills, "hang": hangs, "full disk": full_disks})
