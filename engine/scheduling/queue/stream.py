"""Lets a streamed sample go on after its worker is lost.

The sample is drawn again from its start. Its seed makes the same tokens come, and those already given are skipped.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from engine.records.errors import ServerError
from engine.records.sampling import Candidates, Progress


class StreamedTokens:
    """The tokens that a client has been given, for each of a request's samples."""

    def __init__(self) -> None:
        self._given: defaultdict[int, list[int]] = defaultdict(list)
        self._ended: set[int] = set()

    def listen(self) -> Callable[[Progress], Progress | None]:
        """Returns a function that takes one attempt's progress, and returns what is new in it, if anything is.

        It raises `ServerError` if the attempt departs from the earlier ones, which only inexact numerics allow.
        """
        drawn: Counter[int] = Counter()

        def news_in(progress: Progress) -> Progress | None:
            index, gained = progress.index, progress.gained
            given, tokens = self._given[index], gained.tokens.tolist()
            known = given[drawn[index] : drawn[index] + len(tokens)]
            drawn[index] += len(tokens)
            ends_early = gained.stop_reason and drawn[index] < len(given)
            if tokens[: len(known)] != known or ends_early or (index in self._ended and drawn[index] > len(given)):
                raise ServerError("the runtime stopped in the middle of this stream: send the request again")
            if index in self._ended or (len(known) == len(tokens) and not gained.stop_reason):
                return None
            new = slice(len(known), None)
            given += tokens[new]
            if gained.stop_reason:
                self._ended.add(index)
            if not known:
                return progress
            top = gained.top and Candidates(gained.top.tokens[new], gained.top.logprobs[new])
            return Progress(index, replace(gained, tokens=gained.tokens[new], logprobs=gained.logprobs[new], top=top))

        return news_in
