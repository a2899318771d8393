"""The settings that choose a base model. `engine.Config` provides them, and this folder needs nothing else of it."""

from typing import Protocol


class ModelSettings(Protocol):
    base_model: str
    revision: str | None
    fingerprint: str | None
    alias: list[str]
    random_weights: bool
    accept_changed_weights: bool

    @property
    def served_name(self) -> str:
        """The name that clients give the model."""

    @property
    def given_sequence_length(self) -> int | None:
        """`max_sequence_length` if the operator set it, and otherwise None."""
