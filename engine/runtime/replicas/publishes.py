"""Knows which replica has published each unnamed version, and so is the one that others copy it from."""

from collections import defaultdict
from dataclasses import dataclass

from engine.records.weights import NEWEST_VERSIONS, Version
from engine.runtime.replicas.replica import Replica


@dataclass(slots=True)
class Publication:
    home: Replica
    # These are the ids of all the versions that its run has published at that home, and it is the `number`th.
    siblings: list[str]
    number: int
    was_sampled_when_old: bool = False

    def must_go_home(self) -> bool:
        """Returns True for the first sample after the version has ceased to be one of its run's newest.

        Its home keeps an old version only if it sees that one is still in use.
        """
        if self.was_sampled_when_old or len(self.siblings) - self.number < NEWEST_VERSIONS:
            return False
        self.was_sampled_when_old = True
        return True


class Publishes:
    """The versions of the runs that have a slot. Any other version is read from its folder."""

    def __init__(self) -> None:
        self._by_version: dict[str, Publication] = {}
        self._by_run: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, run: str, version: Version, home: Replica) -> None:
        siblings = self._by_run[run]
        siblings.append(version.id)
        self._by_version[version.id] = Publication(home, siblings, len(siblings))

    def find(self, version: Version | None) -> Publication | None:
        return self._by_version.get(version.id) if version else None

    def forget_run(self, run: str) -> None:
        for version_id in self._by_run.pop(run, ()):
            self._by_version.pop(version_id, None)

    def forget_replica(self, replica: Replica) -> None:
        for run in [run for run, ids in self._by_run.items() if self._by_version[ids[-1]].home is replica]:
            self.forget_run(run)
