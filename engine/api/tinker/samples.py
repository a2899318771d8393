"""Turns an `asample` request into a checked command. Scheduling fills in its tenant and version later."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator

from engine.api.common import checks
from engine.api.common.bodies import Body, Count, Integers, Positive, brief
from engine.api.common.images import ONLY_INLINE, ImageReader, from_base64
from engine.api.tinker import tensors
from engine.records.base import Array, Record
from engine.records.errors import UserError
from engine.records.images import Images
from engine.records.launch import ModelInfo
from engine.records.sampling import PromptScoring, Sample, SamplingParams

_TARGETS = "target_prompt_logprobs"


class PromptReport(Record, frozen=True):
    """How the client wants its prompt's logprobs laid out. It is stored with the request's future."""

    logprobs: bool
    # This is the first position whose logprob and top-k tokens are returned.
    first: int
    # These describe sparse targets. Each row's entries are scored side by side, and returned under the same indices.
    width: int = 0
    row_starts: Array | None = None
    columns: Array | None = None


class _Chunk(Body):
    type: str = "encoded_text"
    tokens: Integers | None = None
    data: str | None = None
    # This is not used, because the file itself says what its format is.
    format: str | None = None
    expected_tokens: Count | None = None

    @field_validator("type")
    @classmethod
    def _is_known(cls, kind: str) -> str:
        if kind not in ("encoded_text", "image"):
            raise ValueError(f"chunks of kind {brief(kind)} are not supported: {ONLY_INLINE}")
        return kind

    def checked(self, field: str, position: int, reader: ImageReader) -> list[int]:
        if self.type == "image" and self.data is not None and self.tokens is None:
            return reader.add(from_base64(self.data, f"{field}.data"), field, position, self.expected_tokens)
        if self.type == "encoded_text" and self.tokens is not None and self.data is None:
            return self.tokens
        raise UserError(f"{field} needs tokens if it is text, or data if it is an image, and not both")


class _ModelInput(Body):
    chunks: Annotated[list[_Chunk], Field(fail_fast=True)]

    @property
    def has_images(self) -> bool:
        return any(chunk.type == "image" for chunk in self.chunks)

    def checked(self, model: ModelInfo, *, only_scored: bool = False) -> tuple[Array, Images | None]:
        ids: list[int] = []
        reader = ImageReader(model)
        for index, chunk in enumerate(self.chunks):
            ids += chunk.checked(f"prompt.chunks[{index}]", len(ids), reader)
        return checks.checked_prompt(ids, model, only_scored=only_scored), reader.images


class _Params(Body):
    max_tokens: Positive | None = None
    seed: checks.Seed | None = None
    stop: str | Annotated[list[Any], Field(max_length=checks.MAX_STOPS)] | None = None
    temperature: checks.Temperature = 1.0
    top_k: checks.TopK = -1
    top_p: checks.TopP = 1.0

    def checked(self, prompt: Array, model: ModelInfo) -> SamplingParams:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        strings = [stop for stop in stops if isinstance(stop, str)]
        tokens = [stop for stop in stops if type(stop) is int]
        if len(strings) + len(tokens) != len(stops):
            raise UserError(f"stop is {brief(stops)}, but must be a string, strings or token ids")
        checks.check_token_ids(np.array(tokens, object), "stop", model)
        return SamplingParams(
            max_tokens=checks.checked_max_tokens(self.max_tokens, prompt, model),
            seed=checks.seed_or_random(self.seed),
            temperature=self.temperature,
            top_k=checks.checked_top_k(self.top_k, model),
            top_p=self.top_p,
            stop_strings=checks.checked_stop_strings(strings),
            stop_tokens=tuple(tokens),
            stop_at_eos=self.stop is None or bool(strings),
        )


class _TargetTensor(Body):
    data: Integers
    dtype: Literal["int64"]
    shape: Annotated[Integers, Field(min_length=2, max_length=2)]
    sparse_crow_indices: Integers | None = None
    sparse_col_indices: Integers | None = None


class SampleRequest(Body):
    """The body of an `asample` request."""

    type: Literal["sample"] = "sample"
    sampling_session_id: str
    seq_id: Count
    prompt: _ModelInput
    sampling_params: _Params
    num_samples: Positive = 1
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: Positive | None = None
    topk_prompt_logprobs: Count = 0
    topk_sample_logprobs: Count = 0
    target_prompt_logprobs: _TargetTensor | None = None
    prompt_alt_tokens_k: Count = 0
    record_stability_info: bool | None = None

    def checked(self, model: ModelInfo, max_samples: int) -> tuple[Sample, PromptReport | None]:
        scores = (
            self.prompt_logprobs,
            self.topk_prompt_logprobs,
            self.target_prompt_logprobs,
            self.prompt_alt_tokens_k,
        )
        prompt, images = self.prompt.checked(model, only_scored=any(scores) and self.sampling_params.max_tokens == 1)
        params = self.sampling_params.checked(prompt, model)
        checks.check_at_most(self.num_samples, max_samples, "num_samples", "--max-samples-per-request")
        checks.check_top(self.topk_sample_logprobs, self.num_samples * params.max_tokens, "topk_sample_logprobs", model)
        scoring, report = self._scoring(len(prompt), model)
        sample = Sample(
            tenant="",
            version=None,
            prompt=prompt,
            params=params,
            num_samples=self.num_samples,
            top_logprobs=self.topk_sample_logprobs,
            scoring=scoring,
            images=images,
            is_recorded=bool(self.record_stability_info),
        )
        return sample, report

    def _scoring(self, length: int, model: ModelInfo) -> tuple[PromptScoring | None, PromptReport | None]:
        first = 1
        rows = length - 1
        logprobs = bool(self.prompt_logprobs or self.topk_prompt_logprobs)
        if self.prompt_logprobs_last_n is not None:
            if not logprobs:
                raise UserError("prompt_logprobs_last_n needs prompt_logprobs")
            checks.check_at_most(self.prompt_logprobs_last_n, rows, "prompt_logprobs_last_n", "all but the first token")
            first = length - self.prompt_logprobs_last_n
        report = PromptReport(logprobs, first)
        targets = None
        if self.target_prompt_logprobs is not None:
            targets, report = _checked_targets(self.target_prompt_logprobs, rows, report, model)
        every_position = targets is not None or self.prompt_alt_tokens_k > 0
        if not (every_position or logprobs):
            return None, None
        checks.check_top(self.topk_prompt_logprobs, length, "topk_prompt_logprobs", model)
        checks.check_top(self.prompt_alt_tokens_k, rows, "prompt_alt_tokens_k", model)
        scoring = PromptScoring(
            1 if every_position else first, self.topk_prompt_logprobs, targets, self.prompt_alt_tokens_k
        )
        return scoring, report


def _checked_targets(
    given: _TargetTensor, rows: int, report: PromptReport, model: ModelInfo
) -> tuple[Array, PromptReport]:
    """Returns the tokens to score at each position, with -1 for none, and the report that lays them out again."""
    if given.shape[0] != rows or given.shape[1] < 1:
        raise UserError(f"{_TARGETS} has the shape {given.shape}, but this prompt needs [{rows}, K]")
    ids = np.array(given.data, np.int64)
    checks.check_token_ids(ids, f"{_TARGETS}.data", model, lowest=-1)
    if given.sparse_crow_indices is None and given.sparse_col_indices is None:
        checks.check_elements(given.shape[1], f"a row of {_TARGETS}")
        return tensors.dense(ids, given.shape, _TARGETS).astype(np.int32), report

    row_starts = np.array(given.sparse_crow_indices or [], np.int64)
    columns = np.array(given.sparse_col_indices or [], np.int64)
    tensors.check_sparse(ids, row_starts, columns, given.shape, _TARGETS)
    widest = int(np.diff(row_starts).max(initial=1))
    checks.check_elements(rows * widest, _TARGETS)
    targets = np.full((rows, widest), -1, np.int32)
    targets[tensors.listed_elements(row_starts, widest)] = ids
    return targets, PromptReport(report.logprobs, report.first, given.shape[1], row_starts, columns)
