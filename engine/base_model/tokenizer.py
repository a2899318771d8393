"""Loads a base model's tokenizer, as transformers builds it from tokenizer.json, tokenizer_config.json and its class.

The worker imports this module. The server runs it as a program, which prints the tokenizer and its templates as JSON.
"""

import json
import sys
from importlib.resources import files
from typing import Any

from engine.base_model import families
from engine.base_model.files import CONFIG_FILE, reachable_source, read_side_file


def read_tokenizer(source: str, revision: str | None) -> Any:
    """Returns the model's tokenizer. Raises `OSError` or `ValueError` if it has none."""
    from transformers import AutoTokenizer

    from engine.base_model.tiktoken_vocabulary import read_tiktoken

    source = reachable_source(source, revision)
    family = families.family_of(read_side_file(source, revision, CONFIG_FILE).get("model_type", ""))
    tokenizer = read_tiktoken(source, revision, family.tiktoken) if family.tiktoken else None
    if tokenizer is None:
        # Where mistral-common is installed, as it is beside vLLM, a tekken.json would get a class with no template.
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False, mistral_format=False
        )
    if family.chat_template and not tokenizer.chat_template:
        tokenizer.chat_template = files(families).joinpath(family.chat_template).read_text(encoding="utf-8")
    # Where the files are missing, some classes make up a vocabulary of their special tokens alone.
    ordinary = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    if not any(token.isalnum() for token in ordinary):
        raise ValueError("the model's files have no vocabulary")
    return tokenizer


def _described(tokenizer: Any) -> dict[str, Any]:
    templates = tokenizer.chat_template or {}
    return {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "named_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        "chat_templates": {"default": templates} if isinstance(templates, str) else templates,
        "response_template": getattr(tokenizer, "response_template", None),
    }


if __name__ == "__main__":
    # transformers imports torch wherever it finds it, which takes seconds. A tokenizer does not need it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        print(json.dumps(_described(read_tokenizer(sys.argv[1], sys.argv[2] or None))))
    except (OSError, ValueError) as error:
        sys.exit(" ".join(str(error).split()))
