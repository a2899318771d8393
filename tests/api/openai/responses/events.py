"""Checks a stream against the `openai` package's types, which its client does not enforce, and for its order."""

import json
import re

from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
_ITEM = (
    r"output_item.added "
    r"(content_part.added (\w+_text.delta )*\w+_text.done content_part.done |(\w+_call_\w+).delta \3.done )"
    r"output_item.done "
)


def parsed_events(stream):
    events = []
    for number, lines in enumerate(stream.decode().split("\n\n")[:-1]):
        heading, data = lines.split("\n")
        events.append(_EVENT.validate_python(json.loads(data.removeprefix("data: "))))
        assert (heading, number) == (f"event: {events[-1].type}", events[-1].sequence_number)
    return events


def checked_item_events(stream, before="", after=""):
    """Returns the events of a stream in which whole items follow each other, and deltas add up to their texts."""
    events = parsed_events(stream)
    names = "".join(f"{event.type.removeprefix('response.')} " for event in events)
    assert re.fullmatch(f"{before}(?:{_ITEM})+{after}", names), names
    text = ""
    for event in events:
        if event.type.endswith(".delta"):
            text += event.delta
        elif re.search("(_text|arguments|input).done", event.type):
            assert text == getattr(event, event.type.removesuffix(".done").rpartition("_")[2])
            text = ""
    return events


def checked_response(stream):
    """Returns the response that a whole stream ends with."""
    return checked_item_events(stream, "created in_progress ", "(?:completed|incomplete) ")[-1].response
