"""Times training steps in Unsloth, in a plain loop around the model that it has patched."""

import sys
import time
from multiprocessing.connection import Connection
from typing import Any

# Unsloth must be imported first, since it patches the libraries under it.
from unsloth import FastLanguageModel

# isort: split
import torch
from torch.nn.utils.rnn import pad_sequence

_IGNORED = -100


def main(connection: "Connection[Any, Any]") -> None:
    settings = connection.recv()
    dtype = getattr(torch, settings["dtype"])
    recomputation = {"use_gradient_checkpointing": "unsloth" if settings["recomputes"] else False}
    base, _ = FastLanguageModel.from_pretrained(
        settings["model"],
        max_seq_length=settings["longest"],
        dtype=dtype,
        load_in_4bit=False,
        use_exact_model_name=True,
        text_only=True,
        **recomputation,
    )
    model = FastLanguageModel.get_peft_model(base, **settings["lora"], **recomputation).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=settings["learning_rate"], weight_decay=0, fused=True)
    device = weights[0].device
    connection.send(0)
    while request := connection.recv():
        started_s = time.perf_counter()
        for batch in request["batches"]:
            # Padding is on the right, where a causal model needs no mask. The model shifts the labels itself.
            rows = [torch.tensor(tokens) for tokens in batch]
            tokens = pad_sequence(rows, batch_first=True).to(device)
            labels = pad_sequence(rows, batch_first=True, padding_value=_IGNORED).to(device)
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(input_ids=tokens, labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        # Reading the loss also waits for all the work that is queued on the device.
        if not loss.isfinite().item():
            raise RuntimeError("Unsloth's loss is not finite")
        connection.send(time.perf_counter() - started_s)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
