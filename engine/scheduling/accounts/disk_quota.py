"""This module holds each user to their disk quota.

If room will free up by itself, a request is refused with a 429, on which the SDK waits. Otherwise the error says what
to delete.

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
# A client that has missed several heartbeats is not about to fetch its results.
_SILENT_S = 60
# Sampling records are deleted early once less than this share of the room for requests and results is free.
_SPARE_SHARE = 0.1
_SHORTEST_RECORD_S = 3600
# A token and its logprob take this much.
_LOGPROB_BYTES = 8


def result_bytes(sample: Sample) -> int:
    """Returns an upper bound on the size of the sample's result.

    A result can be a million times the size of its request, so room for it is set aside beforehand.
    """
    recorded = 1 + RECORDED_TOP if sample.is_recorded else 0
    logprobs = sample.num_samples * sample.params.max_tokens * (1 + sample.top_logprobs + recorded)
    if scoring := sample.scoring:
        targets = 0 if scoring.targets is None else scoring.targets.size
        logprobs += (len(sample.prompt) - scoring.first) * (1 + scoring.top_k + scoring.draws) + targets
    return logprobs * _LOGPROB_BYTES


class DiskQuota:
    def __init__(self, store: Store, presence: Presence, allowances: Allowances, base_models: list[str]) -> None:
        self._holdings = store.holdings
        self._checkpoints = store.checkpoints
        self._sampling_records = store.journal.sampling_records
        self._presence = presence
        self._allowances = allowances
        # These bytes are reserved, by owner, for results that are not stored yet.
        self.set_aside: Counter[str] = Counter()
        self._waiting_owners: dict[str, set[str]] = {name: set() for name in base_models}

    def check_keeping(self, owner: str, more_bytes: int = 1) -> None:
        """Raises `UserError` unless the owner has room for more bytes that will stay until they are deleted."""
        holding = self._holdings.of(owner)
        if holding.kept_bytes + self._unattended_bytes(holding) + more_bytes > self._limit_bytes(owner):
            raise self._full(owner, holding, more_bytes)

    def check_new_run(self, owner: str) -> None:
        """Raises `UserError` if the owner's snapshots have taken the rest of the quota."""
        holding = self._holdings.of(owner)
        if holding.kept_bytes + holding.snapshot_bytes + self._unattended_bytes(holding) >= self._limit_bytes(owner):
            raise self._full(owner, holding, 1)

    def check_saving(self, owner: str, path: str) -> None:
        """Raises `UserError` unless there is room for a save to `path`, counting a checkpoint that it overwrites as
        free.
        """
        replaced = self._checkpoints.find(path)
        self.check_keeping(owner, 1 - (replaced.size_bytes if replaced else 0))

    def free_bytes(self, owner: str) -> float:
        """Returns the room that is left for the owner's further requests and results."""
        holding = self._holdings.of(owner)
        return self._working_bytes(owner, holding) - sum(holding.bytes_by_session.values()) - self.set_aside[owner]

    def shed_records(self) -> None:
        """Drops old sampling records of users near their quota, which one day of a fast run's records could fill."""
        for owner in {client.owner for client in self._presence.clients.values()}:
            if self.free_bytes(owner) < _SPARE_SHARE * self._working_bytes(owner, self._holdings.of(owner)):
                self._sampling_records.delete_unused(owner, _SHORTEST_RECORD_S)

    def refusal(self, owner: str, needed_bytes: int = 0) -> OverloadedError | UserError:
        """Returns the error for a request whose result needs more than `free_bytes`."""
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
        """Returns the owners who were told to wait since this model last asked.

        A snapshot of their runs would make room, by cutting their journals.
        """
        owners, self._waiting_owners[base_model] = self._waiting_owners[base_model], set()
        return owners

    def _working_bytes(self, owner: str, holding: Holding) -> float:
        """Returns how much the owner's requests and results may take in all."""
        limit_bytes = self._limit_bytes(owner)
        return max(limit_bytes - holding.kept_bytes - holding.snapshot_bytes, _WORKING_SHARE * limit_bytes)

    def _limit_bytes(self, owner: str) -> float:
        return self._allowances.quota(owner, "max_disk_gb").limit * 1e9

    def _unattended_bytes(self, holding: Holding) -> int:
        """Returns the size of the requests and results of sessions whose clients have gone silent."""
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
            "checkpoints or rollouts, or end sessions that you no longer need, which `warmloop runs` lists"
        )
