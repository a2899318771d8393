"""What the kernels ask of GPUs that are smaller or older than an H100."""

import json
import os
import subprocess
import sys

import pytest
import torch

from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker import device
from tests.worker.small_card import SHARED_MEMORY_BYTES

pytestmark = pytest.mark.slow


def test_every_kernel_fits_the_shared_memory_of_an_ada_card(tmp_path):
    """The family with the widest heads, a recurrent layer and experts."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.worker.small_card", "qwen3_5_moe_text"]

    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    needs = json.loads(printed.splitlines()[-1])
    assert len(needs) > 25
    assert {name: size for name, size in needs.items() if size > SHARED_MEMORY_BYTES} == {}


@pytest.mark.parametrize("setting", ["quantize", "kv_cache_dtype"])
def test_fp8_is_refused_by_name_on_ampere(setting, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    with pytest.raises(StartupError, match="FP8 needs an Ada"):
        device.Device(WorkerSettings(**{setting: "fp8"}))
