"""Writes a checkpoint as a whole model that transformers and vLLM load with no adapter."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.records.errors import ServerError
from engine.records.weights import AdapterSpec


def write_model(folder: Path, spec: AdapterSpec, base_model: str, dtype: str, into: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(base_model if spec.rank else folder, dtype=dtype)
    if spec.rank:
        if spec.train_unembed:
            _untie(model)
        model = PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload()
    try:
        model.save_pretrained(into)
    except SafetensorError as error:
        raise ServerError(f"the model could not be written: {error}") from error
    with suppress(OSError, ValueError):  # a model without a tokenizer still serves
        AutoTokenizer.from_pretrained(base_model).save_pretrained(into)


def _untie(model: Any) -> None:
    """The adapter changes the output layer alone. Merged into a tied weight, it would change the inputs too."""
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
