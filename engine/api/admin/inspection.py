"""Asks a runtime's replicas what they hold and have done, for the status page and the metrics."""

import asyncio
from collections import Counter
from collections.abc import Sequence

import anyio
from msgspec.structs import asdict

from engine.lifecycle.lifecycle import Lifecycle
from engine.records.errors import WarmloopError
from engine.records.wire import Inspect, Usage
from engine.runtime.interface import Link

_INSPECT_TIMEOUT_S = 5


async def measure_usage(lifecycle: Lifecycle) -> list[Usage | None]:
    """Returns each replica's present usage, or only vLLM's. It is None for one that is down or too busy to answer."""
    if lifecycle.data.runtime is None or lifecycle.runtime is None:
        return []
    return await asyncio.gather(*map(_inspect, lifecycle.runtime.inspectable))


def total_usage(usages: Sequence[Usage | None]) -> Usage | None:
    """Returns the sum of the replicas' usages. What is no amount, such as the device's name, is the first one's."""
    answers = [asdict(usage) for usage in usages if usage]
    if not answers:
        return None
    total = answers[0]
    for answer in answers[1:]:
        for name, value in answer.items():
            if isinstance(value, dict):
                sums = Counter(total[name])
                sums.update(value)
                total[name] = dict(sums)
            elif isinstance(value, tuple):
                total[name] = tuple(dict.fromkeys(total[name] + value))
            elif name not in ("device", "exact", "longest_sequence"):
                total[name] += value
    return Usage(**total)


async def _inspect(link: Link) -> Usage | None:
    with anyio.move_on_after(_INSPECT_TIMEOUT_S):
        try:
            usage = await link.send(Inspect()).result()
        except WarmloopError:
            return None
        assert isinstance(usage, Usage)
        return usage
    return None
