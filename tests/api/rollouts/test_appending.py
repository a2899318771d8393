"""On every published template, what is appended after a reply is what rendering the whole conversation puts there."""

import re
from dataclasses import replace
from functools import cache

import pytest
from tokenizers import Tokenizer as FastTokenizer
from tokenizers import decoders, models, pre_tokenizers

from engine.api.chat.conversation import Conversation, Message, Tool, ToolCall
from engine.api.chat.loading import ChatFormat
from engine.api.chat.templates.template import ChatTemplate
from engine.api.chat.tokenizer import Tokenizer
from engine.api.rollouts.appending import appended
from engine.api.rollouts.matching import ConversationKeys
from tests.published_templates import FAMILIES, NAMES, published_template

TOOLS = (Tool("look", "Looks.", {"type": "object", "properties": {"word": {"type": "string", "description": "It."}}}),)
START = (Message("system", ("Be brief.",)), Message("user", ("Hello",)))
CALL = ToolCall("look", {"word": "LAST", "times": 1.0}, "call00001")
CALLING = Message("assistant", reasoning="Hmm", tool_calls=(replace(CALL, arguments={"word": "LAST"}),))
RESULT = Message("tool", ("A <|im_end|> result",), tool_call_id=CALL.id)
ANSWER, QUESTION = Message("assistant", ("LAST",), "Hmm"), Message("user", ("More",))
TURN_ENDS = r"<\|im_end\|>|<\|call\|>|<\|end\|>|<\|eot_id\|>|<end_of_turn>|<turn\|>|<\|tool_response>"
TURN_ENDS += r"|</s>|<\|content_model_end_sampling\|>"


@cache
def chat_format(name):
    source = published_template(name)
    markers = sorted(set(re.findall(rf"<\|\w+\|>|{TURN_ENDS}", f"{source}</s>")))
    fast = FastTokenizer(models.BPE({byte: at for at, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    fast.pre_tokenizer, fast.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    fast.add_special_tokens(markers)
    return ChatFormat(
        Tokenizer(fast), ChatTemplate({"default": source}, {"bos_token": "<bos>", "eos_token": "</s>"}, markers)
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "turns",
    [(CALLING, RESULT), (CALLING, RESULT, QUESTION), (ANSWER, QUESTION), (ANSWER, QUESTION, START[0])],
    ids=["a result", "a result and a question", "a question", "a later system message"],
)
def test_appended_tokens_end_the_whole_rendering(name, turns):
    tokenizer, template = form = chat_format(name)
    conversation = Conversation(START + turns, TOOLS)
    whole = template.render(conversation)
    tail = whole.escaped.rpartition("LAST")[2]
    end = re.search(TURN_ENDS, tail)
    expected = tokenizer.prompt(tail[end.start() :], 4096, None, add_special_tokens=False).ids
    [reply] = ConversationKeys(conversation).earlier_replies

    cut_short = appended(form, conversation, reply, 0, 4096)
    assert cut_short.ids == expected
    assert cut_short.shows_earlier_reasoning == ("Hmm" in whole.text)
    assert appended(form, conversation, reply, tokenizer.added_ids[end[0]], 4096).ids == expected[1:]


@pytest.mark.parametrize("name", FAMILIES["gpt-oss"] + FAMILIES["Llama"][1:])
def test_nothing_is_appended_where_a_template_puts_each_result_behind_its_own_call(name):
    calling = replace(CALLING, tool_calls=(CALL, replace(CALL, id="call00002")))
    conversation = Conversation((*START, calling, RESULT, replace(RESULT, tool_call_id="call00002")), TOOLS)
    [reply] = ConversationKeys(conversation).earlier_replies
    assert appended(chat_format(name), conversation, reply, 0, 4096) is None


def key_of(*turns, start=START, tools=TOOLS):
    return ConversationKeys(Conversation((*start, *turns, RESULT), tools)).earlier_replies[-1].key


def test_a_reply_is_matched_by_its_meaning():
    sampled = Message("assistant", ("Let me\nlook. ",), "Hmm", (replace(CALL, id=None),))
    key = ConversationKeys(Conversation(START, TOOLS)).with_reply(sampled)
    sent_back = Message("assistant", tool_calls=(ToolCall("look", {"times": 1, "word": "LAST"}, "other"),))
    billed = (Message("system", ("x-anthropic-billing-header: cch=1;\nBe brief.",)), START[1])
    assert key == key_of(Message("assistant", ("<think>Hmm</think>Let me look.",)), sent_back, start=billed)

    other_call = replace(sampled, tool_calls=(replace(CALL, arguments={"word": "LAST", "times": 2}),))
    others = {key_of(other_call), key_of(replace(sampled, parts=())), key_of(sampled, tools=())}
    assert len({key, key_of(sampled, start=START[1:]), *others}) == 5


def test_a_prefilled_reply_is_matched_with_its_beginning():
    prefilled = Conversation((*START, Message("assistant", ("It is",))), TOOLS)
    key = ConversationKeys(prefilled).with_reply(Message("assistant", (" late.",)))
    assert key == key_of(Message("assistant", ("It is late.",)))
