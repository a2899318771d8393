"""Carries reasoning in a field that clients send back unread: Anthropic's `signature` or OpenAI's `encrypted_content`.

The text is only encoded, and keeps no secret.
"""

import base64

_PREFIX = "warmloop:"


def encode_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def decode_reasoning(encoded: str | None) -> str:
    """Returns the text that `encode_reasoning` was given. Raises `ValueError` if its result has been changed."""
    if not (encoded and encoded.startswith(_PREFIX)):
        # Another provider has encrypted this for its own models.
        return ""
    return base64.b64decode(encoded.removeprefix(_PREFIX), validate=True).decode()
