"""Identifies a base model by its weights, so that no run continues on other weights than it was trained on.

The data folder remembers which weights each model name has stood for.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import anyio
import structlog
from msgspec.structs import replace

from engine.base_model.files import cached_snapshot, file_stats, fingerprint
from engine.base_model.info import download_weights, read_model_info
from engine.base_model.settings import ModelSettings
from engine.records.errors import StartupError
from engine.records.launch import ModelInfo
from engine.store import Store
from engine.store.base_models import KnownModel

log = structlog.get_logger()

# This prefix marks the stand-in for a Hub model's fingerprint until its weights have been downloaded.
_NOT_DOWNLOADED = "hub:"


async def identify_model(settings: ModelSettings, store: Store) -> ModelInfo:
    """Returns the model's description at its pinned revision, and stores which weights its name stands for.

    The description includes the other names that these weights have had. Raises `StartupError` for a model that cannot
    be read, or if the runs under its name were trained on other weights.
    """
    known = store.base_models.by_name()
    compare = partial(_compare, settings, known, store.base_models.names_in_use())
    model, updated = await anyio.to_thread.run_sync(compare, abandon_on_cancel=True)
    for row in updated.values():
        if row != known.get(row.name):
            store.base_models.put(row)
    await store.database.durable()
    log.info("base model", name=model.name, fingerprint=model.fingerprint, revision=model.revision)
    return model


async def identify_models(all_settings: Sequence[ModelSettings], store: Store) -> list[ModelInfo]:
    """Identifies all of a server's models, and records in each description which others are served beside it."""
    models = [await identify_model(settings, store) for settings in all_settings]
    known = store.base_models.by_name()
    for model, settings in zip(models, all_settings, strict=True):
        others = [other for other in models if other is not model]
        # A later model's name may have stood for other weights when this one was identified.
        twins = {other.name for other in others if model.fingerprint and other.fingerprint == model.fingerprint}
        twins &= _names_of(known[model.name], known) if model.name in known else set()
        model.served_beside = tuple(other.name for other in others)
        model.aliases = model.aliases.difference(model.served_beside) | twins
        model.further_names = tuple(dict.fromkeys(name for name in settings.alias if name != model.name))
    return models


def check_model(settings: ModelSettings, store: Store) -> ModelInfo:
    """Returns what `identify_model` does, but leaves the data folder as it is."""
    return check_among(settings, store.base_models.by_name(), store.base_models.names_in_use())


def check_among(settings: ModelSettings, known: dict[str, KnownModel], in_use: set[str]) -> ModelInfo:
    """Returns what `check_model` does, given the models that a data folder knows, which may be on another machine."""
    return _compare(settings, known, in_use)[0]


def _compare(
    settings: ModelSettings, stored: dict[str, KnownModel], in_use: set[str]
) -> tuple[ModelInfo, dict[str, KnownModel]]:
    """Returns the model's description, and the known models as they are to be stored afterwards."""
    model = read_model_info(settings, _pinned(settings, stored))
    known = {name: _with_fingerprint(row) for name, row in stored.items()}
    earlier = known.get(model.name) if model.name in in_use else None
    found = _look_at(model, known, settings.random_weights)
    if found is None:
        # The worker will say what is wrong with the files. The fingerprint keeps it from accepting other weights.
        expected = earlier.fingerprint if earlier else settings.fingerprint
        return model.model_copy(update={"fingerprint": expected, "aliases": frozenset()}), known

    if earlier:
        earlier, found = _with_digests(earlier, found)
    if earlier and not earlier.has_weights_of(found):
        if settings.accept_changed_weights:
            log.warning("runs and checkpoints go on with other base weights", model=model.name)
        else:
            found = _check_same(earlier, found, model.source)
    if settings.fingerprint not in (None, found.fingerprint) and not model.revision:
        raise StartupError(
            f"the weights in {model.source} have the fingerprint {found.fingerprint}, not --fingerprint's"
        )
    known[model.name] = found
    # A name from before format 2 adopts the first model that is opened under it.
    if model.source in in_use and model.source not in known:
        known[model.source] = replace(found, name=model.source)
    same = _names_of(found, known)
    return model.model_copy(update={"fingerprint": found.fingerprint, "aliases": frozenset(same - {model.name})}), known


def _names_of(weights: KnownModel, known: dict[str, KnownModel]) -> set[str]:
    return {name for name, row in known.items() if row.has_weights_of(weights)}


def _pinned(settings: ModelSettings, known: dict[str, KnownModel]) -> str | None:
    """Returns the commit that this name was last served at or, for a new name, that its repository was."""
    rows = [known.get(settings.served_name), *known.values()]
    return next((row.revision for row in rows if row and row.repository == settings.base_model), None)


def _look_at(model: ModelInfo, known: dict[str, KnownModel], random_weights: bool) -> KnownModel | None:
    """Returns the identity of the model's present weights, or None if its files cannot be read."""
    if random_weights:
        return KnownModel(name=model.name, fingerprint=f"random:{model.source}")
    if model.revision is None:
        folder = Path(model.source)
        found = fingerprint(folder)
        if not found:
            return None
        # The fingerprint can miss an edit of a few rows, so files that are new or touched are also read in full.
        stats = file_stats(folder)
        digest = next((row.digest for row in known.values() if row.file_stats == stats), None)
        digest = digest or fingerprint(folder, whole=True)
        return KnownModel(name=model.name, fingerprint=found, digest=digest, file_stats=stats)
    for row in known.values():
        if (row.repository, row.revision) == (model.source, model.revision):
            # The stored row is enough, because a commit never changes. Its files may even have left the cache.
            return replace(row, name=model.name)
    commit = f"{_NOT_DOWNLOADED}{model.source}@{model.revision}"
    return _with_fingerprint(
        KnownModel(name=model.name, fingerprint=commit, repository=model.source, revision=model.revision)
    )


def _with_fingerprint(row: KnownModel) -> KnownModel:
    """Returns the row with a real fingerprint in place of the stand-in, if the weights are in the cache."""
    if row.fingerprint.startswith(_NOT_DOWNLOADED) and row.repository and row.revision:
        snapshot = cached_snapshot(row.repository, row.revision)
        return replace(row, fingerprint=(snapshot and fingerprint(snapshot)) or row.fingerprint)
    return row


def _with_digests(earlier: KnownModel, found: KnownModel) -> tuple[KnownModel, KnownModel]:
    """Reads cached Hub models in full if a name moves from or to their commit, and the fingerprint has not changed."""

    def with_digest(row: KnownModel) -> KnownModel:
        if row.digest or not (row.repository and row.revision):
            return row
        snapshot = cached_snapshot(row.repository, row.revision)
        return replace(row, digest=fingerprint(snapshot, whole=True) if snapshot else None)

    if earlier.fingerprint == found.fingerprint and earlier.revision != found.revision:
        return with_digest(earlier), with_digest(found)
    return earlier, found


def _check_same(earlier: KnownModel, found: KnownModel, source: str) -> KnownModel:
    """Returns `found` if it has the same weights as `earlier`, and otherwise raises `StartupError`.

    It downloads what is missing, because only the weights can tell whether two commits, or a commit and a folder,
    agree.
    """
    for row in (earlier, found):
        if row.fingerprint.startswith(_NOT_DOWNLOADED) and row.repository and row.revision:
            download_weights(row.repository, row.revision)
    earlier, found = _with_digests(_with_fingerprint(earlier), _with_fingerprint(found))
    if not earlier.has_weights_of(found):
        way_back = (
            f"serve {earlier.repository} at --revision {earlier.revision}" if earlier.revision else "restore those"
        )
        raise StartupError(
            f"the runs and checkpoints of {found.name!r} were trained on other weights than those in {source}: "
            f"{way_back}, give these a new --served-model-name, or pass --accept-changed-weights"
        )
    return found
