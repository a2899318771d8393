"""Images in a chat: from `data:` URLs to their tokens in the prompt."""

from collections.abc import Mapping

from engine.api.bodies import brief
from engine.api.images import ImageReader, from_base64
from engine.api.openai.tokenizer import Prompt
from engine.records.errors import UserError
from engine.records.launch import ModelInfo


def with_images(prompt: Prompt, urls: Mapping[str, str], model: ModelInfo) -> Prompt:
    """`urls` are by field, in order. The chat template has left one image token for each, which grows to its size."""
    assert model.vision
    ids, token_id, reader = prompt.ids, model.vision.token_id, ImageReader(model)
    if (found := ids.count(token_id)) != len(urls):
        raise UserError(
            f"the messages have {len(urls)} image(s), but their prompt has the image token {found} time(s): "
            "the chat template left one out, or a text spells that token"
        )
    expanded: list[int] = []
    remaining = iter(urls.items())
    for token in ids:
        if token == token_id:
            field, url = next(remaining)
            expanded += reader.add(_content(url, field), field, len(expanded))
        else:
            expanded.append(token)
    return Prompt(expanded, images=reader.images)


def _content(url: str, field: str) -> bytes:
    header, _, data = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise UserError(
            f"{field} has the URL {brief(url)}, but the server fetches no URL and reads no path: "
            "send the file itself, as 'data:image/jpeg;base64,...'"
        )
    return from_base64(data, field)
