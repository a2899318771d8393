from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from engine.api.chat.token_cache import TokenCache
from tests.api.chat.test_text import byte_level, sentencepiece

TEXTS = st.lists(st.sampled_from(["a", "b", " ", "é", "<", "<m>", "<n>", "[INST]"]), max_size=12).map("".join)


def with_prefix_space():
    """Llama 2's tokenizer puts a space before each part of a text."""
    built = sentencepiece()
    built.normalizer = normalizers.Prepend("▁")
    return built


@pytest.mark.parametrize("build", [byte_level, sentencepiece, with_prefix_space])
@pytest.mark.parametrize(
    "other",
    [
        AddedToken("<n>", normalized=True),
        AddedToken("<n>", normalized=False, rstrip=True),
        AddedToken("<n>", normalized=False, lstrip=True),
        AddedToken("<n>", normalized=False, single_word=True),
        AddedToken("a<", normalized=False),
    ],
    ids=["normalized", "rstrip", "lstrip", "single word", "overlapping"],
)
def test_pieces_have_the_tokens_of_the_whole_text(build, other):
    tokenizer = build()
    tokenizer.add_special_tokens(["<m>", "[INST]"])
    tokenizer.add_tokens([other])
    cache = TokenCache(tokenizer, most_bytes=10_000)

    @given(TEXTS)
    def check(text):
        assert cache.encode("ada", text).tolist() == tokenizer.encode(text, add_special_tokens=False).ids

    check()


def test_only_the_pieces_that_this_user_has_not_sent_lately_are_tokenized():
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["<m>"])
    watched = Mock(wraps=tokenizer)
    cache = TokenCache(watched, most_bytes=10_000)

    def tokenized(user, text):
        cache.encode(user, text)
        return watched.encode_batch_fast.call_args.args[0]

    assert tokenized("ada", "a<m>b") == ["a", "<m>b"]
    assert tokenized("ada", "a<m>b<m>c") == ["<m>c"]
    assert tokenized("bob", "a<m>b") == ["a", "<m>b"]
    tokenized("bob", "x" * 2200)
    assert tokenized("ada", "a<m>b") == ["a", "<m>b"]
