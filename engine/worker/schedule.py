"""Who runs next: training or sampling, and within each, which user's request."""

from collections.abc import Iterable

from engine.worker.request import Request

# Of sampling's time, when both wait. RL tenants then queue less for training, and decode in larger, cheaper batches.
_TRAINING_TIMES = 2


class Schedule:
    """Start-time fair queuing over users, charged in tokens. A user who was away has saved nothing up."""

    def __init__(self) -> None:
        self._charged: dict[str, float] = {}
        self._clock = self._training_lead_s = 0.0

    def next(self, heads: Iterable[Request]) -> Request:
        """Among one user's, the first."""
        return min(heads, key=self._start)

    def charge(self, request: Request, tokens: int) -> None:
        self._clock = self._start(request)
        self._charged[request.user] = self._clock + tokens

    def trains_next(self, trains: bool, samples: bool) -> bool:
        """Given which kinds of work wait."""
        if not (trains and samples):
            self._training_lead_s = 0.0
        return trains and self._training_lead_s <= 0

    def spent(self, trained: bool, duration_s: float) -> None:
        self._training_lead_s += duration_s / _TRAINING_TIMES if trained else -duration_s

    def _start(self, request: Request) -> float:
        return max(self._charged.get(request.user, 0.0), self._clock)
