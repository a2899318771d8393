"""Turns a rollout's tree of calls into the sequences that a trainer reads: one for each path from a root to a leaf."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from engine.api.common.bodies import LOWEST_LOGPROB
from engine.api.rollouts.recording import call_id
from engine.records.base import Array, decode
from engine.records.errors import UserError
from engine.records.images import ImageSpan
from engine.records.rollouts import PromptImages, RecordedCall
from engine.store.rollouts import StoredCall
from engine.store.sampling_records import sequence_id

# Each call repeats the messages of those before it, so their size grows with the square of an episode's length.
MAX_MESSAGE_BYTES = 1 << 28


class _TreeNode(NamedTuple):
    number: int
    parent: int | None
    record: RecordedCall
    # These are the tokens that the call added: the rest of its prompt, and then its reply.
    tokens: Array
    images: tuple[ImageSpan, ...]
    # The reply lies at these positions of every sequence that has it.
    start: int
    end: int
    sequence_id: str


class CallTree:
    """A rollout's calls. A reply that several sequences share is trained on in the one that went on last."""

    def __init__(self, rows: Sequence[StoredCall]) -> None:
        self._calls: list[_TreeNode] = []
        for row in rows:
            record = decode(row.record, RecordedCall)
            tokens = np.frombuffer(row.tokens, np.int32)
            end = len(tokens) + (0 if row.parent is None else self._calls[row.parent].end)
            call = _TreeNode(
                number=row.number,
                parent=row.parent,
                record=record,
                tokens=tokens,
                images=decode(row.images, PromptImages).spans if row.images else (),
                start=end - len(record.logprobs),
                end=end,
                sequence_id=sequence_id(call_id(row.rollout_id, row.number), 0),
            )
            self._calls.append(call)
        parents = {call.parent for call in self._calls}
        self._paths = [self._path_to(call) for call in self._calls if call.number not in parents]
        # For each call's number, this has the sequence in which its reply has a mask of 1.
        self._trained_in = {call.number: index for index, path in enumerate(self._paths) for call in path}

    def sequences(self, read_files: Callable[[Iterable[str]], dict[str, bytes]]) -> list[msgspec.Raw]:
        """Returns each sequence as JSON. They are encoded one by one, since as lists they take ten times the memory."""
        files = read_files({span.image.sha256 for call in self._calls for span in call.images})
        return [msgspec.Raw(msgspec.json.encode(self._sequence(index, files))) for index in range(len(self._paths))]

    def calls(self, *, only_new_messages: bool) -> list[dict[str, Any]]:
        described = []
        messages: list[list[msgspec.Raw]] = []
        sizes: list[int] = []
        for call in self._calls:
            record = call.record
            messages.append([msgspec.Raw(message) for message in record.messages])
            sizes.append(sum(map(len, record.messages)))
            if record.follows is not None and not only_new_messages:
                reply = self._calls[record.follows].record.reply
                messages[-1][:0] = [*messages[record.follows], msgspec.Raw(reply)]
                sizes[-1] += sizes[record.follows] + len(reply)
                if sum(sizes) > MAX_MESSAGE_BYTES:
                    raise UserError(f"these calls' messages take over {MAX_MESSAGE_BYTES >> 20} MB: add ?messages=new")
            described.append(
                {
                    "messages": messages[-1],
                    "reply": msgspec.Raw(record.reply),
                    "follows": record.follows,
                    "sequence": self._trained_in[call.number],
                    "start": call.start,
                    "end": call.end,
                    "stop_reason": "length" if record.ending == "length" else "stop",
                    "cached_tokens": record.cached_tokens,
                    "created_at": record.created_at,
                }
            )
        return described

    def _path_to(self, call: _TreeNode) -> list[_TreeNode]:
        path = [call]
        while (parent := path[-1].parent) is not None:
            path.append(self._calls[parent])
        return path[::-1]

    def _sequence(self, index: int, files: dict[str, bytes]) -> dict[str, Any]:
        path = self._paths[index]
        logprobs: list[float | None] = [None] * path[-1].end
        mask = np.zeros(path[-1].end, np.int8)
        own = [call for call in path if self._trained_in[call.number] == index]
        for call in path:
            logprobs[call.start : call.end] = call.record.logprobs.clip(min=LOWEST_LOGPROB).tolist()
        for call in own:
            mask[call.start : call.end] = 1 if call.record.overridden is None else ~call.record.overridden
        return {
            "tokens": np.concatenate([call.tokens for call in path]).tolist(),
            "logprobs": logprobs,
            "mask": mask.tolist(),
            "calls": [call.number for call in path],
            "images": [
                {"start": span.start, "end": span.end, "data": files[span.image.sha256]}
                for call in path
                for span in call.images
            ],
            # A datum's input leaves out the sequence's last token, and its targets leave out the first.
            "model_input_spans": _spans(own, 0, path[-1].end - 1),
            "loss_fn_input_spans": _spans(own, 1, path[-1].end),
        }


def _spans(calls: Sequence[_TreeNode], first: int, end: int) -> list[dict[str, Any]]:
    """Returns the SDK's provenance spans for the positions from `first` to `end`, of which `calls` sampled some."""
    spans = []
    for previous_end, call in zip([first, *(call.end for call in calls)], calls, strict=False):
        for kind, offset, length in (
            ("prompt", previous_end, call.start - previous_end),
            ("sampled", 0, min(call.end, end) - call.start),
        ):
            if length:
                spans.append({"type": kind, "sequence_id": call.sequence_id, "offset": offset, "length": length})
    return spans
