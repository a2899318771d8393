"""Estimates how long a sequence will get, because admitting fewer is faster than recomputing preempted ones."""

from engine.worker.sampling.sequences import Sequence

# A new tenant is expected to generate so many tokens, since `max_tokens` is often far more than any answer takes.
_FIRST_GUESS = 1024.0
# Each finished sequence has this weight in its tenant's average.
_WEIGHT = 1 / 32
_MOST_TENANTS = 4096


class LengthEstimator:
    """A moving average of the number of tokens that each tenant's sequences generate."""

    def __init__(self) -> None:
        self._averages: dict[str, float] = {}

    def expected(self, sequence: Sequence) -> int:
        """Returns the sequence's expected final length, including its prompt."""
        command = sequence.group.command
        average = self._averages.get(command.tenant, _FIRST_GUESS)
        return len(command.prompt) + int(min(command.params.max_tokens, max(average, 1.25 * len(sequence.tokens))))

    def record(self, sequence: Sequence) -> None:
        tenant = sequence.group.command.tenant
        average = self._averages.pop(tenant, _FIRST_GUESS)
        # A sequence that was cut short shows only that it would have been longer, so it never lowers the average.
        length = len(sequence.tokens) if sequence.stop_reason == "stop" else max(len(sequence.tokens), average)
        self._averages[tenant] = average + _WEIGHT * (length - average)
        if len(self._averages) > _MOST_TENANTS:
            del self._averages[next(iter(self._averages))]
