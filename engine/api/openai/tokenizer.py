"""The base model's tokenizer, read without transformers' own classes, which would bring in torch."""

from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from tokenizers import Tokenizer as FastTokenizer

from engine.records.errors import ServerError, UserError
from engine.records.images import Images
from engine.token_bytes import token_bytes

_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "*.jinja"]
_MAX_CHARACTERS_PER_TOKEN = 32  # on average: longer text cannot fit the context, and is not worth tokenizing


class Truncation(NamedTuple):
    length: int
    side: Literal["left", "right"]  # the one that is cut off

    def keeps(self, units_per_token: int = 1) -> slice:
        size = self.length * units_per_token
        return slice(-size, None) if self.side == "left" else slice(size)


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None = None  # as the client wrote it, if the ids are all of it
    offsets: list[int] | None = None  # of each token in `text`
    images: Images | None = None


class Tokenizer:
    """Making one reads files, and may download them."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        # Imported here, since it would be a quarter of the server's start.
        from huggingface_hub import snapshot_download

        try:
            self.folder = Path(source)
            if not self.folder.is_dir():
                self.folder = Path(snapshot_download(source, revision=revision, allow_patterns=_FILES))
            self._tokenizer = FastTokenizer.from_str((self.folder / "tokenizer.json").read_text(encoding="utf-8"))
        except OSError as error:
            raise ServerError(f"the model's tokenizer.json cannot be read: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {described.content: token for token, described in added.items()}
        self.special_ids = frozenset(token for token, described in added.items() if described.special)
        decode = partial(self.decode, skip_special_tokens=False)
        self.bytes_of = cache(partial(token_bytes, decode, self._tokenizer.id_to_token))

    def prompt(
        self, given: str | list[int], context_length: int, truncation: Truncation | None, *, add_special_tokens: bool
    ) -> Prompt:
        if not isinstance(given, str):
            return Prompt(given[truncation.keeps()] if truncation else given)
        text = given[truncation.keeps(_MAX_CHARACTERS_PER_TOKEN)] if truncation else given
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * context_length:
            raise UserError(
                f"the prompt has {len(text):,} characters, too many for a context of {context_length} tokens"
            )
        # Unlike `encode`, the batch form lets other threads run.
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        if truncation and (len(encoding.ids) > truncation.length or text != given):
            return Prompt(encoding.ids[truncation.keeps()])
        offsets, reached = [], 0
        for start, end in encoding.offsets:
            # A span may leave out its token's leading space, and that of an added special token is empty.
            offsets.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return Prompt(encoding.ids, text, offsets)

    def decode(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens)
        return text
