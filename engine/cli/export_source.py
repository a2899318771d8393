"""Gets the checkpoint that `warmloop export` writes out, from a data folder or from a running server."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import msgspec
from rich.progress import Progress

from engine.adapters.serve.family import Family
from engine.adapters.serve.manifest import Manifest, weight_file_names
from engine.base_model.identity import check_among
from engine.cli.remote import ask, streamed
from engine.config import Config
from engine.config.models import model_configs
from engine.records.errors import NotFoundError, ServerError, UserError
from engine.records.launch import ModelInfo
from engine.records.weights import AdapterSpec
from engine.scheduling.intake.compatibility import is_served
from engine.store import Store
from engine.store.base_models import KnownModel
from engine.store.store import check_used
from engine.system.folders import checksum, verify


@dataclass(frozen=True, kw_only=True)
class ExportSource:
    """A checkpoint whose stored files are on this machine, with what its data folder knows of base models."""

    path: str
    folder: Path
    spec: AdapterSpec
    base_model: str
    family: Family | None
    known_models: dict[str, KnownModel]
    names_in_use: set[str]

    @classmethod
    def in_data_folder(cls, data_dir: Path, path: str) -> "ExportSource":
        try:
            check_used(data_dir)
        except NotFoundError as error:
            raise NotFoundError(f"{error}, or its --url") from None
        with Store.open(data_dir, server=False) as store:
            checkpoint = store.checkpoints.get(path)
            stored = store.folders.get(checkpoint.folder)
            known_models, names_in_use = store.base_models.by_name(), store.base_models.names_in_use()
        folder = Path(stored.folder)
        verify(folder, stored.checksum)
        return cls(
            path=path,
            folder=folder,
            spec=checkpoint.spec,
            base_model=checkpoint.base_model,
            family=Family.of_adapter(folder) if checkpoint.spec.rank else None,
            known_models=known_models,
            names_in_use=names_in_use,
        )

    @classmethod
    def downloaded(cls, arguments: argparse.Namespace, path: str, folder: Path, progress: Progress) -> "ExportSource":
        """Downloads a checkpoint into the empty `folder`, and checks that it has arrived unchanged."""
        parts = path.removeprefix("tinker://").split("/")
        if not path.startswith("tinker://") or len(parts) != 3 or not all(parts):
            raise UserError(f"{path!r} is not a checkpoint's path, which looks like tinker://RUN/KIND/NAME")
        run_id, kind, name = (quote(part, safe="") for part in parts)
        route = f"training_runs/{run_id}/checkpoints/{kind}/{name}/export"
        manifest = msgspec.convert(ask(arguments, "GET", route), Manifest)
        task = progress.add_task("Downloading", total=manifest.size_bytes)
        for file_name in weight_file_names(manifest.spec):
            with streamed(arguments, "GET", f"{route}/{file_name}") as reply, (folder / file_name).open("wb") as file:
                for block in reply.iter_bytes():
                    progress.advance(task, file.write(block))
        if checksum(folder) != manifest.checksum:
            raise ServerError(f"{path} was damaged on the way, or overwritten meanwhile: run the export again")
        return cls(
            path=path,
            folder=folder,
            spec=manifest.spec,
            base_model=manifest.base_model,
            family=manifest.family,
            known_models={manifest.base_model: manifest.known_model} if manifest.known_model else {},
            names_in_use={manifest.base_model},
        )

    def find_base_model(self, config: Config) -> ModelInfo:
        """Returns the base model on this machine, after checking that it has the weights that were trained on."""
        name = self.base_model
        config = next((each for each in model_configs(config) if each.served_name == name), config)
        if "base_model" not in config.model_fields_set:
            known = self.known_models.get(name)
            if known and not known.repository and not Path(name).expanduser().is_dir():
                raise UserError(f"{name} was served from a folder: pass that, or a copy of it, as --base-model")
            source = known.repository if known else None
            config = config.model_copy(update={"base_model": source or name, "served_model_name": name})
        model = check_among(config, self.known_models, self.names_in_use)
        if not is_served(name, model):
            raise UserError(
                f"{self.path} was trained on {name}, not {model.name}: "
                "if they are the same, pass that name as --served-model-name"
            )
        return model
