"""Trains an MTP head in Qwen3.5's layout for a small chat model, and measures how often its drafts would be accepted.

    python -m engine.bench.train_head FOLDER

saves the model together with its head, for `warmloop serve --base-model FOLDER`. The head learns the model's own
distributions, on replies that the model samples. It is measured at depth 1, on replies to questions that it never saw.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.base_model.families import family_of
from engine.bench.coupling import agreement, chat_prompts, sample_replies
from engine.records.launch import WorkerSettings
from engine.worker.device import Device
from engine.worker.model.mtp_weights import MtpModule, shaped_head

# These are the questions on the last topic.
HELD_OUT_PROMPTS = 4
_LEARNING_RATE = 2e-3
_SAMPLED_TOGETHER = 512


class _Reply(NamedTuple):
    tokens: Tensor
    # These are the model's final hidden states.
    hidden: Tensor
    prompt_tokens: int


def run_head(head: MtpModule, decoder: Any, hidden: Tensor, next_tokens: Tensor) -> Tensor:
    """Returns the head's hidden states for whole sequences, [sequences, tokens, hidden], in transformers' layers."""
    embeddings = decoder.get_input_embeddings()(next_tokens)
    x = head.fc(torch.cat([head.pre_fc_norm_embedding(embeddings), head.pre_fc_norm_hidden(hidden)], -1))
    positions = torch.arange(x.shape[1], device=x.device).expand(len(x), -1)
    if hasattr(decoder.rotary_emb, "mrope_section"):
        # Qwen3.5 has a position on each of three axes, and for text they are all the same.
        positions = positions.expand(3, -1, -1)
    output: Tensor = head.norm(head.layers[0](x, position_embeddings=decoder.rotary_emb(x, positions)))
    return output


@torch.no_grad()
def _sample(model: Any, prompts: list[list[int]], new_tokens: int) -> list[_Reply]:
    replies = []
    for start in range(0, len(prompts), _SAMPLED_TOGETHER):
        some = prompts[start : start + _SAMPLED_TOGETHER]
        texts = sample_replies(model, some, new_tokens)
        hidden = model.get_decoder()(pad_sequence(texts, batch_first=True), use_cache=False).last_hidden_state
        replies += [
            _Reply(text, own[: len(text)], len(each)) for text, own, each in zip(texts, hidden, some, strict=True)
        ]
    return replies


def _states(head: MtpModule, model: Any, replies: list[_Reply]) -> tuple[Tensor, Tensor]:
    """Returns the model's and the head's hidden states from which each token of the replies but the first is drawn."""
    tokens = pad_sequence([reply.tokens for reply in replies], batch_first=True)
    hidden = pad_sequence([reply.hidden for reply in replies], batch_first=True)
    drafted = run_head(head, model.get_decoder(), hidden[:, :-1], tokens[:, 1:])
    return (
        torch.cat([reply.hidden[reply.prompt_tokens : -1] for reply in replies]),
        torch.cat(
            [own[each.prompt_tokens - 1 : len(each.tokens) - 2] for own, each in zip(drafted, replies, strict=True)]
        ),
    )


def _new_head(model: Any) -> MtpModule:
    """Returns a head whose output starts at the scale that the output layer expects."""
    head = shaped_head(model)
    assert head
    for name, parameter in head.requires_grad_().named_parameters():
        if "norm" in name:
            torch.nn.init.constant_(parameter, 1 - family_of(model.config.model_type).norm_offset)
        else:
            torch.nn.init.normal_(parameter, std=0.02)
    head.norm.load_state_dict(model.get_decoder().norm.state_dict())
    return head


def _train(head: MtpModule, model: Any, replies: list[_Reply], batch_size: int, duration_s: float) -> int:
    """Trains the head for so long, and returns the number of steps."""
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    output = model.get_output_embeddings()
    started, steps = time.monotonic(), 0
    while (left := 1 - (time.monotonic() - started) / duration_s) > 0:
        steps += 1
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(steps / 10, left)
        target, drafted = _states(head, model, [replies[i] for i in torch.randint(len(replies), [batch_size]).tolist()])
        torch.nn.functional.cross_entropy(output(drafted), output(target).softmax(1)).backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path)
    add("--base-model", default=WorkerSettings().base_model, help="A Hub name or a folder. [%(default)s]")
    add("--samples", type=int, default=4, help="Replies to each question. [%(default)s]")
    add("--new-tokens", type=int, default=64, help="Of each reply, at most. [%(default)s]")
    add("--batch-size", type=int, default=2, help="Replies in each step. [%(default)s]")
    add("--seconds", type=float, default=120, help="How long to train, after the sampling. [%(default)s]")
    arguments = parser.parse_args()
    device = Device(WorkerSettings(), 0)
    torch.set_float32_matmul_precision("high" if device.is_gpu else "highest")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(
        arguments.base_model, dtype=torch.float32, device_map={"": device.where}, use_kernels=False
    )
    tokenizer = AutoTokenizer.from_pretrained(arguments.base_model)
    prompts = chat_prompts(tokenizer)
    replies = _sample(
        model.requires_grad_(False), prompts[:-HELD_OUT_PROMPTS] * arguments.samples, arguments.new_tokens
    )
    held_out = _sample(model, prompts[-HELD_OUT_PROMPTS:] * min(arguments.samples, 16), arguments.new_tokens)

    head = _new_head(model)
    steps = _train(head, model, replies, arguments.batch_size, arguments.seconds)
    output = model.get_output_embeddings()
    states = (_states(head, model, [reply]) for reply in held_out)
    rates = agreement(((output(target), output(drafted)) for target, drafted in states), device)
    tokens = sum(len(reply.tokens) - reply.prompt_tokens for reply in replies)
    print(json.dumps({"sampled tokens": tokens, "steps": steps} | rates, indent=1))

    model.mtp = head
    model.config.mtp_num_hidden_layers = 1
    model.save_pretrained(arguments.folder)
    tokenizer.save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
