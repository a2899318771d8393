"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "fail"]  # it will serve; it will, but worse than it could; it will not
    topic: str
    text: str


def in_gib(size_bytes: float) -> str:
    return f"{size_bytes / (1 << 30):,.1f} GiB"
