"""An oracle for the MTP head's drafts, in transformers' layers, and a record of what the worker drafted."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file

from engine.bench.train_head import run_head
from engine.worker.kernels.interface import Noise
from engine.worker.kernels.tables import FreshTables
from engine.worker.kernels.torch.kernels import TorchKernels
from engine.worker.model import mtp_weights
from engine.worker.sampling.mtp_drafter import MtpDrafter
from engine.worker.sampling.token_sampler import TokenSampler
from tests.tiny import stack_experts
from tests.worker.drafters import drafting
from tests.worker.harness import sample, tokens_of
from tests.worker.oracle import in_float32

# Shared noise makes even a random head's drafts worth verifying at this temperature, and its logits still matter.
WARM = {"temperature": 3.0}


def conversation(rig):
    """A group over a chunked prompt beside a short one, and then a turn that continues a reply from the cache."""
    group = sample(None, 70, max_tokens=20, params=WARM, num_samples=3)
    outcomes = rig.run(group, sample(None, 1, max_tokens=12, params=WARM | {"top_p": 0.9}))
    reply = [*group.prompt, *tokens_of(outcomes[0])[0], 7, 8]
    return [*outcomes, rig.do(sample(None, reply, max_tokens=10, params=WARM))]


def stored_head(oracle, folder):
    head, tensors = mtp_weights.shaped_head(oracle), load_file(folder / "model.safetensors")
    stack_experts(tensors)
    head.load_state_dict({name[4:]: tensor for name, tensor in tensors.items() if name.startswith("mtp.")})
    return head


@contextmanager
def _refusing_to_wait():
    """On a GPU, any operation that makes the host wait for the device raises an error."""
    set_mode = torch.cuda.set_sync_debug_mode if torch.cuda.is_available() else lambda _: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def record_drafts(monkeypatch):
    """A list that takes each sequence that the head drafts for, with its tokens so far and its draft.

    The heads of models that load from now on count as free, since beside so few layers they would never be used.
    """
    drafted, propose = [], MtpDrafter.propose
    monkeypatch.setattr(MtpDrafter, "prepare", _refusing_to_wait()(MtpDrafter.prepare))
    monkeypatch.setattr(mtp_weights, "_weights_read", lambda module, _: 0 if hasattr(module, "template") else 1e12)

    def recording(drafter, sequences, depths):
        with _refusing_to_wait():
            drafts = propose(drafter, sequences, depths)
        for sequence, draft in zip(sequences, drafts.split(depths), strict=True):
            drafted.append((sequence, [*sequence.all_tokens(), *sequence.read_tokens], draft.tolist()))
        return drafts

    monkeypatch.setattr(MtpDrafter, "propose", recording)
    return drafted


def _first_states(decoder, tokens):
    """The final hidden states, or the residual streams from which a model that has those makes them."""
    streams = []
    with decoder.layers[-1].register_forward_hook(lambda *call: streams.append(call[-1])):
        hidden = decoder(tokens, use_cache=False).last_hidden_state
    return streams[0] if hasattr(decoder, "hyper_connection_mixer") else hidden


def _run_on_streams(head, decoder, streams, next_tokens):
    """Qwen4's head as vLLM has it, but with a budget that lets it attend to every token."""
    embeddings = head.fc_embedding(head.pre_fc_norm_embedding(decoder.embed_tokens(next_tokens)))
    projected = head.fc_hidden(head.pre_fc_norm_hidden(streams).unflatten(-1, (-1, embeddings.shape[-1])))
    x = (projected + embeddings[:, :, None]).flatten(2)
    counts = torch.arange(x.shape[1] + 1, device=x.device)[None]
    head.layers[0].self_attn.indexer.token_budget = 1024
    return head.layers[0](x, decoder.rotary_emb(x, counts[None, :, :-1]), attention_mask=counts)


@torch.no_grad()
def share_of_expected_drafts(drafted, rig):
    """Of the draft tokens, those that the whole sequence gives when it is computed anew, as vLLM feeds the head."""
    device = rig.worker.device
    oracle = in_float32(rig.base, device.where).eval()
    head = stored_head(oracle, rig.base)
    decoder, matches = oracle.get_decoder(), []
    for sequence, known, draft in drafted:
        sampler = TokenSampler(TorchKernels(device), [sequence.group.command.params], FreshTables(device))
        tokens = torch.tensor([*known, *draft], device=oracle.device)[None]
        hidden = _first_states(decoder, tokens[:, : len(known) - 1])
        for position, token in enumerate(draft, len(known) - 1):
            if hasattr(head, "fc"):
                last = state = run_head(head, decoder, hidden, tokens[:, 1 : position + 1])[:, -1:]
            else:
                state = _run_on_streams(head, decoder, hidden, tokens[:, 1 : position + 1])[:, -1:]
                last = head.hyper_connection_mixer(state)
            hidden = torch.cat([hidden, state], 1)
            noise = Noise(device.upload(sequence.noise_key[None]), device.upload(np.array([position])))
            matches.append(token == sampler.choose(oracle.get_output_embeddings()(last[0]), noise).item())
    assert matches
    return np.mean(matches)


def rejections_where_noise_decides(rig, sequences):
    """Returns the places of the rejected drafts, by the size of their batch, while a batch shrinks one by one.

    At so high a temperature, the head and the model draw the same tokens from any finite logits.
    """
    speculator, rejected, sizes = rig.worker.sampler.speculator, {}, set()
    record, hot = speculator.record, {"temperature": 1e9}

    def recording(batch, token_counts):
        sizes.add(len(batch))
        for place, (sequence, count) in enumerate(zip(batch, token_counts, strict=True)):
            if (draft := speculator._verified.get(sequence)) and count <= draft.depth:
                rejected.setdefault(len(batch), []).append(place)
        record(batch, token_counts)

    with drafting(rig, speculator.drafters[-1], least_depth=3), patch.object(speculator, "record", recording):
        rig.run(*(sample(None, 5, max_tokens=12 + 4 * seed, seed=seed, params=hot) for seed in range(sequences)))
    assert len(sizes) > 0.9 * sequences and speculator.accepted_tokens["mtp"] > sequences**2
    return rejected
