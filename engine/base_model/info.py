"""Reads what the server needs to know of a base model from its `config.json`, without importing torch."""

import codecs
import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.base_model.families import family_of
from engine.base_model.files import CONFIG_FILE
from engine.base_model.quantization import read_quantization
from engine.base_model.settings import ModelSettings
from engine.base_model.vision import read_vision
from engine.records.errors import StartupError
from engine.records.launch import ModelInfo
from engine.records.weights import ADAPTER_CONFIG
from engine.system.toolchain import python_command

_UNSTATED_CONTEXT_LENGTH = 32768
_OTHER_TASK = re.compile("For.*(Classification|QuestionAnswering|MultipleChoice|MaskedLM|RewardModel)$")
_NEEDED = ("vocab_size", "max_position_embeddings")
_EDITED_BY_HAND = (CONFIG_FILE, "tokenizer_config.json", "chat_template.jinja")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_ASK_TRANSFORMERS = """
import json, sys, transformers
config = transformers.AutoConfig.from_pretrained(sys.argv[1], trust_remote_code=False).get_text_config()
print(json.dumps({key: getattr(config, key, None) for key in sys.argv[2:]}))
"""


def read_model_info(settings: ModelSettings, pinned_revision: str | None = None) -> ModelInfo:
    """Returns the description of the base model that the settings choose.

    `pinned_revision` applies if the settings name no revision. Raises `StartupError` for a model that is misspelt,
    gated, out of reach or in an unknown quantization.
    """
    folder = Path(settings.base_model).expanduser()
    source = str(folder.absolute()) if folder.is_dir() else settings.base_model
    file = folder / CONFIG_FILE if folder.is_dir() else _fetch(source, settings.revision or pinned_revision)
    described = _read(file)
    if folder.is_dir():
        _check_encodings(folder)
    text = described.get("text_config") or described
    # The Hub's cache names a snapshot's folder after its commit.
    revision = None if folder.is_dir() else file.parent.name
    if not settings.random_weights:
        read_quantization(source, revision, described)
        _check_is_whole_language_model(file, described)
    if not all(key in text for key in _NEEDED):
        text = text | _ask_transformers(file)
    if not text["vocab_size"]:
        raise StartupError(f"{settings.base_model} has no vocabulary: give --base-model a causal language model")
    name = settings.served_name
    lengths = [length for length in (_context_length(text), settings.given_sequence_length) if length]
    shares_outer = family_of(described["model_type"]).shares_outer_factors
    return ModelInfo(
        name=name,
        source=source,
        architecture=described["model_type"],
        # Inkling's embeddings have rows of padding that its output layer lacks.
        vocab_size=text.get("unpadded_vocab_size") or text["vocab_size"],
        context_length=min(lengths, default=_UNSTATED_CONTEXT_LENGTH),
        expert_layout="shared_outer" if shares_outer else "per_expert",
        vision=read_vision(source, revision, described),
        revision=revision,
        aliases=frozenset({source} - {name}),
    )


def download_weights(repository: str, commit: str) -> None:
    """Downloads a commit's weights into the cache, if the Hub is in reach and still has them."""
    from huggingface_hub import snapshot_download

    with suppress(OSError):
        snapshot_download(repository, revision=commit, allow_patterns=[CONFIG_FILE, "model*.safetensors*"])


def _check_encodings(folder: Path) -> None:
    """Refuses a file that an editor has saved with a byte-order mark.

    transformers reads these files itself, in clients too. It takes such JSON for damaged, and puts a template's mark at
    the start of every prompt.
    """
    for file in (folder / name for name in _EDITED_BY_HAND):
        with suppress(OSError):
            if file.read_bytes().startswith(_BYTE_ORDER_MARKS):
                raise StartupError(
                    f"{file} starts with a byte-order mark, which transformers misreads: save it as UTF-8 without one"
                )


def _check_is_whole_language_model(file: Path, described: dict[str, Any]) -> None:
    """Refuses a folder that holds an adapter, or a model for another task than generating text.

    This check reads only the config. The worker compares the weights themselves with the model.
    """
    for architecture in described.get("architectures") or ():
        if _OTHER_TASK.search(str(architecture)):
            raise StartupError(
                f"{file} describes a {architecture}, whose head would be ignored: "
                "give --base-model a causal language model"
            )
    # transformers would load this adapter on top of the base weights.
    if (adapter := file.with_name(ADAPTER_CONFIG)).exists():
        raise StartupError(
            f"{adapter} describes an adapter: give --base-model a folder without one, "
            "and bring the adapter in with `warmloop import`"
        )


def _context_length(text: dict[str, Any]) -> int | None:
    """Returns the context length that a text config states, if any.

    RoPE scaling reaches beyond `max_position_embeddings`, unless the config has already counted it in.
    """
    positions: int | None = text["max_position_embeddings"]
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type"))
    counted_in = family_of(str(text.get("model_type"))).context_includes_rope_scaling
    if not positions or kind not in ("yarn", "linear", "dynamic") or counted_in:
        return positions
    original = rope.get("original_max_position_embeddings") or text.get("original_max_position_embeddings")
    return max(positions, int((original or positions) * (rope.get("factor") or 1)))


def _read(file: Path) -> dict[str, Any]:
    way_out = "give --base-model a Hub name, or a folder that transformers saved"
    try:
        described = json.loads(file.read_bytes())
    except OSError as error:
        raise StartupError(f"{file} cannot be read ({error.strerror}): {way_out}") from None
    except ValueError as error:
        raise StartupError(f"{file} is not valid JSON ({error}): {way_out}") from None
    if not isinstance(described, dict) or "model_type" not in described:
        raise StartupError(f"{file} names no model_type: {way_out}")
    return described


def _fetch(name: str, revision: str | None) -> Path:
    """Returns a Hub model's `config.json`. Without a revision, it prefers the cached one to the newest."""
    # The import is here because it takes a quarter of the start-up time, and a folder does not need it.
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = None if revision else try_to_load_from_cache(name, CONFIG_FILE)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, CONFIG_FILE, revision=revision))
    except errors.RevisionNotFoundError:
        raise StartupError(f"the model {name} has no revision {revision} on the Hub: pass another --revision") from None
    except errors.GatedRepoError:
        raise StartupError(
            f"the model {name} is gated: ask for access on its Hub page, then run `hf auth login` or set HF_TOKEN"
        ) from None
    except errors.HFValidationError:
        raise StartupError(f"{name} is neither a folder nor a Hub name: check the spelling of --base-model") from None
    except errors.LocalEntryNotFoundError:
        raise StartupError(
            f"the model {name} is not a folder and not cached, and the Hub is out of reach or does not offer it: "
            "check the spelling of --base-model, the network and HF_HUB_OFFLINE"
        ) from None
    except errors.HfHubHTTPError as error:
        raise StartupError(
            f"the model {name} is not a folder, and the Hub has no {CONFIG_FILE} for it "
            f"(HTTP {error.response.status_code}): check the spelling of --base-model; a private model needs HF_TOKEN"
        ) from None


def _ask_transformers(file: Path) -> dict[str, Any]:
    """Returns the values that transformers finds for the `_NEEDED` keys, by asking it in a child process.

    A config may leave out the keys that have its class's defaults, or call them by other names.
    """
    asked = subprocess.run(
        [*python_command(), "-c", _ASK_TRANSFORMERS, str(file.parent), *_NEEDED], capture_output=True, text=True
    )
    if asked.returncode:
        raise StartupError(
            f"transformers does not know the model in {file}: upgrade it, or choose another --base-model"
        )
    found: dict[str, Any] = json.loads(asked.stdout.splitlines()[-1])
    return found
