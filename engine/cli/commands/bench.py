"""`warmloop bench` chooses what to measure, runs the benchmark and prints its table."""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console

from engine.bench.children import start_importing
from engine.bench.presets import MEASUREMENT_NAMES, PEERS, PRESETS, Plan, Preset
from engine.bench.replicas import SCALED_WORKLOADS
from engine.bench.shapes import first_layers, text_config
from engine.bench.simulated_drafts import PUBLISHED_ACCEPTANCE, SIMULATED_WORKLOADS, with_simulated_drafts
from engine.records.errors import ServerError, UserError

_PIPED_WIDTH = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--preset", choices=PRESETS, default="cpu", help="The model and the workloads' sizes. [%(default)s]")
    add(
        "--only",
        nargs="+",
        type=_measurement,
        metavar="NAME[:LAPS]",
        help=f"Workloads and baselines, in the order to run them, as in `tenants reason:1`: "
        f"{', '.join(MEASUREMENT_NAMES)}. Unset, the preset decides.",
    )
    add("--skip", nargs="+", choices=MEASUREMENT_NAMES, default=[], metavar="NAME", help="Leave these out.")
    add("--base-model", metavar="TEXT", help="Hub name or folder, in place of the preset's model.")
    add("--layers", type=_count, metavar="N", help="Keep only the first layers of the preset's model.")
    add("--rank", type=_count, metavar="N", help="The rank of every adapter, in place of the preset's.")
    add(
        "--decode-tokens",
        type=_count,
        nargs=2,
        metavar=("PROMPT", "NEW"),
        help="The tokens of each sequence in `decode`.",
    )
    add("--long-sequences", type=_count, nargs="+", metavar="TOKENS", help="The lengths that `longest` tries.")
    add("--dtype", choices=("float32", "bfloat16"), help="The dtype of the server and the baselines.")
    add("--laps", type=_count, metavar="N", help="Timed laps of each workload.")
    add("--lap-seconds", type=float, metavar="NUMBER", help="How long tenants keep starting steps in a lap.")
    add("--replicas", type=_count, nargs="+", metavar="N", help="Run the workloads with each number of replicas.")
    add(
        "--weak-scaling",
        action=argparse.BooleanOptionalAction,
        help="Multiply each workload by the number of replicas. Unset, the preset decides.",
    )
    add("--agent-processes", type=_count, metavar="N", help="Client processes that play an RL step's episodes.")
    add("--timeout", type=float, default=900, metavar="NUMBER", help="Seconds until a lap is given up. [%(default)s]")
    add("--vllm-executable", default="vllm", metavar="TEXT", help="vLLM's command, for `vllm-sampler`. [%(default)s]")
    add("--vllm-python", type=_python, default=sys.executable, metavar="PATH", help="The Python that has vLLM.")
    add("--vllm-options", type=_json_object, default={}, metavar="JSON", help="Arguments of vLLM's `LLM`.")
    add("--unsloth-python", type=_python, default=sys.executable, metavar="PATH", help="The Python that has Unsloth.")
    add(
        "--simulated-acceptance",
        type=_rate,
        nargs="?",
        const=PUBLISHED_ACCEPTANCE,
        metavar="RATE",
        help="Give the preset's model a random MTP head, whose draft tokens are accepted at about this rate. Without "
        "RATE, it is %(const)s, which gives as many tokens a pass as published for Qwen3.5-9B.",
    )
    add("--compile-cache-dir", type=Path, metavar="PATH", help="The server's compile cache. Unset, it starts empty.")
    add(
        "--serve-flags",
        type=shlex.split,
        default=[],
        metavar="TEXT",
        help="Further flags for the server, as in --serve-flags='--no-compile'.",
    )
    add(
        "--output",
        type=Path,
        default=Path("bench.json"),
        help="Where to write the figures. The server's log is put beside them. [%(default)s]",
    )
    add("--plot", type=Path, metavar="PATH", help="Draw the `sweep` workload into this image file.")


def run(arguments: argparse.Namespace) -> None:
    preset = _preset(arguments)
    pythons = {"vllm": arguments.vllm_python, "unsloth": arguments.unsloth_python}
    only = arguments.only or [
        (name, None) for name in preset.measurements if name not in PEERS or _is_installed(name, pythons[name])
    ]
    names = [name for name, _ in only if name not in arguments.skip]
    if arguments.simulated_acceptance:
        preset = with_simulated_drafts(preset, arguments.simulated_acceptance)
        names = _names_within(SIMULATED_WORKLOADS, "--simulated-acceptance", names, is_chosen=bool(arguments.only))
    if preset.replicas:
        names = _names_within(SCALED_WORKLOADS, "a comparison of replicas", names, is_chosen=bool(arguments.only))
    laps = {name: laps for name, laps in only if laps}
    if arguments.plot:
        _check_plot(names)
    for path in filter(None, [arguments.output, arguments.plot]):
        if not path.parent.is_dir():
            raise UserError(f"{path} cannot be written, since there is no folder {path.parent}")

    server_flags = ["--vllm-executable", arguments.vllm_executable]
    if not (isinstance(preset.source, str) or arguments.simulated_acceptance):
        # With tied embeddings, random weights repeat their last token, which lookup drafts would always get right.
        server_flags += ["--speculation", "off"]

    start_importing()
    # This imports torch, which `--help` should not wait for.
    from engine.bench.run import run

    plan = Plan(
        preset,
        tuple(names),
        arguments.output,
        arguments.timeout,
        server_flags=(*server_flags, *arguments.serve_flags),
        compile_cache=arguments.compile_cache_dir,
        laps=laps,
        simulated_acceptance=arguments.simulated_acceptance,
        vllm_python=arguments.vllm_python,
        unsloth_python=arguments.unsloth_python,
        vllm_options=arguments.vllm_options,
    )
    report = run(plan)
    Console(width=None if Console().is_terminal else _PIPED_WIDTH).print(report.table())
    if arguments.plot and "sweep" not in report.failures:
        from engine.bench.plot import plot_sweep

        plot_sweep(report, arguments.plot)
    if report.failures:
        raise ServerError("; ".join(f"{name} failed: {reason}" for name, reason in report.failures.items()))


def _count(text: str) -> int:
    with suppress(ValueError):
        if int(text) >= 1:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 0.01 <= float(text) <= 0.99:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.01 to 0.99")


def _names_within(allowed: tuple[str, ...], purpose: str, names: list[str], is_chosen: bool) -> list[str]:
    """Returns the names that are allowed. Any other is left out, or refused if the user chose it."""
    if is_chosen and (others := [name for name in names if name not in allowed]):
        raise UserError(f"{purpose} is for {', '.join(allowed)}, not for {others[0]}")
    return [name for name in names if name in allowed]


def _python(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a program")
    # A link is not resolved, since a virtual environment's Python is one.
    return str(Path(found).absolute())


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


def _is_installed(package: str, python: str) -> bool:
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return subprocess.run([python, "-c", code]).returncode == 0


def _measurement(text: str) -> tuple[str, int | None]:
    name, colon, laps = text.partition(":")
    if name not in MEASUREMENT_NAMES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(MEASUREMENT_NAMES)}")
    return name, _count(laps) if colon else None


def _preset(arguments: argparse.Namespace) -> Preset:
    """Returns the named preset with the changes that the flags ask for."""
    given = {
        "source": arguments.base_model,
        "dtype": arguments.dtype,
        "laps": arguments.laps,
        "lap_s": arguments.lap_seconds,
        "long_sequences": arguments.long_sequences,
        "replicas": arguments.replicas and tuple(arguments.replicas),
        "agent_processes": arguments.agent_processes,
        "weak_scaling": arguments.weak_scaling,
    }
    preset = replace(PRESETS[arguments.preset], **{name: value for name, value in given.items() if value is not None})
    if rank := arguments.rank:
        tenants, decode = replace(preset.tenants, rank=None), replace(preset.decode, rank=None)
        preset = replace(preset, rank=rank, tenants=tenants, decode=decode)
    if arguments.decode_tokens:
        prompt, new = arguments.decode_tokens
        decode = replace(preset.decode, prompt_tokens=prompt, new_tokens=new)
        preset = replace(preset, decode=decode, generated_tokens=min(new, preset.generated_tokens))
    return with_layers(preset, arguments.layers) if arguments.layers else preset


def with_layers(preset: Preset, layers: int) -> Preset:
    if isinstance(preset.source, str):
        raise UserError(f"--layers cuts only a preset's model of random weights, not {preset.source}")
    if layers > (most := text_config(preset.source)["num_hidden_layers"]):
        raise UserError(f"--layers is {layers}, but {preset.name} has {most}")
    return replace(preset, source=first_layers(preset.source, layers))


def _check_plot(names: list[str]) -> None:
    if "sweep" not in names:
        raise UserError("--plot draws the `sweep` workload: name it after --only")
    if not find_spec("matplotlib"):
        raise UserError("--plot needs matplotlib: pip install matplotlib")
