"""This module tells the rest of a failed batch from the batch that its user sends next.

A batch may end on a part that is full, and then the next request looks like one more part. But the SDK sends a batch's
parts back to back, while a user sends a mended batch only after seeing the error. So the error is held back until the
client has gone quiet, and a request that begins after that is a new batch.
"""

import math
import time
from collections.abc import Callable

import anyio

from engine.records.accumulation import BatchPart

_QUIET_S = 3.0
_POLL_S = 0.02


class BatchEnd:
    """Watches one run's requests for the pause that ends a failed batch."""

    def __init__(self) -> None:
        self._heard_seq = 0
        self._heard_at = time.monotonic()
        self._told_at = math.inf

    async def wait(self, may_go_on: Callable[[], bool]) -> None:
        """Returns once the client may be told of the failure."""
        while may_go_on():
            if time.monotonic() - self._heard_at >= _QUIET_S:
                self._told_at = min(self._told_at, time.monotonic())
                return
            await anyio.sleep(_POLL_S)

    def is_followed_by(self, seq: int, part: BatchPart) -> bool:
        """Notes a part's arrival, and returns whether it began after the end. A retry after a 429 began earlier."""
        follows = seq != self._heard_seq and part.started_at >= self._told_at
        self._heard_seq, self._heard_at, self._told_at = seq, time.monotonic(), math.inf
        return follows
