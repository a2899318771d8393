"""Bounds the work that one decode step gives the host, since every sequence in the batch waits for it.

That work is top logprobs, stop strings, penalties and masks. Its unit is the cost of reporting one top logprob.
"""

from engine.worker.sampling.sequences import Sequence

_HOST_STEP_BUDGET = 1 << 20
# A step has room for 1,024 sequences with a logit processor, or for 256 with a grammar.
_PROCESSOR_COST = _HOST_STEP_BUDGET // 1024
_GRAMMAR_COST = _HOST_STEP_BUDGET // 256
# So many biased or penalised tokens cost one unit.
_ADJUSTMENTS_PER_COST = 4


def within_host_budget(sequences: list[Sequence], users: tuple[str, ...]) -> set[Sequence]:
    """Returns as many of these users' sequences as the host can serve in one step, favouring the shortest."""
    ready = [each for each in sequences if each.group.account.user in users]
    chosen: set[Sequence] = set()
    widest = host_cost = 0
    compiling = None
    for sequence in sorted(ready, key=lambda each: (users.index(each.group.account.user), len(each.tokens))):
        group = sequence.group
        if group.must_compile:
            # Compiling may take a whole turn, however short the grammar is.
            compiling = compiling or group.grammar
            if group.grammar is not compiling:
                continue
        widest = max(widest, group.command.top_logprobs)
        host_cost += _host_cost(sequence)
        if chosen and (len(chosen) + 1) * widest + host_cost > _HOST_STEP_BUDGET:
            break
        chosen.add(sequence)
    return chosen


def _host_cost(sequence: Sequence) -> int:
    """Returns the host's work for the sequence's next token, apart from its top logprobs."""
    group = sequence.group
    cost = group.stop_string_cost
    if group.is_processed:
        adjustments = group.first_adjustments if sequence.adjustments is None else sequence.adjustments
        cost += (_GRAMMAR_COST if group.grammar else _PROCESSOR_COST) + len(adjustments) // _ADJUSTMENTS_PER_COST
    return cost
