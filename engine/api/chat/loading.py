"""Loads a base model's tokenizer and chat template, as transformers reads them from its files.

transformers' tokenizer classes would bring torch into the server, so a short-lived process runs them.
"""

import json
import subprocess
import threading
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from tokenizers import Tokenizer as FastTokenizer

from engine.api.chat.templates.template import ChatTemplate
from engine.api.chat.tokenizer import Tokenizer
from engine.records.errors import ServerError
from engine.records.launch import ModelInfo
from engine.system.toolchain import python_command

_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class ChatFormat(NamedTuple):
    tokenizer: Tokenizer
    template: ChatTemplate


def chat_format_of(model: ModelInfo) -> ChatFormat:
    """Returns a model's tokenizer and template. Call it in a thread: the first call takes seconds and may download."""
    with _locks[model.source]:
        return load_chat_format(model.source, model.revision)


@cache
def load_chat_format(source: str, revision: str | None = None) -> ChatFormat:
    command = [*python_command(), "-m", "engine.base_model.tokenizer", source, revision or ""]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ServerError(f"the model's tokenizer.json and tokenizer_config.json cannot be read: {cause[:300]}")
    read = json.loads(process.stdout.splitlines()[-1])
    tokenizer = Tokenizer(FastTokenizer.from_str(read["tokenizer"]))
    special_tokens = [text for text, token in tokenizer.added_ids.items() if token in tokenizer.special_ids]
    template = ChatTemplate(read["chat_templates"], read["named_tokens"], special_tokens, read["response_template"])
    return ChatFormat(tokenizer, template)
