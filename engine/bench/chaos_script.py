"""A tenant's script: an ordinary SDK client whose every choice follows from its seed.

It handles no error but a full disk's refusal. Such a request must have changed nothing, so a twin leaves it out.
In place of a refused batch the twin sends a wrong one, so that the step behind it fails there too.
"""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import tinker

from engine.bench.child_server import API_KEY

MODEL_NAME = "chaos"
TOKEN_IDS = 256

# With Adam's usual tiny eps, and nothing to pull weights back, other batch-mates' rounding would grow into real
# differences over thousands of steps.
_ADAM = tinker.AdamParams(learning_rate=3e-3, eps=1.0, weight_decay=10)
_KEPT_SAMPLERS = 3
_FULL_DISK = re.compile("could not write to its data folder|could not be written")
_BEHIND_FAILED_BATCH = "optim_step was not applied, because a request before it failed"


class Round(NamedTuple):
    """Every number that a tenant received in one round of its script."""

    computed: np.ndarray
    # Sampled tokens and their logprobs are kept apart, because rounding may tip a draw.
    drawn: np.ndarray


@dataclass
class Script:
    url: str
    seed: str
    # This is the most tokens that a sequence may have.
    longest: int
    # If this is set, the tenant trains on its own samples with `stable_reinforce`.
    reinforces: bool = False
    # These are the numbers of the requests that a full disk refused.
    refused: set[int] = field(default_factory=set)
    seen: list[Round] = field(default_factory=list)

    def play(self, is_over: Callable[[int], bool]) -> str:
        """Runs rounds until `is_over` is true of their count. Returns the path of the final state."""
        self._numbers = count()
        # Rollouts are trained on a round later, so that faults come between a sampling record and its use.
        self._rollouts: list[tinker.Datum] = []
        self._rng = rng = random.Random(self.seed)
        with tinker.ServiceClient(base_url=self.url, api_key=API_KEY) as self._service:
            self._trainer = self._service.create_lora_training_client(
                MODEL_NAME, rank=rng.choice([2, 4, 8, 16]), seed=rng.randrange(1 << 30)
            ).result()
            self._samplers = [
                self._service.create_sampling_client(
                    base_model=MODEL_NAME, record_stability_info=self.reinforces
                ).result()
            ]
            while not is_over(len(self.seen)):
                self.seen.append(self._round(str(len(self.seen))))
            # One last step makes any remaining gradients show in the state.
            self._trainer.optim_step(_ADAM)
            return self._trainer.save_state("final").result().path

    def _round(self, name: str) -> Round:
        """Runs one round, queueing everything before awaiting anything.

        A third of the rounds take no optimizer step.
        """
        rng, trainer, send = self._rng, self._trainer, self._send
        backwards = [
            send(partial(trainer.forward_backward, *arguments), partial(trainer.forward_backward, arguments[0], "gspo"))
            for arguments in self._training_calls()
        ]
        steps = [send(partial(trainer.optim_step, _ADAM))] if rng.random() < 2 / 3 else []
        group_size, max_tokens = (4, self.longest // 8) if self.reinforces else (2, 4)
        params = tinker.SamplingParams(max_tokens=max_tokens, stop=[], seed=rng.randrange(1 << 30))
        prompt = tinker.ModelInput.from_ints(self._tokens(self.longest // 4))
        sampler = rng.choice(self._samplers)
        sampling = send(partial(sampler.sample, prompt, group_size, params, include_prompt_logprobs=True))
        self._sometimes_save(name)
        computed, drawn = [np.zeros(1)], [np.zeros(1)]
        for result in filter(None, (wait() for wait in backwards)):
            computed += [output["logprobs"].to_numpy() for output in result.loss_fn_outputs]
        for result in filter(None, (wait() for wait in steps)):
            computed.append(np.array(list(result.metrics.values())))
        if samples := sampling():
            # The prompt's logprobs tell which weights answered.
            computed.append(np.array(samples.prompt_logprobs[1:]))
            drawn += [np.array([*each.tokens, *each.logprobs]) for each in samples.sequences]
        self._rollouts = _rollouts(prompt.to_ints(), samples.sequences) if samples and self.reinforces else []
        return Round(np.concatenate(computed), np.concatenate(drawn))

    def _training_calls(self) -> list[tuple[Any, ...]]:
        """Returns the arguments of this round's `forward_backward` calls."""
        if not self.reinforces:
            return [(self._batch(), "cross_entropy") for _ in range(self._rng.randint(1, 2))]
        config = {"kl_estimator": self._rng.choice(["k1", "k3"])}
        return [(self._rollouts, "stable_reinforce", config)] if self._rollouts else []

    def _sometimes_save(self, name: str) -> None:
        roll = self._rng.random()
        trainer = self._trainer
        service = self._service
        send = self._send
        sampler = None
        records = self.reinforces
        if roll < 0.25:
            sampler = send(partial(trainer.save_weights_and_get_sampling_client, record_stability_info=records))()
        elif roll < 0.3:
            if saved := send(partial(trainer.save_weights_for_sampler, name))():
                create = partial(service.create_sampling_client, model_path=saved.path, record_stability_info=records)
                sampler = send(create)()
        elif roll < 0.32 and (saved := send(partial(trainer.save_state, name))()):
            resumed = send(partial(service.create_training_client_from_state_with_optimizer, saved.path))()
            self._trainer = resumed or trainer
        self._samplers += [sampler] if sampler else []
        del self._samplers[:-_KEPT_SAMPLERS]

    def _send(self, request: Callable[[], Any], if_refused: Callable[[], Any] = lambda: None) -> Callable[[], Any]:
        """Returns a function that waits for the result, which is None if a full disk refused the request."""
        number = next(self._numbers)
        if number in self.refused:
            if_refused()
            return lambda: None
        future = request()

        def wait() -> Any:
            try:
                return future.result()
            except Exception as error:
                if _BEHIND_FAILED_BATCH in str(error):
                    return None
                if not _FULL_DISK.search(str(error)):
                    raise
            self.refused.add(number)
            return None

        return wait

    def _batch(self) -> list[tinker.Datum]:
        sequences = [self._tokens(self._rng.randint(4, self.longest)) for _ in range(self._rng.randint(1, 3))]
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

    def _tokens(self, length: int) -> list[int]:
        return [self._rng.randrange(TOKEN_IDS) for _ in range(length)]


def _rollouts(prompt: list[int], sequences: Sequence[tinker.SampledSequence]) -> list[tinker.Datum]:
    """Returns training data for sampled sequences. A sequence's reward is its share of even tokens."""
    rewards = np.array([np.mean(np.array(each.tokens) % 2 == 0) for each in sequences])
    data = []
    padding = [0.0] * (len(prompt) - 1)
    for sequence, advantage in zip(sequences, (rewards - rewards.mean()).tolist(), strict=True):
        tokens = [*prompt, *sequence.tokens]
        length = len(sequence.tokens)
        inputs = {
            "target_tokens": tinker.TensorData(tokens[1:], "int64"),
            "logprobs": tinker.TensorData([*padding, *(sequence.logprobs or [])], "float32"),
            "advantages": tinker.TensorData(padding + [advantage] * length, "float32"),
        }
        prompted = partial(tinker.PromptProvenanceSpan, sequence_id=sequence.sequence_id)
        sampled = partial(tinker.SampledProvenanceSpan, sequence_id=sequence.sequence_id)
        data.append(
            tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs).with_provenance(
                [prompted(length=len(prompt)), sampled(length=length - 1)],
                [prompted(offset=1, length=len(padding)), sampled(length=length)],
            )
        )
    return data
