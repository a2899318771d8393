"""These checks say whether stored weights and optimizer steps fit the model and the run that are to use them."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from engine.records.errors import UserError
from engine.records.launch import ModelInfo
from engine.records.training import OptimStep
from engine.records.weights import AdapterSpec
from engine.store import Checkpoint, Run

T = TypeVar("T")


def is_served(base_model: str, model: ModelInfo) -> bool:
    """Returns whether a stored name stands for this model.

    One data folder may have been served with several base models, and one model under several names.
    """
    return base_model == model.name or base_model in model.aliases


def by_stored_name(models: Sequence[tuple[ModelInfo, T]]) -> dict[str, T]:
    """Returns each model's value under every name that the model may be stored by.

    Two models may have the same weights. A name then goes to the one that bears it now, or else to the first.
    """
    former = {name: value for model, value in reversed(models) for name in model.aliases}
    return former | {model.name: value for model, value in models}


def check_served(base_model: str, model: ModelInfo, what: str) -> None:
    if is_served(base_model, model):
        return
    if base_model in model.served_beside:
        raise UserError(f"{what} belongs to the base model {base_model!r}, and cannot be used with {model.name!r}")
    names = ", ".join(map(repr, (model.name, *model.served_beside)))
    raise UserError(f"{what} belongs to the base model {base_model!r}, but this server runs {names}")


def spec_for_new_run(spec: AdapterSpec, model: ModelInfo) -> AdapterSpec:
    """Returns the spec with the model's expert layout, which clients do not choose."""
    return replace(spec, expert_layout=model.expert_layout) if spec.rank else spec


def needs_other_layout(checkpoint: Checkpoint, spec: AdapterSpec) -> bool:
    has_experts = bool(checkpoint.spec.rank) and checkpoint.spec.train_mlp
    return has_experts and checkpoint.spec.expert_layout != spec.expert_layout


def check_loadable(checkpoint: Checkpoint, run: Run, *, with_optimizer: bool) -> None:
    spec = run.spec
    if checkpoint.spec.rank != spec.rank:
        raise UserError(f"{checkpoint.path} has rank {checkpoint.spec.rank}, but this run has rank {spec.rank}")
    for part in ("train_attn", "train_mlp", "train_unembed"):
        if spec.rank and getattr(checkpoint.spec, part) and not getattr(spec, part):
            raise UserError(f"{checkpoint.path} was trained with {part}, but this run was made without it")
    if needs_other_layout(checkpoint, spec):
        raise UserError(
            f"{checkpoint.path} has the expert layout {checkpoint.spec.expert_layout}, but this run has already been "
            f"used with {spec.expert_layout}: load it into a new training client"
        )
    if with_optimizer and checkpoint.kind != "weights":
        raise UserError(f"{checkpoint.path} holds no optimizer state: load its weights alone, or use save_state")
    if with_optimizer and checkpoint.optimizer != run.optimizer:
        raise UserError(
            f"{checkpoint.path} holds the state of {checkpoint.optimizer}, but this run uses {run.optimizer}: "
            "load its weights alone, or use create_training_client_from_state_with_optimizer"
        )


def check_optimizer(run: Run) -> None:
    if run.optimizer == "dimuon" and not run.spec.rank:
        raise UserError("dimuon steps on LoRA factors, and rank 0 has none: use a LoRA rank, or AdamW")


def check_step(step: OptimStep, run: Run) -> None:
    if step.optimizer != run.optimizer:
        raise UserError(
            f"this step is for {step.optimizer}, but the run was made with {run.optimizer}. Nothing has changed, and "
            "its gradient is kept. To switch, save_state and then create_training_client_from_state(path, "
            "optimizer=...), which takes the weights and starts that optimizer afresh"
        )
