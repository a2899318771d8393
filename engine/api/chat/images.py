"""Turns the images of a chat from `data:` URLs into their tokens in the prompt."""

from collections.abc import Sequence

from engine.api.chat.conversation import ImagePart
from engine.api.chat.tokenizer import Prompt
from engine.api.common.bodies import brief
from engine.api.common.images import ImageReader, from_base64
from engine.records.errors import UserError
from engine.records.launch import ModelInfo


def with_images(prompt: Prompt, images: Sequence[ImagePart], model: ModelInfo) -> Prompt:
    """Returns the prompt with the one token that the template left for each image repeated to that image's size."""
    assert model.vision
    ids = prompt.ids
    token_id = model.vision.token_id
    reader = ImageReader(model)
    if (found := ids.count(token_id)) != len(images):
        raise UserError(
            f"the messages have {len(images)} image(s), but their prompt has the image token {found} time(s): "
            "this model's chat template does not show images in messages of every role"
        )
    expanded: list[int] = []
    remaining = iter(images)
    for token in ids:
        if token == token_id:
            image = next(remaining)
            expanded += reader.add(_content(image.url, image.field), image.field, len(expanded))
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
