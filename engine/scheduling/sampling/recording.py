"""A recorded sample is an ordinary one that also asks for the likeliest tokens, so any sampler can serve it."""

from msgspec.structs import replace

from engine.records.sampling import RECORDED_TOP, Candidates, Completion, Sample, Samples, SamplingRecord


def top_to_ask_for(sample: Sample) -> int:
    return max(sample.top_logprobs, RECORDED_TOP if sample.is_recorded else 0)


def with_records(sample: Sample, answer: Samples) -> Samples:
    """Returns the answer with its sampling records.

    Its completions keep only the top tokens that the client asked for.
    """
    if not sample.is_recorded:
        return answer
    shown = sample.top_logprobs
    return replace(
        answer,
        completions=tuple(replace(each, top=_top(each, shown) if shown else None) for each in answer.completions),
        records=tuple(SamplingRecord(each.tokens, _top(each, RECORDED_TOP)) for each in answer.completions),
    )


def _top(completion: Completion, width: int) -> Candidates:
    assert completion.top
    return Candidates(completion.top.tokens[:, :width], completion.top.logprobs[:, :width])
