"""Tells a client process what it needs to know of the server that it measures."""

from dataclasses import dataclass

import tinker

from engine.bench.child_server import API_KEY
from engine.bench.presets import Preset

ADAM = tinker.AdamParams(learning_rate=1e-5)
# A sample that only warms up has this many new tokens.
WARM_UP_TOKENS = 8

MAIN_USER = "local"
NEIGHBOURS = ("first", "second", "third", "fourth")
KEYS = {MAIN_USER: API_KEY} | {user: f"tml-{user}" for user in NEIGHBOURS}


@dataclass(frozen=True)
class TargetServer:
    url: str
    model: str
    vocab_size: int
    preset: Preset
    user: str = MAIN_USER

    def connect(self) -> tinker.ServiceClient:
        return tinker.ServiceClient(base_url=self.url, api_key=KEYS[self.user])

    def create(self, service: tinker.ServiceClient, rank: int | None = None) -> tinker.TrainingClient:
        """Creates a run whose adapter is on attention and the MLP, as in the baselines."""
        return service.create_lora_training_client(self.model, rank or self.preset.rank, train_unembed=False).result()


def fixed_length(new_tokens: int, top_p: float = 1, temperature: float = 1) -> tinker.SamplingParams:
    return tinker.SamplingParams(max_tokens=new_tokens, stop=[], top_p=top_p, temperature=temperature)
