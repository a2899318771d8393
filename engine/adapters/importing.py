"""Adds a PEFT folder to the data folder, as the checkpoint of a run that has no tenant."""

import uuid
from pathlib import Path

from engine.adapters.conversion import convert
from engine.adapters.peft_config import PeftConfig
from engine.adapters.peft_tensors import read_pairs
from engine.adapters.skeleton import Skeleton
from engine.config import Config
from engine.model_info import read_model_info
from engine.records.requests import SaveCheckpoint
from engine.store import Run, Store


async def import_adapter(folder: Path, peft_config: PeftConfig, config: Config, owner: str) -> str:
    """Returns its `tinker://` path."""
    model = read_model_info(config)
    base = Skeleton(model.source)
    spec, weights = convert(base, peft_config, read_pairs(folder, model.source), config.max_lora_rank)
    run = Run(id=f"{uuid.uuid4()}:import", session_id=None, owner=owner, base_model=model.name, spec=spec)
    with Store.open(config.data_dir, server=False) as store:
        stored = base.write(store.folders.new(), spec, weights)
        [path] = await store.checkpoints.adopt(run, [SaveCheckpoint("weights", "imported")], stored)
    return path
