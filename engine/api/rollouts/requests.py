"""The body of the request that opens a rollout."""

import dataclasses
from typing import Any

import msgspec
from pydantic import field_validator

from engine.api.chat.sampling import Sampling
from engine.api.common import checks
from engine.api.common.bodies import Body, Integers, Positive, Strings, brief

MAX_METADATA_BYTES = 1 << 16


class RolloutParams(Body):
    """The fields of the SDK's `SamplingParams`, and the other ways in which agents change what is sampled."""

    max_tokens: Positive | None = None
    seed: checks.Seed | None = None
    stop: str | Strings | Integers | None = None
    temperature: checks.Temperature | None = None
    top_k: checks.TopK | None = None
    top_p: checks.TopP | None = None
    min_p: checks.MinP | None = None
    presence_penalty: checks.Penalty | None = None
    frequency_penalty: checks.Penalty | None = None
    repetition_penalty: checks.RepetitionPenalty | None = None

    def fields(self) -> dict[str, Any]:
        """Returns the settings that were given, under their names in `Sampling`."""
        given = self.model_dump(include=set(RolloutParams.model_fields), exclude_none=True)
        if isinstance(self.stop, list) and self.stop and isinstance(self.stop[0], int):
            given["stop_token_ids"] = given.pop("stop")
        return given


class OpenRollout(Body):
    model: str
    sampling_params: RolloutParams | None = None
    # If `model` is a sampling client's handle, the default is that client's setting.
    record_stability_info: bool | None = None
    keep_reasoning: bool | None = None
    metadata: dict[str, Any] | None = None

    @field_validator("metadata")
    @classmethod
    def _is_small(cls, metadata: dict[str, Any] | None) -> dict[str, Any] | None:
        if len(msgspec.json.encode(metadata)) > MAX_METADATA_BYTES:
            raise ValueError(f"{brief(metadata)} is larger than {MAX_METADATA_BYTES:,} bytes of JSON")
        return metadata


def under_rollout(asked: Sampling, rollout_params: dict[str, Any]) -> Sampling:
    """Returns an agent's sampling settings with those of its rollout over them.

    The agent's `max_tokens` was meant for another model, so it is lowered to the room that the context has.
    """
    return dataclasses.replace(asked, lowers_max_tokens=True, **rollout_params)
