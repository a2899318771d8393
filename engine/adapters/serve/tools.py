"""Decides what an export writes for each tool, since not every tool can take every adapter.

Most of the trouble comes from the output layer, which the SDK trains by default. Where it is tied to the input
embeddings, an adapter changes only its use as the output layer, so one stored matrix cannot serve both any more.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from engine.adapters.serve.family import Family
from engine.adapters.serve.forms import peft_form, tinker_form, vllm_form
from engine.adapters.serve.lazy_files import LazyFile
from engine.records.errors import UserError
from engine.records.weights import AdapterSpec

Tool = Literal["peft", "vllm", "tinker", "llama-cpp"]

FORMS: dict[Tool, Callable[[Path, Family], dict[str, LazyFile]]] = {
    "peft": peft_form,
    "vllm": vllm_form,
    "tinker": tinker_form,
    "llama-cpp": peft_form,
}
# An export puts the untied copy of the base model in this subfolder.
UNTIED_BASE = "base"

_TIED = "this adapter changes an output layer that is tied to the input embeddings"
_UNTIED = f"{_TIED}, so the export has an untied copy of the base model in {UNTIED_BASE}/"


class ExportPlan(NamedTuple):
    """What to write for an adapter, and what to tell the user of it. By default, that is the adapter alone."""

    note: str = ""
    merges: bool = False
    unties_base: bool = False


def plan_export(tool: Tool, spec: AdapterSpec, family: Family) -> ExportPlan:
    """Returns the plan for a stored adapter. Raises `UserError` if the tool can take it in no form."""
    adapts_tied_head = spec.train_unembed and family.may_be_tied
    match tool:
        case "peft" if adapts_tied_head and not family.spec.llama_cpp_ties_output_layer:
            return ExportPlan(f"{_TIED}: for llama.cpp or Ollama, export it with --merge or --llama-cpp")
        case "vllm" if spec.train_unembed and not family.spec.vllm_adapts_output_layer:
            note = f"vLLM takes no adapter on the output layer of {family.model_type}, so this is a merged model"
            return ExportPlan(f"{note}: serve it in place of the base model", merges=True)
        case "vllm" if spec.train_unembed:
            flag = "--enable-lora-embedding-modules"
            return ExportPlan(f"this adapter changes the output layer: if your vLLM has the flag {flag}, pass it")
        case "tinker" if adapts_tied_head:
            return ExportPlan(f"{_UNTIED}: give that to the cookbook's build_hf_model as base_model", unties_base=True)
        case "llama-cpp" if obstacle := llama_cpp_obstacle(spec, family):
            raise UserError(obstacle)
        case "llama-cpp" if family.has_vision_tower or not family.spec.llama_cpp_takes_adapters:
            note = "llama.cpp's converter for adapters cannot be relied on for this model"
            return ExportPlan(f"{note}, so this is a merged one: give it to convert_hf_to_gguf.py", merges=True)
        case "llama-cpp" if adapts_tied_head:
            return ExportPlan(f"{_UNTIED}: convert that too, and load the adapter on it", unties_base=True)
    return ExportPlan()


def llama_cpp_obstacle(spec: AdapterSpec, family: Family) -> str:
    """Returns why not even a merged model would give a checkpoint's answers in llama.cpp, or else an empty string."""
    if spec.rank and spec.train_unembed and family.spec.llama_cpp_ties_output_layer:
        return f"llama.cpp drops a trained output layer of {family.model_type}: for it, train with train_unembed=False"
    return ""


def is_read_by_peft(tool: Tool, family: Family) -> bool:
    """Returns whether PEFT reads a tool's form. It knows neither hosted Tinker's names nor Nemotron's layers."""
    return tool != "tinker" and family.has_gates
