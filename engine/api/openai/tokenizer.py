"""The base model's tokenizer and chat template, read without transformers, which would bring in torch."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from engine.records.errors import ServerError, UserError

_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
_MAX_CHARACTERS_PER_TOKEN = 32  # on average: longer text cannot fit the context, and is not worth tokenizing


class ChatTokenizer:
    """Making one reads files, and may download them."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        try:
            folder = Path(source)
            if not folder.is_dir():
                folder = Path(snapshot_download(source, revision=revision, allow_patterns=_FILES))
            self._tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
        except OSError as error:
            raise ServerError(f"the model's tokenizer.json cannot be read: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._template = _read_template(folder, config)

    def encode(self, text: str, context_length: int, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * context_length:
            raise UserError(
                f"the prompt has {len(text):,} characters, too many for a context of {context_length} tokens"
            )
        # Unlike `encode`, the batch form lets other threads run.
        ids: list[int] = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any], context_length: int) -> list[int]:
        if self._template is None:
            raise UserError("this model has no chat template; use completions")
        fixed = self._special_tokens | {"messages": messages, "add_generation_prompt": True}
        try:
            text = self._template.render({"tools": None, "documents": None} | variables | fixed)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the model's chat template refuses these messages: {error}") from error
        return self.encode(text, context_length, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        """The text without special tokens."""
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        return text

    def spell(self, token: int) -> str:
        """One token's text, special or not."""
        # After another token, since a tokenizer may drop the space that starts a text.
        alone, twice = self._tokenizer.decode([token], False), self._tokenizer.decode([token, token], False)
        text: str = twice[len(alone) :] or alone
        return text


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _read_template(folder: Path, config: dict[str, Any]) -> jinja2.Template | None:
    file = folder / "chat_template.jinja"
    source = file.read_text(encoding="utf-8") if file.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = next((named["template"] for named in source if named["name"] == "default"), None)
    if source is None:
        return None
    # The options and names that transformers gives a template.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    names = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source, globals=names)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
