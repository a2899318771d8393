"""A Responses request becomes the conversation that it means, and a reply's items come back as that reply."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.api.chat.conversation import ImagePart, Message, ToolCall
from engine.api.chat.parsing.parts import Parts
from engine.api.chat.replies import ChatReply
from engine.api.chat.templates.template import ChatTemplate
from engine.api.common.bodies import parse_json
from engine.api.openai.responses.request import ResponsesRequest
from engine.api.openai.responses.writer import OutputItems
from engine.records.errors import UserError
from tests.api.openai.responses import codex
from tests.published_templates import published_template


def translated(body):
    request = parse_json(json.dumps({"model": "tiny", "input": "Hello"} | body).encode(), ResponsesRequest)
    items = {f"input[{index}]": item for index, item in enumerate(request.items)}
    offered = request.offered(items)
    return request.call(items, offered), offered


def messages(*items):
    return list(translated({"input": items})[0].conversation.messages)


def test_an_episode_of_codex_becomes_its_conversation():
    call, _ = translated(codex.request(codex.EPISODE))
    looks = (ToolCall("exec_command", {"cmd": "ls"}, "call_1"), ToolCall("mcp__notes__find", {}, "call_2"))
    assert call.conversation.messages == (
        Message("system", ("You write code.",)),
        Message("system", ("Stay in the sandbox.\nAsk first.",)),
        Message("user", ("The folder is /src.",)),
        Message("user", ("Fix the bug.",)),
        Message("assistant", ("Looking now.",), reasoning="I must look.", tool_calls=looks),
        Message("tool", ("main.py",), tool_call_id="call_1"),
        Message("tool", ("No notes.",), tool_call_id="call_2"),
        Message("assistant", tool_calls=(ToolCall("apply_patch", {"input": "-a\n+b"}, "call_3"),)),
        Message("tool", ("Patched.",), tool_call_id="call_3"),
        Message("system", ("The sandbox is open.",)),
        Message("user", ("Test it.",)),
    )
    shell, patch, find = call.conversation.tools
    assert (shell.parameters, shell.strict) == (codex.SHELL["parameters"], False)
    assert patch.description.endswith(codex.PATCH_GRAMMAR) and patch.strict
    assert (find.name, find.description) == ("mcp__notes__find", "The team's notes.\n\nFinds one.")
    assert not call.expected.parallel_calls


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss"])
def test_a_published_template_shows_all_of_that_episode(name):
    conversation = translated(codex.request(codex.EPISODE))[0].conversation
    prompt = ChatTemplate({"default": published_template(name)}).render(conversation).text
    texts = [message.text for message in conversation.messages if message.text]
    assert sorted(texts, key=prompt.index) == texts
    assert "Begin Patch" in prompt


def test_tools_may_come_as_an_item():
    added = {"type": "additional_tools", "role": "developer", "tools": [codex.SHELL, codex.NOTES]}
    call, _ = translated({"input": [added, codex.said("user", "Hello")], "tools": [codex.SHELL]})
    assert [tool.name for tool in call.conversation.tools] == ["exec_command", "mcp__notes__find"]


def test_images_keep_their_place_in_messages_and_results():
    content = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": "data:,", "detail": "auto"}]
    asked, result = messages({"role": "user", "content": content}, {"type": "function_call_output", "output": content})
    assert asked.parts == ("See", ImagePart("data:,", "input[0].content[1]"))
    assert result.parts == ("See", ImagePart("data:,", "input[1].output[1]"))


def test_two_replies_in_a_row_keep_their_own_reasoning():
    def thinks(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    assert messages(thinks("a"), codex.said("assistant", "b"), thinks("c"), codex.said("assistant", "d")) == [
        Message("assistant", ("b",), reasoning="a"),
        Message("assistant", ("d",), reasoning="c"),
    ]


@pytest.mark.parametrize(
    ("choice", "names", "must_call"),
    [
        ("none", [], False),
        ("required", ["exec_command", "apply_patch", "mcp__notes__find"], True),
        ({"type": "custom", "name": "apply_patch"}, ["apply_patch"], True),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "exec_command"}]},
            ["exec_command"],
            False,
        ),
    ],
)
def test_tool_choice_limits_the_calls_but_not_the_tools_that_are_shown(choice, names, must_call):
    call, _ = translated(codex.request("Hello", tool_choice=choice))
    assert ([tool.name for tool in call.expected.tools.values()], call.expected.must_call) == (names, must_call)
    assert len(call.conversation.tools) == 3


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ({"tools": [codex.SHELL, {"type": "web_search"}]}, r"^tools\[1\]: the type 'web_search' is not supported"),
        ({"tools": [codex.NOTES | {"tools": [{"type": "mcp"}]}]}, r"^tools\[0\].tools\[0\]: the type 'mcp'"),
        ({"tools": [codex.SHELL, codex.PATCH | {"name": "exec_command"}]}, "two tools with the name 'exec_command'"),
        ({"tools": [{"type": "function"}]}, r"^tools\[0\].name is missing"),
        ({"tool_choice": {"type": "file_search"}}, "^tool_choice: the type 'file_search'"),
        ({"tool_choice": {"type": "function", "name": "g"}}, "names 'g', which is not among the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, r"^input\[0\]: the type 'web_search_call'"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, r"^input\[0\]: the type 'compaction'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, r"^input\[0\].content\[0\]: .*input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]}, "image_url is missing"),
        ({"input": [{"role": "user", "content": "a", "attachments": ["b"]}]}, "'attachments' is not supported"),
        ({"input": [codex.EPISODE[5] | {"arguments": "{"}]}, r"^input\[0\]: '{' is not a JSON object"),
        ({"input": [{"type": "reasoning", "encrypted_content": "warmloop:?"}]}, r"^input\[0\].encrypted_content"),
        ({"input": []}, "input has no message"),
        ({"background": True}, "'background' is not supported"),
        ({"conversation": "conv_1"}, "use previous_response_id"),
        ({"include": ["message.output_text.logprobs"]}, "use chat completions"),
        ({"text": {"format": {"type": "json_schema"}}}, "^text.format: schema goes with"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(body, error):
    with pytest.raises(UserError, match=error):
        translated(body)


CALLS = [
    ToolCall("exec_command", {"cmd": "é\n"}),
    ToolCall("apply_patch", {"input": '"a"\n'}),
    ToolCall("apply_patch", {"patch": "a"}),
    ToolCall("mcp__notes__find", {}),
    ToolCall("never_offered", {"input": "a"}),
]
# Words that follow a marker come with the space that separates them.
GAINS = st.builds(Parts, *[st.sampled_from(["", " a", "\né"])] * 2, st.lists(st.sampled_from(CALLS), max_size=1))


@pytest.mark.slow
@given(gains=st.lists(GAINS, max_size=5), ending=st.sampled_from(["stop_token", "length"]))
def test_any_reply_is_a_valid_stream_and_comes_back_as_one_message(gains, ending):
    from openai.types.responses import ResponseOutputItemDoneEvent

    from tests.api.openai.responses.events import checked_item_events

    whole = Parts("".join(each.content for each in gains), "".join(each.reasoning for each in gains))
    whole.tool_calls = [call for each in gains for call in each.tool_calls]
    reply = ChatReply(parts=whole, ending=ending, stop_string=None, prompt_tokens=1, cached_tokens=0, sampled_tokens=1)
    output = OutputItems("resp_1", translated(codex.request("Hello"))[1], encodes_reasoning=True)
    stream = b"".join([*(event for each in gains for event in output.add(each)), *output.finish(reply)])
    events = checked_item_events(stream)
    assert [each.item.to_dict() for each in events if isinstance(each, ResponseOutputItemDoneEvent)] == output.items

    for items in (output.items, map(codex.kept, output.items)):
        [message] = messages(*items)
        calls = [ToolCall(call.name, call.arguments) for call in message.tool_calls]
        assert Parts(message.text, message.reasoning, calls) == whole
