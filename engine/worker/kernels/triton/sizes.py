"""The limits and the arithmetic that size a launch. Triton's own two functions take microseconds a call on the host."""

import torch

# One program may use 227 KiB on an H100, 163 on an A100, and 99 on the other cards of Ampere and Ada.
SHARED_MEMORY_BYTES = 227 << 10
MULTIPROCESSORS = 132
if torch.cuda.is_available():
    SHARED_MEMORY_BYTES = torch.cuda.get_device_properties().shared_memory_per_block_optin  # type: ignore[attr-defined]
    MULTIPROCESSORS = torch.cuda.get_device_properties().multi_processor_count
IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9

# CUDA allows so many programs along a grid's second and third axes.
MOST_PROGRAMS = 65535


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
