"""What a user's script does through the SDK, the same under every placement and sampler."""

import tinker

TOKENS = [7, 21, 34, 55, 89, 144, 233, 8, 13]
PROMPT = tinker.ModelInput.from_ints(TOKENS[:3])
GREEDY = tinker.SamplingParams(max_tokens=6, temperature=0, stop=[])


def datum(tokens):
    inputs = {"target_tokens": tokens[1:], "weights": [1.0] * (len(tokens) - 1)}
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


class Learner:
    def __init__(self, service, model, **options):
        self.trainer = service.create_lora_training_client(model, **{"rank": 4, "seed": 0} | options).result()
        self.losses = []

    def step(self):
        backward = self.trainer.forward_backward([datum(TOKENS), datum(TOKENS[::-2])], "cross_entropy")
        self.trainer.optim_step(tinker.AdamParams(learning_rate=3e-3, eps=1e-6)).result()
        self.losses.append(backward.result().metrics["loss:sum"])

    def publish(self):
        return self.trainer.save_weights_and_get_sampling_client().result()

    def greedy(self):
        return greedy(self.publish()).tokens

    def logprobs(self, tokens):
        """The trainer's, of these tokens after the prompt."""
        output = self.trainer.forward([datum([*PROMPT.to_ints(), *tokens])], "cross_entropy").result()
        return output.loss_fn_outputs[0]["logprobs"].tolist()[-len(tokens) :]


def greedy(sampler):
    return sampler.sample(PROMPT, 1, GREEDY).result().sequences[0]
