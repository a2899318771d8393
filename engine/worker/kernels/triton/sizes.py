"""Arithmetic for launches. On the host, Triton's own two functions take microseconds a call."""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
