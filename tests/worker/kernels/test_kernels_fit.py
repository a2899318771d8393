"""What the kernels ask of a GPU, seen by compiling them without one."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker import device
from tests.worker.kernels.compile_only import SHARED_MEMORY_BYTES

pytestmark = pytest.mark.slow

PIPELINED_FROM_REGISTERS = re.compile(r"warp_group_dot .*: tensor<.*\n.*warp_group_dot_wait .*pendings = [1-9]")


def compiled(cache, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.worker.kernels.compile_only", *arguments]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def test_every_kernel_fits_the_shared_memory_of_an_ada_card(tmp_path):
    """The family with the widest heads, a recurrent layer and experts."""
    kernels = compiled(tmp_path, "Ada", "qwen3_5_moe_text")
    assert len({name for name, _, _ in kernels}) > 25
    assert {name: size for name, size, _ in kernels if size > SHARED_MEMORY_BYTES["Ada"]} == {}


@pytest.mark.parametrize(("model_type", "quantize"), [("qwen3_5_moe_text", "fp8"), ("gpt_oss", "mxfp4")])
def test_no_loop_goes_on_while_a_hopper_may_still_read_an_operand_in_registers(model_type, quantize, tmp_path):
    """The race is too rare for a test on a GPU to show it every time."""
    awaited, unawaited = set(), set()
    for name, _, code in compiled(tmp_path, "Hopper", model_type, quantize):
        for found in PIPELINED_FROM_REGISTERS.finditer(code):
            rest_of_loop = code[found.end() :].partition("scf.yield")[0]
            (awaited if "wgmma.wait_group.sync.aligned 0" in rest_of_loop else unawaited).add(name)
    assert unawaited == set()
    assert awaited


@pytest.mark.parametrize("setting", ["quantize", "kv_cache_dtype"])
def test_fp8_is_refused_by_name_on_ampere(setting, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    with pytest.raises(StartupError, match="FP8 needs an Ada"):
        device.Device(WorkerSettings(**{setting: "fp8"}))
