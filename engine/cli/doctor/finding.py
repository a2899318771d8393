"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    # With "warn" the server works, but worse than it could. With "fail" it does not work.
    verdict: Literal["ok", "warn", "fail"]
    topic: str
    text: str


def in_gib(size_bytes: float) -> str:
    return f"{size_bytes / (1 << 30):,.1f} GiB"
