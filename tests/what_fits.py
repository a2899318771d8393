"""Makes the table of the guide "What fits on my GPU" from the memory plan, as `warmloop doctor` does."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

from engine.bench import shapes
from engine.cli.doctor.machine import Gpu
from engine.cli.doctor.planning import PlannedWorker
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.records.weights import AdapterSpec
from engine.system.toolchain import ADA
from engine.worker.memory.plan import GIB
from engine.worker.memory.planner import USUAL_RANK
from engine.worker.training.capacity import largest_rank

# A card that is sold with so many GB reports about so many GiB.
CARDS = {16: 15.6, 24: 23.6, 32: 31.3, 48: 44.4, 80: 79.2, 141: 139.8}
MODELS = {
    "Qwen3.5-4B": (shapes.QWEN3_5_4B, [None]),
    "Qwen3.5-9B": (shapes.QWEN3_5_9B, [None, "fp8", "nvfp4"]),
    "Qwen3.8-27B": (shapes.QWEN3_8_27B, [None, "fp8", "nvfp4"]),
    "Qwen3-30B-A3B": (shapes.QWEN3_30B_A3B, [None, "fp8", "nvfp4"]),
    "Qwen3.6-35B-A3B": (shapes.QWEN3_6_35B_A3B, [None, "fp8", "nvfp4"]),
    "Qwen4-35B-A3B": (shapes.QWEN4_35B_A3B, [None, "fp8", "nvfp4"]),
    "gpt-oss-20b": (shapes.GPT_OSS_20B, ["mxfp4"]),
    "gpt-oss-120b": (shapes.GPT_OSS_120B, ["mxfp4"]),
    "Gemma 4 E4B": (shapes.GEMMA4_E4B, [None, "nvfp4"]),
    "Gemma 4 31B": (shapes.GEMMA4_31B, [None, "nvfp4"]),
}
HEADER = ["Model", "`--quantize`", *(f"{size} GB" for size in CARDS)]
_LEAST_TOKENS = 1024


def rows():
    return [_row(name, shape, each) for name, (shape, formats) in MODELS.items() for each in formats]


def _row(name, shape, quantize):
    context = shapes.text_config(shape)["max_position_embeddings"]
    with tempfile.TemporaryDirectory() as folder:
        for file, content in shapes.published_files(shape).items():
            Path(folder, file).write_text(json.dumps(content))
        settings = WorkerSettings(
            base_model=folder, random_weights=True, quantize=quantize, max_sequence_length=context
        )
        worker = PlannedWorker(settings, Gpu("", 0, ADA, is_in_this_machine=False))
        return [name, f"`{quantize}`" if quantize else "", *(_cell(worker, size, context) for size in CARDS.values())]


def _cell(worker, gpu_gib, context):
    try:
        # Working out the error's advice would take longer than all the rest.
        with patch("engine.worker.memory.limit.flags_that_fit", lambda *_: []):
            plan = worker.plan(int(gpu_gib * GIB))
    except StartupError:
        return ""
    tokens = min(plan.longest_context, context)
    rank, spec = plan.context_rank, AdapterSpec(1, 0, expert_layout="shared_outer")
    if tokens < _LEAST_TOKENS or largest_rank(worker.model, plan, spec) < rank:
        return ""
    return f"{_rounded_down(tokens) // 1024}k" + (f" at rank {rank}" if rank < USUAL_RANK else "")


def _rounded_down(number):
    """Returns the number with only its two highest bits, so that a small change to the plan leaves the table alone."""
    shift = max(number.bit_length() - 2, 0)
    return number >> shift << shift
