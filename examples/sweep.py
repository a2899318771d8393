"""Trains eight runs at once, compares their histories, and resumes the best.

    python examples/sweep.py

It needs a running server, which it finds by TINKER_BASE_URL and TINKER_API_KEY.
"""

import argparse
import itertools
import os
from typing import Any

import httpx
import tinker

RANKS = (2, 8)
LEARNING_RATES = (1e-5, 1e-4, 1e-3, 1e-1)
QUESTION, ANSWER = "The office cat is called", " Professor Waffles."


def train(runs: list[tuple[tinker.TrainingClient, float]], data: list[tinker.Datum], steps: int) -> None:
    """Trains each run at its learning rate. All are sent before any is waited for, so they share the model's passes."""
    for _ in range(steps):
        futures: list[tinker.APIFuture[Any]] = []
        for trainer, learning_rate in runs:
            futures.append(trainer.forward_backward(data, "cross_entropy"))
            futures.append(trainer.optim_step(tinker.AdamParams(learning_rate=learning_rate)))
        for future in futures:
            try:
                future.result()
            except tinker.RequestFailedError as error:
                # A diverged run's step is refused once its gradient is not finite. That must not end the others.
                print(error)


def history_of(trainer: tinker.TrainingClient) -> dict[str, Any]:
    url = f"{os.environ['TINKER_BASE_URL'].rstrip('/')}/api/v1/runs/{trainer.model_id}/history"
    history: dict[str, Any] = (
        httpx.get(url, headers={"X-API-Key": os.environ["TINKER_API_KEY"]}).raise_for_status().json()
    )
    return history


def describe(history: dict[str, Any]) -> str:
    outcome = "diverged" if history["diverged"] else f"loss {history['loss']:.3f}"
    return f"{history['name']:<28} step {history['step']}  {outcome}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="the steps of the sweep, and again of the resumed run")
    given = parser.parse_args()

    with tinker.ServiceClient(display_name="cat sweep") as service:
        runs = []
        for rank, learning_rate in itertools.product(RANKS, LEARNING_RATES):
            labels = {"name": f"rank {rank}, lr {learning_rate:g}", "learning_rate": str(learning_rate)}
            trainer = service.create_lora_training_client(given.model, rank=rank, seed=0, user_metadata=labels).result()
            runs.append((trainer, learning_rate))

        tokenizer = trainer.get_tokenizer()
        prompt, answer = tokenizer.encode(QUESTION), tokenizer.encode(ANSWER, add_special_tokens=False)
        tokens, weights = prompt + answer, [0.0] * (len(prompt) - 1) + [1.0] * len(answer)
        inputs = {"target_tokens": tokens[1:], "weights": weights}
        data = [tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)]

        train(runs, data, given.steps)
        for trainer, _ in runs:
            trainer.save_state("swept").result()
        histories = [history_of(trainer) for trainer, _ in runs]
        print(*map(describe, histories), sep="\n")

    # The sweep's runs have ended, and their histories and checkpoints remain.
    best = min((history for history in histories if not history["diverged"]), key=lambda history: history["loss"])
    with tinker.ServiceClient(display_name="cat") as service:
        path, labels = best["checkpoints"][-1]["path"], {"name": f"{best['name']}, resumed"}
        trainer = service.create_training_client_from_state_with_optimizer(path, user_metadata=labels).result()
        train([(trainer, best["learning_rate"])], data, given.steps)
        print(describe(history_of(trainer)))
        print(trainer.save_weights_for_sampler("final").result().path)


if __name__ == "__main__":
    main()
