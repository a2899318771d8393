"""Commands with images for a `Rig`, and their check against transformers. Sequences are as in `tests/photos.py`."""

import hashlib

import numpy as np
import torch
from msgspec.structs import replace

from engine.base_model import pictures
from engine.base_model.info import read_model_info
from engine.config import Config
from engine.records.images import AcceptedImage, Images, ImageSpan
from tests.photos import Reference
from tests.worker.harness import gradient_error, sample, train, with_tokens


def _laid_out(rig, sequences):
    vision, spans, files, laid = read_model_info(Config(base_model=str(rig.base))).vision, [], {}, []
    for parts in sequences:
        laid.append([])
        for part in parts:
            if isinstance(part, bytes):
                grid = vision.grid(*pictures.checked_size(pictures.open_file(part)))
                image = AcceptedImage(hashlib.sha256(part).hexdigest(), *grid)
                spans.append(ImageSpan(sum(map(len, laid)), image))
                files[image.sha256], part = part, [vision.token_id] * image.tokens
            laid[-1] += list(part)
    return laid, Images(tuple(spans), files) if spans else None


def training(rig, tenant, sequences, **options):
    tokens, images = _laid_out(rig, sequences)
    return replace(with_tokens(train(tenant, list(map(len, tokens)), **options), tokens), images=images)


def sampling(rig, version, parts, **options):
    [prompt], images = _laid_out(rig, [parts])
    return sample(version, prompt, images=images, **options)


def errors_against_peft(rig, tenant, sequences, prompts, company=(), device="cpu", max_tokens=6):
    """Of each trained logprob, of each sampled one, and of the gradient."""
    command, version, reference = training(rig, tenant[0], sequences), rig.publish(*tenant), Reference(rig.base)
    requests = [sampling(rig, version, parts, num_samples=2, max_tokens=max_tokens) for parts in prompts]

    scored, *sampled = rig.run(command, *requests, *company)

    oracle, batch = rig.oracle(*tenant, device=device), command.batch
    logprobs = torch.cat([reference.logprobs(oracle, parts) for parts in sequences])
    logprobs = logprobs.gather(1, torch.from_numpy(batch.targets).long())
    (-torch.from_numpy(batch.inputs["weights"]) * logprobs).sum().backward()
    with torch.no_grad():
        gaps = [
            each.logprobs - reference.continuation(oracle, parts, each.tokens)
            for parts, samples in zip(prompts, sampled, strict=False)
            for each in samples.completions
        ]
    trained = np.abs(scored.logprobs - logprobs.detach().numpy())
    return trained, np.abs(gaps), gradient_error(rig.gradients(tenant[0]), oracle)


def check_bits(rig, tenant, parts, company, max_tokens):
    """Sampled in company, then alone with the image encoded anew, then trained on: all the same bits."""
    request = sampling(rig, rig.publish(*tenant), parts, max_tokens=max_tokens)
    [first] = rig.run(*company, request)[-1].completions
    rig.worker.trainer.free_memory()
    assert not rig.worker.images.device_bytes
    [second] = rig.do(replace(request, version=rig.publish(*tenant))).completions
    command = training(rig, tenant[0], [[*parts, first.tokens[:-1]]], forward_only=True)
    command.batch.targets[-max_tokens:, 0] = first.tokens
    for logprobs in (second.logprobs, rig.do(command).logprobs[-max_tokens:, 0]):
        assert logprobs.tobytes() == first.logprobs.tobytes()


def record_eager_passes(rig):
    """A list that takes the mode of each pass that runs without a graph from now on."""
    modes, decoder = [], rig.worker.model.native
    decoder.forward = lambda batch, *rest, forward=decoder.forward: modes.append(batch.mode) or forward(batch, *rest)
    return modes
