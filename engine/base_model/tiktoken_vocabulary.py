"""Builds the tokenizer of a checkpoint that has tiktoken's ranks and a tokenizer class of its own.

That class is never run. What it would add to the ranks comes from tokenizer_config.json and from the family's file.
"""

import base64
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from engine.base_model.family_spec import TiktokenSpec
from engine.base_model.files import read_side_file

_RANKS = ("*.tiktoken", "tiktoken.model")
_TEMPLATE = "chat_template.jinja"


class _Converter(TikTokenConverter):  # type: ignore[misc]
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """Returns the ranks. tiktoken's own reader would answer from a cache that knows a file only by its path."""
        pairs = map(bytes.split, filter(None, Path(tiktoken_url).read_bytes().splitlines()))
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}


def read_tiktoken(source: str, revision: str | None, spec: TiktokenSpec) -> Any | None:
    """Returns the tokenizer, or None if the model has no ranks. Raises `ValueError` if its files do not agree."""
    folder = Path(source)
    if not folder.is_dir():
        folder = Path(snapshot_download(source, revision=revision, allow_patterns=[*_RANKS, _TEMPLATE]))
    files = sorted(file for pattern in _RANKS for file in folder.glob(pattern))
    if not files:
        return None
    if len(files) > 1:
        raise ValueError(f"the model has several vocabularies, {files[0].name} and {files[1].name}")
    tokenizer = _Converter(str(files[0]), spec.pattern).converted()
    config = read_side_file(source, revision, "tokenizer_config.json")
    added = config.get("added_tokens_decoder") or {
        token: {"content": text, "special": text.startswith("<|")}
        for token, text in enumerate(spec.added_tokens, tokenizer.get_vocab_size())
    }
    for token in sorted(added, key=int):
        text = added[token]["content"]
        tokenizer.add_tokens([AddedToken(text, normalized=False, special=added[token].get("special", False))])
        if tokenizer.token_to_id(text) != int(token):
            raise ValueError(f"{text} should have the id {token}, which does not follow those in {files[0].name}")
    template = folder / _TEMPLATE
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=spec.end_token,
        chat_template=template.read_text(encoding="utf-8") if template.exists() else config.get("chat_template"),
    )
