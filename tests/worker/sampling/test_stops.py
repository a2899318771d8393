"""A stop string ends a sequence at the token that completes it, however the tokenizer spells it."""

from types import SimpleNamespace

import pytest
from transformers import PreTrainedTokenizerFast

from engine.worker.sampling.stops import StopChecker
from tests.api.chat.test_text import sentencepiece
from tests.worker.harness import sample

GRINS = ["<0xF0>", "<0x9F>", "<0x98>", "<0x80>"] * 2


@pytest.mark.parametrize("steps", [1, 3, 20])
@pytest.mark.parametrize(
    ("pieces", "stop", "kept"),
    [
        (["▁a", "b", "a"], " ab", 2),
        (["▁", "b"], " ", 1),
        (["a", "b", "b"], " a", None),
        ([*GRINS, "<0x0A>", *GRINS], "\n", 9),
        (["a", *GRINS], "😀😀", 9),
    ],
)
def test_sentencepiece_s_leading_space_and_byte_tokens_count(rig, pieces, stop, kept, steps):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=sentencepiece())
    stops, tokens = StopChecker(rig.worker.model, tokenizer), tokenizer.convert_tokens_to_ids(pieces)
    group = SimpleNamespace(stop_tokens=frozenset(), command=sample(None, 3, params={"stop_strings": (stop,)}))
    ends = (
        at + count
        for at in range(0, len(tokens), steps)
        if (count := stops.first_stop(SimpleNamespace(group=group, tokens=tokens[:at]), tokens[at : at + steps]))
    )
    assert next(ends, None) == kept
