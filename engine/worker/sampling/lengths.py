"""How long a sequence is likely to get. Admitting fewer sequences is faster than recomputing preempted ones."""

from engine.worker.sampling.sequences import Sequence

_FIRST_GUESS = 1024.0  # new tokens; `max_tokens` is often far more than any answer takes
_WEIGHT = 1 / 32  # of each finished sequence in its tenant's average
_MOST_TENANTS = 4096


class Lengths:
    def __init__(self) -> None:
        self._averages: dict[str, float] = {}

    def expected(self, sequence: Sequence) -> int:
        """With its prompt."""
        command = sequence.group.command
        average = self._averages.get(command.tenant, _FIRST_GUESS)
        return len(command.prompt) + int(min(command.params.max_tokens, max(average, 1.25 * len(sequence.tokens))))

    def record(self, sequence: Sequence) -> None:
        tenant = sequence.group.command.tenant
        average = self._averages.pop(tenant, _FIRST_GUESS)
        # One that was cut short says only that it wanted to be longer.
        length = len(sequence.tokens) if sequence.stop_reason == "stop" else max(len(sequence.tokens), average)
        self._averages[tenant] = average + _WEIGHT * (length - average)
        if len(self._averages) > _MOST_TENANTS:
            del self._averages[next(iter(self._averages))]
