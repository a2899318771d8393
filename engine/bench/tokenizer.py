"""Makes up a tokenizer and a chat template for a model of random weights, so that it can be chatted with.

What a grammar costs depends on the size of the vocabulary and on how its tokens branch, so both are like a real one's.
"""

import json
import random
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_END = "<|im_end|>"
# Without a pad token, Unsloth would add one and resize the embeddings.
_PAD = "<|pad|>"
_SPECIAL = ("<|im_start|>", _END, _PAD)
_CALL_TAGS = ("<tool_call>", "</tool_call>")
# A byte-level vocabulary writes a space as Ġ.
_FIRST_CHARACTERS = string.ascii_letters + string.digits + string.punctuation + 60 * "Ġ"
_LATER_CHARACTERS = 40 * string.ascii_lowercase + string.ascii_uppercase + string.digits + string.punctuation
_LONGEST_TOKEN = 16

_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall these between <tool_call> and </tool_call>:\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder: Path, vocab_size: int, eos_token_id: int) -> None:
    """Writes a byte-level BPE tokenizer of exactly this many tokens, with a template in the manner of ChatML."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    markers = [marker for marker in (*_SPECIAL, *_CALL_TAGS) if marker != _END]
    merges = _merges(vocab_size - len(alphabet) - len(markers) - 1)
    tokens = [*alphabet, *map("".join, merges), *markers]
    tokens.insert(eos_token_id, _END)
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL))
    tokenizer.add_tokens(list(_CALL_TAGS))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "pad_token": _PAD,
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _merges(count: int) -> list[tuple[str, str]]:
    """Returns merges that each add one character to an earlier token, and that all make different tokens."""
    rng = random.Random(0)
    stems = list(_FIRST_CHARACTERS)
    merges: dict[tuple[str, str], None] = {}
    while len(merges) < count:
        merge = rng.choice(stems), rng.choice(_LATER_CHARACTERS)
        if merge not in merges and len(merge[0]) < _LONGEST_TOKEN:
            merges[merge] = None
            stems.append("".join(merge))
    return list(merges)
