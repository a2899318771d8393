"""A worker in the test's own process, and PEFT beside it as the oracle."""

import dataclasses
import itertools
import threading
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from engine.records.errors import Failure
from engine.records.launch import Launch, WorkerSettings
from engine.records.sampling import RECORDED_TOP, Candidates, Progress, Sample, SamplingParams
from engine.records.training import LOSSES, AdamParams, Attach, Batch, ForwardBackward, OptimStep, Publish, Save
from engine.records.weights import OPTIMIZER_STATE, AdapterSpec, Version
from engine.worker.memory.planner import make_plan
from engine.worker.request import Request
from engine.worker.worker import Worker
from tests.tiny import VOCAB_SIZE
from tests.worker.oracle import in_float32, trained, with_adapter

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and `make test-gpu`")

_names = itertools.count()


def launch_for(model, folder, **settings):
    settings = WorkerSettings(base_model=str(model), **{"device": "cpu"} | settings)
    return Launch(
        settings=settings, epoch=0, secret="s", versions_dir=folder / "versions", scratch_dir=folder / "scratch"
    )


class Rig:
    def __init__(self, model, folder, plan=None, **settings):
        """`plan` has fields of the memory plan to overrule, or is a function from the plan to those."""
        self.base, self.folder, self.progress = model, folder, []

        def replanned(*arguments):
            made = make_plan(*arguments)
            return dataclasses.replace(made, **(plan(made) if callable(plan) else plan or {}))

        with patch("engine.worker.worker.make_plan", replanned):
            self.worker = Worker(launch_for(model, folder, **settings))

    @property
    def holds_no_pages(self):
        return self.worker.cache.pages.available == self.worker.cache.pages.total

    def submit(self, *arrivals, users=None):
        """One turn, after each pair of a command and its answer has come. Returns their ids."""
        users = users or [""] * len(arrivals)
        requests = [Request(next(_names), user, *arrival) for user, arrival in zip(users, arrivals, strict=True)]
        self.worker.step(requests)
        return [request.id for request in requests]

    def run(self, *commands, user=""):
        """Submits them together, and returns their outcomes."""
        outcomes, done = {}, threading.Semaphore(0)

        def answer_for(index):
            def answer(outcome):
                if isinstance(outcome, Progress):
                    self.progress.append(outcome)
                else:
                    outcomes[index] = outcome
                    done.release()

            return answer

        arrivals = [(command, answer_for(index)) for index, command in enumerate(commands)]
        self.submit(*arrivals, users=[user] * len(arrivals))
        while self.worker.has_work:
            self.worker.step()
        assert all(done.acquire(timeout=120) for _ in commands)
        return [outcomes[index] for index in range(len(commands))]

    def do(self, *commands, user=""):
        outcomes = self.run(*commands, user=user)
        assert not [outcome for outcome in outcomes if isinstance(outcome, Failure)], outcomes
        return outcomes[-1]

    def tenant(self, rank=4, seed=0, steps=1, learning_rate=3e-3, **modules):
        """After a step B is no longer zero, so every matrix matters and has a gradient."""
        name, spec = f"tenant-{next(_names)}", AdapterSpec(rank, seed, **modules)
        self.do(Attach(name, spec))
        for step in range(steps):
            self.do(train(name, [9, 14], seed=seed + step), OptimStep(name, AdamParams(learning_rate, eps=1e-6)))
        return name, spec

    def poison(self, tenant):
        """Make its weights NaN, which no step does, but which a checkpoint of an older release may hold."""
        slot = self.worker.trainer.slots.get(tenant)
        for values in (slot.master, slot.frozen.values):
            values.fill_(torch.nan)

    def save(self, tenant, contents="gradients", versions="none"):
        return self.do(Save(tenant, str(self.folder / f"saved-{next(_names)}"), contents, versions))

    def state(self, tenant):
        folder = Path(self.save(tenant).folder)
        return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}

    def gradients(self, tenant):
        tensors = load_file(Path(self.save(tenant).folder) / OPTIMIZER_STATE)
        return {name.removeprefix("gradient/"): tensors[name] for name in tensors if name.startswith("gradient/")}

    def publish(self, tenant, spec, write=False):
        name = f"version-{next(_names)}"
        version = Version(name, spec, str(self.folder / "versions" / tenant / name))
        self.do(Publish(tenant, version, write))
        return version

    def oracle(self, tenant, spec, device="cpu"):
        """The tenant as it is now, loaded by PEFT or transformers from its checkpoint."""
        folder = self.save(tenant, "weights").folder
        if not spec.rank:
            return in_float32(folder, device).eval()
        return with_adapter(self.base, Path(folder), device).eval()


def train(tenant, lengths, seed=0, loss="cross_entropy", width=1, forward_only=False, vocabulary=VOCAB_SIZE, **config):
    rng, total = np.random.default_rng(seed), sum(lengths)
    made = {
        "weights": rng.uniform(-0.5, 1, (total, width)),
        "logprobs": rng.normal(-np.log(vocabulary), 0.5, (total, width)),
        "advantages": rng.normal(0, 1, (total, width)),
        "sequence_ratio_mask": (np.arange(total)[:, None] % 3 > 0) * 1.0,
    }
    batch = Batch(
        np.array(lengths, np.int32),
        np.full(len(lengths), width if width > 1 else 0, np.int32),
        rng.integers(0, vocabulary, total, np.int32),
        rng.integers(0, vocabulary, (total, width), np.int32),
        {name: made[name].astype(np.float32) for name in LOSSES[loss].inputs},
    )
    if loss == "stable_reinforce":
        batch = with_sampler_top(batch, rng, vocabulary)
    return ForwardBackward(tenant, batch, loss, LOSSES[loss].defaults | config, forward_only)


def with_sampler_top(batch, rng, vocabulary):
    """Every fourth token is a prompt's, and some sampled ones have no advantage."""
    places = np.arange(len(batch.tokens))[:, None]
    advantages = batch.inputs["advantages"] * (places % 4 > 0) * (places % 7 > 0)
    count = np.count_nonzero(advantages)
    tokens = (rng.integers(0, vocabulary, (count, 1)) + 3 * np.arange(RECORDED_TOP)) % vocabulary
    logprobs = np.log(rng.dirichlet(np.ones(RECORDED_TOP + 1), count)[:, 1:])
    return replace(
        batch,
        inputs=batch.inputs | {"advantages": advantages, "is_sampled": places % 4 > 0},
        sampler_top=Candidates(tokens.astype(np.int32), logprobs.astype(np.float32)),
    )


def with_tokens(command, sequences):
    """The same request for other tokens, which have the same lengths."""
    return replace(command, batch=replace(command.batch, tokens=np.concatenate(sequences, dtype=np.int32)))


def branching(rng, prefix=64, vocabulary=256):
    """A group's samples, a longer turn of one of them, that prompt alone, a repeat, and a stranger."""
    prompt, *tails = (rng.integers(0, vocabulary, length) for length in (prefix, 40, 7, 19, 5, 11))
    first = np.concatenate([prompt, tails[0]])
    return [
        first,
        np.concatenate([prompt, tails[1]]),
        tails[4],
        np.concatenate([first, tails[2]]),
        prompt,
        first,
        np.concatenate([prompt[:-9], tails[3]]),
    ]


def sample(version, prompt, tenant="sampler", max_tokens=8, seed=0, params=None, **options):
    if isinstance(prompt, int):
        prompt = np.random.default_rng(prompt).integers(0, 256, prompt)
    params = SamplingParams(max_tokens, seed, **{"stop_at_eos": False} | (params or {}))
    return Sample(tenant, version, np.array(prompt, np.int32), params, **options)


def all_logprobs(oracle, tokens):
    """[tokens, vocabulary]"""
    ids = torch.as_tensor(np.asarray(tokens), device=oracle.device).long()
    return oracle(input_ids=ids[None], use_cache=False).logits[0].float().log_softmax(-1)


def target_logprobs(oracle, batch):
    sequences = np.split(batch.tokens, np.cumsum(batch.lengths)[:-1])
    logprobs = torch.cat([all_logprobs(oracle, tokens) for tokens in sequences])
    return logprobs.gather(1, torch.from_numpy(batch.targets).long().to(oracle.device))


def backpropagate(oracle, command):
    """For cross-entropy. Returns the logprobs."""
    logprobs = target_logprobs(oracle, command.batch)
    (-torch.from_numpy(command.batch.inputs["weights"]).to(oracle.device) * logprobs).sum().backward()
    return logprobs.detach().cpu()


def gradient_error(found, oracle):
    """Relative, over all matrices. Unlike in PEFT, an adapter on Qwen4's n-gram layer must have no gradient."""
    expected = {
        name: torch.zeros_like(p) if p.grad is None or (".ple." in name and "lora_" in name) else p.grad
        for name, p in trained(oracle).items()
    }
    assert found.keys() == expected.keys()
    error = sum((found[name] - expected[name].cpu()).double().square().sum() for name in found)
    return float((error / sum(gradient.double().square().sum().cpu() for gradient in expected.values())).sqrt())


@torch.no_grad()
def completion_logprobs(oracle, prompt, completion):
    logprobs = all_logprobs(oracle, [*prompt, *completion.tokens[:-1]])[len(prompt) - 1 :].cpu()
    return logprobs[range(len(logprobs)), completion.tokens.tolist()].numpy()


def tokens_of(samples):
    return [completion.tokens.tolist() for completion in samples.completions]


def record_passes(rig):
    """A list that takes each batch that the model runs from now on."""
    batches, forward = [], rig.worker.model.forward

    def recording(batch, *arguments):
        batches.append(batch)
        return forward(batch, *arguments)

    rig.worker.model.forward = recording
    return batches


def rows_of(batches, mode):
    return sum(len(batch.tokens) for batch in batches if batch.mode is mode)
