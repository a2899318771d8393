"""Samples the episodes of one RL step: in groups of one length, in uneven lengths, or over several turns."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import tinker

from engine.bench.data import datum, model_input
from engine.bench.presets import RolloutShape
from engine.bench.target import fixed_length
from engine.records.base import Array

_LENGTH_SPREAD = 0.6


@dataclass
class Episode:
    """One sequence to train on, with what the sampler said about it."""

    tokens: list[int]
    # These are the positions in `tokens` that were sampled, and the sampler's logprobs for them.
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    # These count the prompts of all its turns, and how much of them was not computed for this episode.
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def add_turn(self, reply: tinker.SampledSequence, cached_tokens: int) -> None:
        self.prompt_tokens += len(self.tokens)
        self.cached_tokens += cached_tokens
        self.sampled += range(len(self.tokens), len(self.tokens) + len(reply.tokens))
        self.tokens += reply.tokens
        self.logprobs += reply.logprobs or []

    def datum(self, advantage: float) -> tinker.Datum:
        logprobs, advantages = np.zeros((2, len(self.tokens)), np.float32)
        logprobs[self.sampled] = self.logprobs
        advantages[self.sampled] = advantage
        return datum(np.array(self.tokens), logprobs=logprobs[1:], advantages=advantages[1:])


def logprob_gaps(episodes: list[Episode], trained: tinker.ForwardBackwardOutput) -> Array:
    """Returns how far the trainer's logprob is from the sampler's, for each sampled token."""
    differences = [
        output["logprobs"].to_numpy()[np.array(each.sampled) - 1] - np.array(each.logprobs, np.float32)
        for each, output in zip(episodes, trained.loss_fn_outputs, strict=True)
    ]
    gaps: Array = np.abs(np.concatenate(differences))
    return gaps


def sample_episodes(
    shape: RolloutShape, vocab_size: int, sampler: tinker.SamplingClient, random: np.random.Generator
) -> list[Episode]:
    prompts = random.integers(vocab_size, size=(shape.prompts, shape.prompt_tokens))
    if shape.turns == 1 and not shape.uneven:
        params = fixed_length(shape.new_tokens, temperature=shape.temperature)
        futures = [sampler.sample(model_input(each), shape.samples, params) for each in prompts]
        return [
            each for prompt, future in zip(prompts, futures, strict=True) for each in group(prompt, future.result())
        ]
    # Each episode makes its own requests, and goes on as soon as its own reply has come.
    starts = prompts.repeat(shape.samples, axis=0)
    tool_results = random.integers(vocab_size, size=(len(starts), shape.turns - 1, shape.tool_tokens))
    each_params = [fixed_length(each, temperature=shape.temperature) for each in reply_lengths(shape).ravel().tolist()]
    with ThreadPoolExecutor(len(starts)) as threads:
        return list(threads.map(partial(_play, sampler), starts, each_params, tool_results))


def reply_lengths(shape: RolloutShape) -> Array:
    """Returns the new tokens in each turn of each episode, as `[prompts, samples]`.

    Uneven lengths are log-normal, and vary as much between prompts as between the samples of one.
    """
    if not shape.uneven:
        return np.full((shape.prompts, shape.samples), shape.new_tokens)
    random = np.random.default_rng(1)
    by_prompt = random.normal(0, _LENGTH_SPREAD, (shape.prompts, 1))
    by_sample = random.normal(0, _LENGTH_SPREAD, (shape.prompts, shape.samples))
    lengths: Array = np.maximum(shape.new_tokens * np.exp(by_prompt + by_sample), shape.fewest_tokens).astype(int)
    return lengths


def group(prompt: Array, response: tinker.SampleResponse) -> list[Episode]:
    """Returns an episode for each sample of one prompt. All but the first share the whole prompt."""
    episodes = [Episode(prompt.tolist()) for _ in response.sequences]
    for index, (episode, reply) in enumerate(zip(episodes, response.sequences, strict=True)):
        episode.add_turn(reply, len(prompt) if index else response.prompt_cache_hit_tokens)
    return episodes


def _play(
    sampler: tinker.SamplingClient, prompt: Array, params: tinker.SamplingParams, tool_results: Sequence[Array]
) -> Episode:
    episode = Episode([])
    for observation in (prompt, *tool_results):
        episode.tokens += observation.tolist()
        response = sampler.sample(tinker.ModelInput.from_ints(episode.tokens), 1, params).result()
        episode.add_turn(response.sequences[0], response.prompt_cache_hit_tokens)
    return episode
