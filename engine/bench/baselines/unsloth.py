"""Measures training with Unsloth. All tenants use one adapter, so that swapping is free."""

from collections.abc import Iterator
from functools import partial

from engine.bench.baselines import UNSLOTH
from engine.bench.baselines.other_python import program
from engine.bench.children import BenchError, in_child
from engine.bench.data import batches, token_count
from engine.bench.model import adapted_names, save_random_weights, skeleton
from engine.bench.presets import TrainingShape
from engine.bench.report import RATE, Figure
from engine.bench.rig import Rig
from engine.bench.shapes import text_config
from engine.bench.target import ADAM
from engine.bench.tokenizer import write_tokenizer
from engine.records.weights import LORA_ALPHA

# Unsloth compiles in its first step, and again when it meets a second shape.
_WARM_UP_ROUNDS = 2


def unsloth(rig: Rig, rank: int, workloads: dict[str, TrainingShape]) -> Iterator[Figure]:
    """Yields a figure for each workload. Activations are recomputed only if they do not fit."""
    rig.stop()
    source = _checkpoint(rig)
    left = dict(workloads)
    try:
        for figure in _measure(rig, source, rank, workloads, recomputes=False):
            del left[figure.workload]
            yield figure
    except BenchError as error:
        if "OutOfMemoryError" not in str(error):
            raise
        yield from _measure(rig, source, rank, left, recomputes=True)


def _checkpoint(rig: Rig) -> str:
    """Returns a model with saved weights and a tokenizer, since Unsloth can load no other."""
    preset = rig.preset
    if isinstance(preset.source, str):
        return rig.model.source
    folder = rig.scratch / "checkpoint"
    if not folder.exists():
        in_child(partial(save_random_weights, rig.model, preset, folder), rig.timeout_s, preset.device)
        write_tokenizer(folder, rig.model.vocab_size, text_config(preset.source)["eos_token_id"])
    return str(folder)


def _measure(
    rig: Rig, source: str, rank: int, workloads: dict[str, TrainingShape], *, recomputes: bool
) -> Iterator[Figure]:
    settings = {
        "model": source,
        "dtype": rig.preset.dtype,
        "longest": max(shape.longest for shape in workloads.values()),
        "lora": {"r": rank, "lora_alpha": LORA_ALPHA, "target_modules": adapted_names(skeleton(source))},
        "learning_rate": ADAM.learning_rate,
        "recomputes": recomputes,
    }
    with program(rig, rig.plan.unsloth_python, "train_with_unsloth", **settings) as ask:
        for workload, shape in workloads.items():
            streams = [batches(shape, rig.model.vocab_size, tenant) for tenant in range(shape.tenants)]
            rates = []
            for _ in range(_WARM_UP_ROUNDS + rig.preset.laps):
                steps = [next(stream) for stream in streams]
                elapsed_s = ask(batches=[[sequence[:-1].tolist() for sequence in batch] for batch in steps])
                rates.append(sum(map(token_count, steps)) / elapsed_s)
            details = {"recomputes_activations": recomputes}
            yield Figure(workload, UNSLOTH, RATE, rates[_WARM_UP_ROUNDS:], details=details)
