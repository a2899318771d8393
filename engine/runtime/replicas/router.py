"""Sends each sample to the replicas that `balance.py` chooses, and elsewhere too if one of them stops answering.

Replicas give the same bits, so the choice decides only how soon a sample is answered.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import structlog
from msgspec.structs import replace

from engine.records.errors import WarmloopError, WorkerLostError
from engine.records.sampling import Progress, Sample, Samples
from engine.records.training import Detach
from engine.records.wire import Command, Inspect, Ok, Result
from engine.runtime.interface import Pending
from engine.runtime.processes.link import PendingCall
from engine.runtime.replicas.balance import share_out
from engine.runtime.replicas.pieces import RoutedSample, SamplePiece
from engine.runtime.replicas.prefixes import PrefixIndex, PrefixMatch, prefix_keys, whole_key
from engine.runtime.replicas.publishes import Publication, Publishes
from engine.runtime.replicas.replica import Replica

# A replica that has samples is probed this often. It is stalled if it has not answered by the next time.
PROBE_S = 5.0

log = structlog.get_logger()


class Router:
    """The link that takes all of a runtime's samples."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.publishes = Publishes()
        self._replicas = replicas
        self._prefixes = PrefixIndex()
        self._in_flight: dict[Replica, set[SamplePiece]] = {replica: set() for replica in replicas}
        # A replica is in here while a timer runs that checks whether it has stalled.
        self._watched: set[Replica] = set()
        # Each tenant is mapped to the replicas that may hold versions for it.
        self._used: defaultdict[str, set[Replica]] = defaultdict(set)

    def send(
        self, command: Command, on_progress: Callable[[Progress], None] | None = None, *, user: str = ""
    ) -> Pending:
        if len(self._replicas) == 1:
            (only,) = self._replicas
            only.routed_sequences += command.num_samples if isinstance(command, Sample) else 0
            return only.link.send(command, on_progress, user=user)
        if isinstance(command, Detach):
            return self._detach(command, user)
        assert isinstance(command, Sample)
        return self._route(command, RoutedSample(on_progress, user))

    def forget(self, replica: Replica) -> None:
        """Forgets the versions and prefixes of a replica that has been lost."""
        self.publishes.forget_replica(replica)
        self._prefixes.forget(replica.index)

    def _route(self, command: Sample, request: RoutedSample) -> Pending:
        publication = self.publishes.find(command.version)
        home = publication.home if publication else None
        candidates = self._candidates(command, publication)
        if not candidates:
            request.pending.settle(WorkerLostError("no replica is running"))
            return request.pending

        keys = prefix_keys(_scope(command, request.user), command.prompt)
        match = self._prefixes.match(keys, sum(1 << replica.index for replica in candidates))
        if home and not match.tokens:
            match = PrefixMatch(0, match.replicas | 1 << home.index)
        # A prompt that has been sent before is one of a group's. A new one with a known prefix may be a next turn.
        whole = [whole_key(keys, command.prompt)]
        is_next_turn = match.tokens > 0 and not self._prefixes.match(whole, among=-1).replicas
        shares = share_out(command, match, candidates, is_next_turn=is_next_turn)
        first_index = 0
        for share in shares:
            scoring = None if first_index else command.scoring
            part = replace(command, num_samples=share.sequences, first_index=first_index, scoring=scoring)
            request.pieces.append(SamplePiece(request, part, share.work))
            first_index += share.sequences
        for piece, (replica, _, _) in zip(request.pieces, shares, strict=True):
            self._prefixes.add(keys, replica.index)
            self._prefixes.add(whole, replica.index)
            self._send(piece, replica)
        return request.pending

    def _candidates(self, command: Sample, publication: Publication | None) -> list[Replica]:
        """Returns the replicas that may take the sample."""
        if publication and not publication.home.is_running:
            # A lost home fails the sample, and its lane holds it back until the version has been published again.
            return [publication.home]
        if command.isolated_on is not None:
            return [self._replicas[command.isolated_on]]
        if publication and publication.must_go_home():
            return [publication.home]
        healthy = [replica for replica in self._replicas if replica.takes_work]
        return healthy or [replica for replica in self._replicas if replica.is_running]

    def _send(self, piece: SamplePiece, replica: Replica) -> None:
        command = piece.command
        publication = self.publishes.find(command.version)
        is_home = publication is not None and publication.home is replica
        if publication and not is_home:
            command = replace(command, source=publication.home.peer)
        replica.begin_sampling(command.num_samples, piece.work, is_home=is_home)
        replica.isolated_samples += command.isolated_on is not None
        self._in_flight[replica].add(piece)
        self._used[command.tenant].add(replica)
        if replica not in self._watched:
            self._watched.add(replica)
            asyncio.get_running_loop().call_later(PROBE_S, self._check, replica, None)
        piece.request.send(piece, replica, command).when_settled(partial(self._take, piece, replica, is_home))

    def _take(self, piece: SamplePiece, replica: Replica, is_home: bool, outcome: Result | WarmloopError) -> None:
        command, request = piece.command, piece.request
        replica.end_sampling(command.num_samples, piece.work, is_home=is_home)
        replica.isolated_samples -= command.isolated_on is not None
        self._in_flight[replica].remove(piece)
        # An agent's next turn begins with one of these replies. A group that stayed together is found by its prompt.
        if isinstance(outcome, Samples) and (command.num_samples == 1 or len(request.pieces) > 1):
            for completion in outcome.completions:
                tokens = np.concatenate([command.prompt, completion.tokens])
                self._prefixes.add(prefix_keys(_scope(command, request.user), tokens), replica.index)
        request.take(piece, replica, outcome)

    def _check(self, replica: Replica, probe: PendingCall | None) -> None:
        """Marks a replica as stalled if it has left the last probe unanswered, and probes it again if it has samples.

        It takes `--worker-timeout` to be sure that a replica hangs, and other replicas' runs must not wait that long.
        """
        if probe and not probe.is_settled:
            if not replica.is_stalled:
                log.warning("a replica does not answer, so others take its samples", replica=replica.index)
            replica.is_stalled = True
            self._send_elsewhere(replica)
        elif self._in_flight[replica]:
            probe = replica.link.send(Inspect())
            probe.when_settled(lambda _: setattr(replica, "is_stalled", False))
        else:
            self._watched.remove(replica)
            return
        asyncio.get_running_loop().call_later(PROBE_S, self._check, replica, probe)

    def _send_elsewhere(self, stalled: Replica) -> None:
        """Has other replicas draw a stalled one's samples too. It may only be slow, so the first answer counts."""
        others = [replica for replica in self._replicas if replica.takes_work]
        for piece in list(self._in_flight[stalled]) if others else ():
            is_open = len(piece.calls) == 1 and piece.winner is None and not piece.request.is_cancelled
            # A suspect may be what makes its replica hang.
            if is_open and not piece.command.is_suspect:
                self._send(piece, min(others, key=lambda replica: replica.load))

    def _detach(self, command: Detach, user: str) -> Pending:
        """Sends the command to the replicas that the tenant has sampled on.

        The answer waits for theirs, but not for long: one that is lost or hangs will hold nothing afterwards.
        """
        calls = [replica.link.send(command, user=user) for replica in self._used.pop(command.tenant, ())]
        pending = PendingCall(None, lambda: None)

        def end() -> None:
            deadline.cancel()
            if not pending.is_settled:
                pending.settle(Ok())

        def end_if_answered(_: object = None) -> None:
            if all(call.is_settled for call in calls):
                end()

        deadline = asyncio.get_running_loop().call_later(PROBE_S, end)
        for call in calls:
            call.when_settled(end_if_answered)
        end_if_answered()
        return pending


def _scope(command: Sample, user: str) -> int:
    """Returns a hash of what a prefix is cached under: no two users, and no two versions, share one."""
    return hash((user, command.version and command.version.id))
