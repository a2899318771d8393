"""The types of the fields that several of the SDK's requests have."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from engine.adapters.serve.encryption import checked_recipient
from engine.api.common.bodies import Count, brief

MAX_METADATA_BYTES = 1 << 20
MAX_TTL_S = 10 * 366 * 86400

# The SDK puts a name into a URL as it is, so one with these characters could be saved but never addressed.
_NAME = re.compile(r"(?!\.\.?$)[^/\\?#%\x00-\x1f\x7f]{1,200}")


def _checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{brief(name)} cannot name a checkpoint: use 1 to 200 characters, and none of / \\ ? # %")
    return name


def _as_text(metadata: dict[str, Any]) -> dict[str, str]:
    """Returns metadata with every value as text. The SDK sends values of any type, but reads back only text."""
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in metadata.items()}
    if sum(len(name.encode()) + len(text.encode()) for name, text in texts.items()) > MAX_METADATA_BYTES:
        raise ValueError(f"it is larger than {MAX_METADATA_BYTES >> 20} MB")
    return texts


Label = Annotated[str, Field(max_length=1024)]
CheckpointName = Annotated[str, AfterValidator(_checked_name)]
Metadata = Annotated[dict[str, Any], AfterValidator(_as_text)]
# An empty list is refused: whoever sends one may believe that the files are encrypted.
Recipients = Annotated[list[Annotated[str, AfterValidator(checked_recipient)]], Field(min_length=1, max_length=10)]
Ttl = Annotated[int, Field(ge=1, le=MAX_TTL_S)]


class Scope(BaseModel, extra="forbid"):
    """The query of a lookup. Users share no projects here, so both scopes hold the same things."""

    access_scope: Literal["owned", "accessible"] = "owned"


class Paging(Scope):
    limit: Count | None = None
    offset: Count = 0
