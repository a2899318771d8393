"""Measures whether the server that is being timed gives the right numbers."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import httpx
import tinker
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file

from engine.bench.child_server import API_KEY
from engine.bench.data import batches, model_input, supervised
from engine.bench.model import BenchModel
from engine.bench.report import Figure
from engine.bench.rig import Rig
from engine.bench.target import TargetServer, fixed_length
from engine.bench.workloads.episodes import group, logprob_gaps
from engine.records.base import Array
from engine.records.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_GAP_SEQUENCES = 8
_GAP_TOKENS = 32
_PRACTICE = tinker.AdamParams(learning_rate=3e-4)
# The API shows no gradients. With so large an epsilon and no momentum, a step subtracts the gradient itself.
_SUBTRACT_GRADIENT = tinker.AdamParams(learning_rate=1e9, eps=1e9, beta1=0, beta2=0)


def numerics(rig: Rig) -> Iterator[Figure]:
    yield Figure("numerics", "sampler against trainer", "mean logprob gap", [rig.client(_sampler_gap)])
    if rig.preset.oracle_fits:
        logprob_error, gradient_error = rig.client(partial(_oracle_errors, rig.model), rig.preset.device)
        yield Figure("numerics", "logprobs against float32 PEFT", "mean error", [logprob_error])
        yield Figure("numerics", "gradients against float32 PEFT", "% error", [100 * gradient_error])


def _practised(target: TargetServer, service: tinker.ServiceClient) -> tuple[tinker.TrainingClient, list[Array]]:
    """Returns a run that has taken a step, and a batch that it has not seen.

    A new adapter would be a weak test: it has no effect, and half of its gradients are zero.
    """
    trainer = target.create(service)
    data = batches(target.preset.tenants, target.vocab_size, tenant=0)
    trainer.forward_backward(supervised(next(data)), "cross_entropy").result()
    trainer.optim_step(_PRACTICE).result()
    return trainer, next(data)


def _sampler_gap(target: TargetServer) -> float:
    with target.connect() as service:
        trainer, (prompt, *_) = _practised(target, service)
        sampler = trainer.save_weights_and_get_sampling_client().result()
        response = sampler.sample(model_input(prompt), _GAP_SEQUENCES, fixed_length(_GAP_TOKENS)).result()
        episodes = group(prompt, response)
        result = trainer.forward([each.datum(advantage=0) for each in episodes], "importance_sampling").result()
    return float(logprob_gaps(episodes, result).mean())


def _oracle_errors(model: BenchModel, target: TargetServer) -> tuple[float, float]:
    with target.connect() as service, tempfile.TemporaryDirectory() as scratch:
        trainer, batch = _practised(target, service)
        before = _download(target, trainer, Path(scratch, "before"))
        outputs = trainer.forward_backward(supervised(batch), "cross_entropy").result().loss_fn_outputs
        trainer.optim_step(_SUBTRACT_GRADIENT).result()
        after = _download(target, trainer, Path(scratch, "after"))
        logprobs, gradients = _oracle(model, target.preset.device, Path(scratch, "before"), batch)
    found_logprobs = torch.cat([output["logprobs"].to_torch() for output in outputs])
    found = torch.cat([(before[name] - after[name]).flatten() for name in gradients])
    expected = torch.cat([gradient.flatten() for gradient in gradients.values()])
    return float((found_logprobs - logprobs).abs().mean()), float((found - expected).norm() / expected.norm())


def _download(target: TargetServer, trainer: tinker.TrainingClient, folder: Path) -> dict[str, torch.Tensor]:
    path = trainer.save_weights_external(folder.name).result().path
    urls = tinker.RestClient(base_url=target.url, api_key=API_KEY).get_external_weights_urls(path).result().urls
    folder.mkdir()
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (folder / name).write_bytes(httpx.get(urls[name], trust_env=False).raise_for_status().content)
    return load_file(folder / ADAPTER_WEIGHTS)


def _oracle(
    model: BenchModel, device: str, adapter: Path, batch: list[Array]
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    oracle = PeftModel.from_pretrained(model.load(device, "float32"), adapter, is_trainable=True)
    logprobs = []
    # The oracle takes one sequence at a time, since the server holds most of the device's memory.
    for sequence in batch:
        tokens = torch.from_numpy(sequence).to(device)
        logits = oracle(tokens[None, :-1], use_cache=False).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
        losses.sum().backward()
        logprobs.append(-losses.detach().cpu())
    gradients = {name: weight.grad.cpu() for name, weight in oracle.named_parameters() if weight.requires_grad}
    return torch.cat(logprobs), get_peft_model_state_dict(oracle, gradients, save_embedding_layers=False)
