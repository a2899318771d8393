"""Chooses the replicas for a sample's sequences: those that have its prefix cached, unless they are overloaded."""

from collections.abc import Mapping
from typing import NamedTuple

from engine.records.sampling import Sample
from engine.runtime.replicas.prefixes import PrefixMatch
from engine.runtime.replicas.replica import Replica

# A few sequences decode as fast as one. So no group is cut into smaller pieces than this, and a replica is overloaded
# only if it has this many sequences more than another.
_PIECE_SEQUENCES = 8
# It must also have more work than the other, by this share and by the prefill that the move would cost.
_LOAD_TOLERANCE = 0.125
# Work is counted in sampled tokens. This many prefilled tokens cost about as much as one of those.
_PREFILLED_PER_SAMPLED = 8
# `max_tokens` is often the whole context, and few sequences get that far.
_MOST_EXPECTED_TOKENS = 512


class Share(NamedTuple):
    """The part of a request that one replica takes."""

    replica: Replica
    sequences: int
    work: int


def share_out(command: Sample, match: PrefixMatch, candidates: list[Replica], *, is_next_turn: bool) -> list[Share]:
    """Returns each chosen replica's share. A large group is placed a few sequences at a time.

    A next turn leaves its prefix only for a replica that has had less work for a while. One that merely waits for its
    own agents' tool calls will be as busy again in a moment. Likewise, a version is not copied to a replica that
    is merely between two waves of its own runs' samples, unless the group is large.
    """
    new_tokens = min(command.params.max_tokens, _MOST_EXPECTED_TOKENS)
    cached = {replica: match.tokens for replica in candidates if match.replicas >> replica.index & 1}
    loads = {replica: replica.load for replica in candidates}
    sequences = {replica: replica.sequences for replica in candidates}
    portions = max(1, min(command.num_samples // _PIECE_SEQUENCES, 2 * len(candidates)))
    if command.is_suspect:
        portions = 1
    if portions == 1 and cached and not match.tokens:
        for replica in loads.keys() - cached:
            expected = replica.expected_sequences
            sequences[replica] += expected
            loads[replica] += expected * new_tokens
    shares = {replica: Share(replica, 0, 0) for replica in candidates}
    for portion in range(portions):
        stays_longer = is_next_turn and not portion
        others: Mapping[Replica, float] = {each: each.recent_load for each in candidates} if stays_longer else loads
        idlest = min(candidates, key=others.__getitem__)
        replica = min(cached, key=lambda each: (-cached[each], loads[each]), default=idlest)
        prefill = (cached.get(replica, 0) - cached.get(idlest, 0)) / _PREFILLED_PER_SAMPLED
        has_more_work = loads[replica] > (1 + _LOAD_TOLERANCE) * others[idlest] + prefill
        if has_more_work and sequences[replica] - sequences[idlest] >= _PIECE_SEQUENCES:
            replica = idlest
        count = (command.num_samples + portion) // portions
        work = count * new_tokens + (len(command.prompt) - cached.get(replica, 0)) // _PREFILLED_PER_SAMPLED
        shares[replica] = Share(replica, shares[replica].sequences + count, shares[replica].work + work)
        sequences[replica] += count
        loads[replica] += work
        cached[replica] = len(command.prompt)
    return [share for share in shares.values() if share.sequences]
