"""Plays the episodes of an RL step as an agent would: in text, through Chat Completions under a rollout's URL."""

import string
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
import numpy as np
import tinker

from engine.bench.presets import RolloutShape
from engine.bench.target import KEYS, TargetServer
from engine.bench.workloads.episodes import Episode

_CHARACTERS = np.frombuffer((string.ascii_lowercase + 5 * " ").encode(), "S1")


class Agents:
    """Plays episodes with about as many tokens as those that go through the SDK, counting the template's."""

    def __init__(self, target: TargetServer, shape: RolloutShape) -> None:
        self._shape = shape
        self._model = target.model
        self._url = target.url
        self._key = KEYS[target.user]
        text = _text(np.random.default_rng(0), shape.prompt_tokens)
        empty = self._count(["a"])
        per_character = (self._count([text]) - empty) / len(text)
        per_turn = self._count(["a", "a", "a"]) - empty
        self._prompt_length = max(round((shape.prompt_tokens - empty) / per_character), 1)
        self._result_length = max(round((shape.tool_tokens - per_turn) / per_character), 1)

    def episodes(self, sampler: tinker.SamplingClient, random: np.random.Generator) -> list[Episode]:
        shape = self._shape
        tasks = [_text(random, self._prompt_length) for _ in range(shape.prompts)]
        scripts = [
            [task, *(_text(random, self._result_length) for _ in range(shape.turns - 1))]
            for task in tasks
            for _ in range(shape.samples)
        ]
        with ThreadPoolExecutor(len(scripts)) as threads:
            return list(threads.map(partial(self._play_alone, sampler.get_sampler_handle()), scripts))

    def _connect(self) -> httpx.Client:
        # The server speaks plain HTTP, and loading the certificates would take 50 ms for each client.
        return httpx.Client(
            base_url=self._url, headers={"X-API-Key": self._key}, timeout=None, verify=False, trust_env=False
        )

    def _play_alone(self, handle: str, observations: Sequence[str]) -> Episode:
        """Plays an episode on a connection of its own, since a shared pool is searched whole for each call."""
        with self._connect() as http:
            return self._play(http, handle, observations)

    def _play(self, http: httpx.Client, handle: str, observations: Sequence[str]) -> Episode:
        # Reasoning is kept, since the SDK's episodes are one sequence each too.
        opened = _post(http, "/api/v1/rollouts", {"model": handle, "keep_reasoning": True})
        messages: list[dict[str, Any]] = []
        for observation in observations:
            messages.append({"role": "user", "content": observation})
            body = {"model": "agent", "messages": messages, "max_tokens": self._shape.new_tokens, "ignore_eos": True}
            messages.append(_post(http, f"{opened['base_url']}/v1/chat/completions", body)["choices"][0]["message"])
        path = f"/api/v1/rollouts/{opened['id']}"
        read = http.get(path, params={"messages": "new"}).raise_for_status().json()
        http.delete(path).raise_for_status()
        [sequence] = read["sequences"]
        sampled = np.flatnonzero(sequence["mask"]).tolist()
        return Episode(
            tokens=sequence["tokens"],
            sampled=sampled,
            logprobs=[sequence["logprobs"][position] for position in sampled],
            prompt_tokens=sum(call["start"] for call in read["calls"]),
            cached_tokens=sum(call["cached_tokens"] for call in read["calls"]),
        )

    def _count(self, texts: Sequence[str]) -> int:
        """Returns the tokens of a prompt in which the user and the assistant say these texts in turn."""
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        with self._connect() as http:
            counted = _post(
                http, "/anthropic/api/v1/messages/count_tokens", {"model": self._model, "messages": messages}
            )
        return int(counted["input_tokens"])


def _post(http: httpx.Client, url: str, body: dict[str, Any]) -> Any:
    return http.post(url, json=body).raise_for_status().json()


def _text(random: np.random.Generator, length: int) -> str:
    return random.choice(_CHARACTERS, length).tobytes().decode()
