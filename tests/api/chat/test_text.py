import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as FastTokenizer
from tokenizers import decoders, models, pre_tokenizers, processors

from engine.api.chat.text import TextStream, echo_of, joined
from engine.api.chat.tokenizer import Prompt, Tokenizer

SPECIAL = "<|im_start|>"
PARTS = st.sampled_from(["a", "b", " ", "é", "字", "\ufffd", SPECIAL])
WORDS = st.lists(PARTS, min_size=1, max_size=3).map("".join)


def byte_level():
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "aÃ"]  # the last ends in half a character
    built = FastTokenizer(models.BPE({piece: n for n, piece in enumerate(vocabulary)}, [("a", "b"), ("a", "Ã")]))
    built.pre_tokenizer, built.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return built


def sentencepiece():
    vocabulary = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    built = FastTokenizer(
        models.BPE({piece: n for n, piece in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True)
    )
    built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    built.decoder = decoders.Sequence(steps)
    built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    built.add_special_tokens(["<s>"])
    return built


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def tokenizer(request):
    built = request.param()
    built.add_special_tokens([SPECIAL])
    return Tokenizer(built)


def encoded(tokenizer, text):
    return tokenizer.prompt(text, 1000, None, add_special_tokens=True, with_offsets=True)


def continuation(tokenizer, text):
    """A prompt, and the tokens that add `text` to it."""
    prompt = encoded(tokenizer, "x").ids
    return prompt, encoded(tokenizer, "x" + text).ids[len(prompt) :]


def streamed(tokenizer, prompt, tokens, reason, stops=(), step=1, skip=True, include=False):
    stream = TextStream(tokenizer, prompt, stops, skip_special_tokens=skip, include_stop=include)
    ends = range(step, len(tokens) + step, step)
    added = [stream.add(tokens[end - step : end], reason if end >= len(tokens) else None) for end in ends]
    return "".join(joined(pieces, skip_special_tokens=skip) for pieces in added)


@given(
    st.lists(PARTS, min_size=1).map("".join),
    st.lists(WORDS, max_size=2),
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
)
def test_text_is_whole_characters_and_is_cut_at_the_stop_string(tokenizer, text, stops, step, skip, include):
    prompt, tokens = continuation(tokenizer, text)
    expected, reason = text, "length"
    for count in range(1, len(tokens) + 1):  # a sampler stops with the token that completes a stop string
        seen = b"".join(map(tokenizer.bytes_of, tokens[:count])).decode(errors="ignore")
        if found := [(seen.index(stop), len(stop)) for stop in stops if stop in seen]:
            start, length = min(found)
            expected, reason, tokens = seen[: start + include * length], "stop", tokens[:count]
            break
    # Without the special tokens, a cut inside one leaves none of it.
    if skip:
        expected = "".join(
            char for char, shown in zip(expected, text.replace(SPECIAL, "\0" * 12), strict=False) if shown != "\0"
        )
    assert streamed(tokenizer, prompt, tokens, reason, stops, step, skip, include) == expected


def test_a_stop_string_may_begin_with_a_special_token(tokenizer):
    assert streamed(tokenizer, *continuation(tokenizer, f" yes{SPECIAL}user"), "stop", [f"{SPECIAL}user"]) == " yes"


def test_a_special_token_that_may_begin_a_stop_string_stays_whole(tokenizer):
    prompt, tokens = continuation(tokenizer, SPECIAL + "b")
    stream = TextStream(tokenizer, prompt, [">a"], skip_special_tokens=True, include_stop=False)
    assert stream.add(tokens, "length") == [(SPECIAL, True), ("b", False)]


@pytest.mark.parametrize("last", ["!", SPECIAL])
def test_a_stop_token_is_shown_only_on_request(tokenizer, last):
    sampled = (tokenizer, *continuation(tokenizer, " a" + last), "stop", ["a?"])
    assert (streamed(*sampled, skip=False), streamed(*sampled, skip=False, include=True)) == (" a", " a" + last)


def test_a_character_may_begin_in_the_prompt_or_never_end(tokenizer):
    prompt, tokens = continuation(tokenizer, "字字")
    assert streamed(tokenizer, prompt + tokens[:2], tokens[2:-1], "length") == "字\ufffd"


@pytest.mark.parametrize("as_ids", [False, True])
def test_an_echo_is_the_prompt_and_each_offset_is_where_its_token_starts(tokenizer, as_ids):
    prompt = encoded(tokenizer, "a字!")
    text, offsets = echo_of(Prompt(prompt.ids) if as_ids else prompt, tokenizer, skip_special_tokens=True)
    assert (text, offsets) == ("a字!", [0] * (len(prompt.ids) - 4) + [1, 1, 1, 2])


@pytest.mark.parametrize("tokenizer", [sentencepiece], indirect=True)
def test_the_first_token_is_added_only_on_request(tokenizer):
    assert [tokenizer.prompt("a", 9, None, add_special_tokens=add).ids for add in (True, False)] == [[0, 4], [4]]
