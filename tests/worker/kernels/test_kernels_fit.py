"""What the kernels ask of a GPU, seen by compiling them without one."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker import device
from engine.worker.kernels.triton import sizes
from tests.worker.kernels.compile_only import LEAST_FP8_CAPABILITY, SHARED_MEMORY_BYTES, TENSOR_MEMORY_COLUMNS

pytestmark = pytest.mark.slow

HOPPER_ONLY = {"fp8_experts._fp8_matmul"}
PIPELINED_FROM_REGISTERS = re.compile(r"warp_group_dot .*: tensor<.*\n.*warp_group_dot_wait .*pendings = [1-9]")


def compiled(capability, folder):
    """Returns what each variant of each kernel needs."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.worker.kernels.compile_only", str(capability), folder / "kernels.json"]
    subprocess.run(command, env=environment, check=True)
    return json.loads((folder / "kernels.json").read_text())


def kernel_names():
    """Returns the names of the jitted functions that no other one calls."""
    files = Path(sizes.__file__).parent.glob("*.py")
    functions = [(file.stem, each) for file in files for each in ast.parse(file.read_text()).body]
    jitted = [(module, each) for module, each in functions if "@triton.jit" in ast.unparse(each)]
    nodes = [(module, node) for module, each in jitted for node in ast.walk(each)]
    called = {ast.unparse(node.func) for _, node in nodes if isinstance(node, ast.Call)}
    called = {name.rpartition(".")[2] for name in called if not name.startswith(("tl.", "_"))}
    # A private function is used only in its own module, where a reduction may also take it without calling it.
    private = {(module, node.id) for module, node in nodes if isinstance(node, ast.Name) and node.id.startswith("_")}
    names = {(module, each.name) for module, each in jitted} - private
    return {f"{module}.{name}" for module, name in names if name not in called}


@pytest.mark.parametrize("capability", [80, 86, 89, 100, 120])
def test_every_kernel_compiles_and_fits_the_memory_of_each_generation(capability, tmp_path):
    kernels = compiled(capability, tmp_path)

    left_out = kernel_names() - {each["name"] for each in kernels.values()}
    assert left_out == HOPPER_ONLY | ({"rows._quantize"} if capability < LEAST_FP8_CAPABILITY else set())
    most_bytes = SHARED_MEMORY_BYTES[capability]
    assert {variant: each["shared"] for variant, each in kernels.items() if each["shared"] > most_bytes} == {}
    assert [variant for variant, each in kernels.items() if each["tensor_memory"] > TENSOR_MEMORY_COLUMNS] == []


def test_no_loop_goes_on_while_a_hopper_may_still_read_an_operand_in_registers(tmp_path):
    """The race is too rare for a test on a GPU to show it every time."""
    awaited, unawaited = set(), set()
    kernels = compiled(90, tmp_path).values()
    assert {each["name"] for each in kernels} == kernel_names()
    for kernel in kernels:
        name, code = kernel["name"], kernel["code"]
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
