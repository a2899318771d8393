"""Measures how far an export is from its checkpoint, by the logprobs that each gives a short text.

The checkpoint's own logprobs come from the base model, with the stored weights applied in memory. Everything runs in
float32 on the CPU, so a gap is due to the written files alone. One model is in memory at a time.
"""

import gc
import tempfile
import warnings
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil
import torch
import transformers
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from engine.adapters.convert.base_files import BaseFiles
from engine.adapters.convert.importing import prepare
from engine.adapters.convert.merging import trained_weights, write_model
from engine.adapters.convert.names import bare
from engine.adapters.convert.skeleton import Skeleton
from engine.adapters.serve.family import Family
from engine.adapters.serve.import_job import ImportJob
from engine.base_model.tokenizer import read_tokenizer
from engine.records.errors import ServerError
from engine.records.launch import ModelInfo
from engine.records.weights import AdapterSpec
from engine.system.host import memory_bytes

# transformers reads a whole model and PEFT an adapter. The importer reads the adapters that PEFT cannot.
Reader = Literal["transformers", "peft", "importer"]

_TEXT = "The ferry left the harbour at seven, and by noon the 42 passengers could see the island. What happened next?"
# A weight takes four bytes, and the rest is room for loading it and for an untied output layer.
_BYTES_PER_WEIGHT = 6


class Gap(NamedTuple):
    """Absolute differences from the checkpoint's logprobs, over the tokens of the text."""

    tokens: int
    mean: float
    largest: float
    # The base model's mean gap shows how much there was to lose.
    base_mean: float


def compare(folder: Path, spec: AdapterSpec, base: ModelInfo, written: Path, reader: Reader, own_base: Path) -> Gap:
    """Compares the export in `written` with the checkpoint in `folder`.

    An adapter goes on `own_base` if the export has written that. Raises `ServerError` if memory is too short.
    """
    needed = _BYTES_PER_WEIGHT * Skeleton(base.source, base.revision).module.num_parameters()
    available = min(psutil.virtual_memory().available, memory_bytes())
    if needed > available:
        raise ServerError(f"that needs {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB are free")
    tokenizer = read_tokenizer(base.source, base.revision)
    tokens = torch.tensor(tokenizer.encode(_TEXT))
    transformers.logging.disable_progress_bar()
    family = Family.of(base.source, base.revision)
    with tempfile.TemporaryDirectory(dir=written.parent, prefix=".warmloop-") as scratch:
        base_folder = _unquantized(base, spec, Path(scratch))
        model = _load(base_folder, family)
        untrained = _logprobs(model, tokens)
        expected = _logprobs(_with_checkpoint(model, folder, spec, family), tokens)
        del model
        if reader == "transformers":
            model = _load(written, family)
        elif reader == "peft":
            model = _load(own_base if own_base.exists() else base_folder, family)
            # PEFT warns of a tied output layer, which matters only to its own merging.
            with warnings.catch_warnings(action="ignore"):
                model = PeftModel.from_pretrained(model, written, torch_device="cpu")
        else:
            skeleton, read_spec, tensors = prepare(ImportJob(str(written), base.source, base.revision, 2 * spec.rank))
            stored = Path(skeleton.write(Path(scratch, "adapter"), read_spec, tensors).folder)
            model = _load(own_base if own_base.exists() else base_folder, family)
            _with_checkpoint(model, stored, read_spec, family)
        gaps = (_logprobs(model, tokens) - expected).abs()
    return Gap(len(gaps), gaps.mean().item(), gaps.max().item(), (untrained - expected).abs().mean().item())


def _unquantized(base: ModelInfo, spec: AdapterSpec, scratch: Path) -> Path:
    """Returns a folder with the base model's weights, which is `scratch` if they had to be dequantized.

    transformers would need each format's own library or kernels to read them.
    """
    files = BaseFiles(base.source, base.revision)
    # Listing the shards fetches any that are missing.
    if files.shards and not files.quantization:
        return files.folder
    write_model(None, spec, base.source, base.revision, "float32", scratch)
    return scratch


def _load(folder: Path, family: Family) -> Any:
    # A model has reference cycles, which would keep the previous one in memory.
    gc.collect()
    auto_class: Any = AutoModelForImageTextToText if family.has_vision_tower else AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


def _with_checkpoint(model: Any, folder: Path, spec: AdapterSpec, family: Family) -> Any:
    """Changes a base model in place to compute what a stored checkpoint does, and returns it."""
    if spec.rank:
        # An adapter changes the output layer alone, even where that is tied to the input embeddings.
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.detach())
    trained = trained_weights(folder, spec, family)
    for name, weight in model.state_dict(keep_vars=True).items():
        weight.data = trained.change(bare(name), weight.data).to(weight.dtype)
    if trained.unused:
        raise ServerError(f"transformers' model has no {min(trained.unused)}")
    return model


@torch.no_grad()
def _logprobs(model: Any, tokens: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
    return logits.log_softmax(1).gather(1, tokens[1:, None])[:, 0]
