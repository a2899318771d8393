"""Holds each user to their disk quota. A refusal that will pass by itself is a 429; any other says what to delete.

What the server stores of its own accord never takes the room of a checkpoint: unnamed versions have a budget of their
own, and snapshots count only against new runs, each of which would add another.
"""

from collections import Counter

from engine.records.errors import OverloadedError, UserError
from engine.records.sampling import RECORDED_TOP, Sample
from engine.scheduling.accounts.allowances import Allowances
from engine.scheduling.accounts.presence import Presence
from engine.store import Store
from engine.store.holdings import Holding

# Requests and results may always take this share of the quota, so a user whose checkpoints fill it can still train.
_WORKING_SHARE = 0.1
_SILENT_S = 60  # several heartbeats: such a client is not about to fetch its results
_SPARE_SHARE = 0.1  # of that room; with less of it free, sampling records go early
_SHORTEST_RECORD_S = 3600
_CELL_BYTES = 8  # a token and its logprob


def result_bytes(sample: Sample) -> int:
    """An upper bound. A result can be a million times its request's size, so room for it is set aside beforehand."""
    recorded = 1 + RECORDED_TOP if sample.is_recorded else 0
    cells = sample.num_samples * sample.params.max_tokens * (1 + sample.top_logprobs + recorded)
    if scoring := sample.scoring:
        targets = 0 if scoring.targets is None else scoring.targets.size
        cells += (len(sample.prompt) - scoring.first) * (1 + scoring.top_k + scoring.draws) + targets
    return cells * _CELL_BYTES


class DiskQuota:
    def __init__(self, store: Store, presence: Presence, allowances: Allowances, base_models: list[str]) -> None:
        self._holdings = store.holdings
        self._checkpoints = store.checkpoints
        self._sampling_records = store.journal.sampling_records
        self._presence = presence
        self._allowances = allowances
        self.set_aside: Counter[str] = Counter()  # by owner, for results that are not stored yet
        self._waiting_owners: dict[str, set[str]] = {name: set() for name in base_models}

    def check_keeping(self, owner: str, more_bytes: int = 1) -> None:
        """For what stays until it is deleted. Raises `UserError`."""
        holding = self._holdings.of(owner)
        if holding.kept_bytes + self._unattended_bytes(holding) + more_bytes > self._limit_bytes(owner):
            raise self._full(owner, holding, more_bytes)

    def check_new_run(self, owner: str) -> None:
        """Raises `UserError` if the owner's snapshots have taken the rest of the quota."""
        holding = self._holdings.of(owner)
        if holding.kept_bytes + holding.snapshot_bytes + self._unattended_bytes(holding) >= self._limit_bytes(owner):
            raise self._full(owner, holding, 1)

    def check_saving(self, owner: str, path: str) -> None:
        """For a save to `path`, which frees the room of a checkpoint that it overwrites. Raises `UserError`."""
        replaced = self._checkpoints.find(path)
        self.check_keeping(owner, 1 - (replaced.size_bytes if replaced else 0))

    def free_bytes(self, owner: str) -> float:
        """For further requests and results."""
        holding = self._holdings.of(owner)
        return self._working_bytes(owner, holding) - sum(holding.bytes_by_session.values()) - self.set_aside[owner]

    def shed_records(self) -> None:
        """Drops old sampling records of users near their quota: a fast run's day of them could fill it."""
        for owner in {client.owner for client in self._presence.clients.values()}:
            if self.free_bytes(owner) < _SPARE_SHARE * self._working_bytes(owner, self._holdings.of(owner)):
                self._sampling_records.delete_unused(owner, _SHORTEST_RECORD_S)

    def refusal(self, owner: str, needed_bytes: int = 0) -> OverloadedError | UserError:
        """The error for a request whose result needs more than `free_bytes`."""
        holding = self._holdings.of(owner)
        if self._unattended_bytes(holding) + needed_bytes > self._working_bytes(owner, holding):
            return self._full(owner, holding, needed_bytes)
        for owners in self._waiting_owners.values():
            owners.add(owner)
        return OverloadedError(
            "your requests and their results leave no room in your quota "
            f"({self._allowances.quota(owner, 'max_disk_gb').origin}): fetch the results, and try again after "
            "--result-retention. Sampling records stay for an hour after their last use"
        )

    def take_waiting_owners(self, base_model: str) -> set[str]:
        """Those told to wait since this model last asked. A snapshot would cut their journals."""
        owners, self._waiting_owners[base_model] = self._waiting_owners[base_model], set()
        return owners

    def _working_bytes(self, owner: str, holding: Holding) -> float:
        limit_bytes = self._limit_bytes(owner)
        return max(limit_bytes - holding.kept_bytes - holding.snapshot_bytes, _WORKING_SHARE * limit_bytes)

    def _limit_bytes(self, owner: str) -> float:
        return self._allowances.quota(owner, "max_disk_gb").limit * 1e9

    def _unattended_bytes(self, holding: Holding) -> int:
        clients = self._presence.clients
        return sum(
            size_bytes
            for session_id, size_bytes in holding.bytes_by_session.items()
            if session_id not in clients or clients[session_id].is_silent(_SILENT_S)
        )

    def _full(self, owner: str, holding: Holding, more_bytes: int) -> UserError:
        limit_gb, origin = self._allowances.quota(owner, "max_disk_gb")
        more = f", this needs up to {more_bytes / 1e9:.3g} more" if more_bytes > 1 else ""
        stored_gb = (holding.total_bytes - holding.version_bytes) / 1e9
        return UserError(
            f"you store {stored_gb:.3g} GB{more}, and the limit is {limit_gb:g} ({origin}): delete "
            "checkpoints, or end sessions that you no longer need, which `warmloop runs` lists"
        )
