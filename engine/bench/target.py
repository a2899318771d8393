"""What a client process needs to know of the server that it measures."""

from dataclasses import dataclass

import tinker

from engine.bench.child_server import API_KEY
from engine.bench.presets import Preset

ADAM = tinker.AdamParams(learning_rate=1e-5)

MAIN_USER, NEIGHBOURS = "local", ("first", "second", "third", "fourth")
KEYS = {MAIN_USER: API_KEY} | {user: f"tml-{user}" for user in NEIGHBOURS}


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    vocab_size: int
    preset: Preset
    user: str = MAIN_USER

    def connect(self) -> tinker.ServiceClient:
        return tinker.ServiceClient(base_url=self.url, api_key=KEYS[self.user])

    def create(self, service: tinker.ServiceClient, rank: int | None = None) -> tinker.TrainingClient:
        """An adapter on attention and MLP, as in the baselines."""
        return service.create_lora_training_client(self.model, rank or self.preset.rank, train_unembed=False).result()


def fixed_length(new_tokens: int, top_p: float = 1) -> tinker.SamplingParams:
    return tinker.SamplingParams(max_tokens=new_tokens, stop=[], top_p=top_p)
