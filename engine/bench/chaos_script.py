"""A tenant's script: an ordinary SDK client with no error handling, whose every choice follows from its seed."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tinker

from engine.child_server import API_KEY

MODEL_NAME = "chaos"
TOKEN_IDS = 256

# With Adam's usual tiny eps, and nothing to pull weights back, other batch-mates' rounding would grow into real
# differences over thousands of steps.
_ADAM = tinker.AdamParams(learning_rate=3e-3, eps=1.0, weight_decay=10)
_KEPT_SAMPLERS = 3


class Round(NamedTuple):
    """Every number that a round was told."""

    computed: np.ndarray
    drawn: np.ndarray  # sampled tokens and their logprobs, apart because rounding may tip a draw


@dataclass
class Script:
    url: str
    seed: str
    longest: int  # tokens in a sequence
    seen: list[Round] = field(default_factory=list)

    def play(self, is_over: Callable[[int], bool]) -> str:
        """Run rounds until `is_over` says so of their count. Returns the path of the final state."""
        self._dice = dice = random.Random(self.seed)
        with tinker.ServiceClient(base_url=self.url, api_key=API_KEY) as self._service:
            self._trainer = self._service.create_lora_training_client(
                MODEL_NAME, rank=dice.choice([2, 4, 8, 16]), seed=dice.randrange(1 << 30)
            ).result()
            self._samplers = [self._service.create_sampling_client(base_model=MODEL_NAME).result()]
            while not is_over(len(self.seen)):
                self.seen.append(self._round(str(len(self.seen))))
            self._trainer.optim_step(_ADAM)  # so that unstepped gradients show in the state
            return self._trainer.save_state("final").result().path

    def _round(self, name: str) -> Round:
        """Everything is queued before anything is awaited. A third of the rounds leave their gradients unstepped."""
        dice, trainer = self._dice, self._trainer
        backwards = [trainer.forward_backward(self._batch(), "cross_entropy") for _ in range(dice.randint(1, 2))]
        steps = [trainer.optim_step(_ADAM)] if dice.random() < 2 / 3 else []
        params = tinker.SamplingParams(max_tokens=4, stop=[], seed=dice.randrange(1 << 30))
        prompt = tinker.ModelInput.from_ints(self._tokens(self.longest // 4))
        samples = dice.choice(self._samplers).sample(prompt, 2, params, include_prompt_logprobs=True)
        self._sometimes_save(name)
        computed = [
            *(output["logprobs"].to_numpy() for future in backwards for output in future.result().loss_fn_outputs),
            *(np.array(list((future.result().metrics or {}).values())) for future in steps),
            np.array((samples.result().prompt_logprobs or [])[1:]),  # these tell which weights answered
        ]
        drawn = [[*each.tokens, *(each.logprobs or [])] for each in samples.result().sequences]
        return Round(np.concatenate(computed), np.concatenate(drawn))

    def _sometimes_save(self, name: str) -> None:
        roll = self._dice.random()
        if roll < 0.25:
            self._samplers.append(self._trainer.save_weights_and_get_sampling_client().result())
        elif roll < 0.3:
            path = self._trainer.save_weights_for_sampler(name).result().path
            self._samplers.append(self._service.create_sampling_client(model_path=path).result())
        elif roll < 0.32:
            path = self._trainer.save_state(name).result().path
            self._trainer = self._service.create_training_client_from_state_with_optimizer(path).result()
        del self._samplers[:-_KEPT_SAMPLERS]

    def _batch(self) -> list[tinker.Datum]:
        sequences = [self._tokens(self._dice.randint(4, self.longest)) for _ in range(self._dice.randint(1, 3))]
        return [
            tinker.Datum(
                tinker.ModelInput.from_ints(tokens[:-1]),
                {
                    "target_tokens": tinker.TensorData(tokens[1:], "int64"),
                    "weights": tinker.TensorData([1.0] * (len(tokens) - 1), "float32"),
                },
            )
            for tokens in sequences
        ]

    def _tokens(self, count: int) -> list[int]:
        return [self._dice.randrange(TOKEN_IDS) for _ in range(count)]
