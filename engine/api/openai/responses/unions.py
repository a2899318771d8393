"""Chooses a member of a union by an object's `type`, so that an error speaks of that member alone."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, Discriminator, Tag, model_validator

from engine.api.common.bodies import brief

OTHER = "other"


def member(name: str) -> Tag:
    # A name with brackets is left out of the path in an error message.
    return Tag(f"type[{name}]")


def by_type(*names: str, default: str = OTHER) -> Discriminator:
    """Returns a discriminator that gives any type but these to the member `OTHER`."""

    def choose(given: Any) -> str:
        kind = given.get("type") if isinstance(given, dict) else getattr(given, "type", OTHER)
        kind = default if kind is None else kind
        return member(kind if kind in names else OTHER).tag

    return Discriminator(choose)


class _Unsupported(BaseModel):
    type: Any = None

    @model_validator(mode="after")
    def _refuse(self) -> Self:
        raise ValueError(
            f"the type {brief(self.type)} is not supported: this server runs no tools and keeps no files. "
            "It takes text, images, and the client's own function and custom tools"
        )


Unsupported = Annotated[_Unsupported, member(OTHER)]
