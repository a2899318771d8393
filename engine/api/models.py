"""Lists the models that a caller can chat with, in one form that both OpenAI's and Anthropic's clients read."""

from datetime import UTC, datetime
from functools import partial

from fastapi import APIRouter, Response

from engine.api.chat.callers import Calling
from engine.api.common.access import Access
from engine.api.common.bodies import json_reply
from engine.records.launch import ModelInfo
from engine.scheduling.intake.compatibility import is_served
from engine.store import Checkpoint

router = APIRouter()


@router.get("/models")
async def list_models(caller: Calling) -> Response:
    if caller.rollout_id is None:
        listed = await _models_of_user(caller.access)
    else:
        # Every name stands for the rollout's own policy, and its secret shows nothing else of the user's.
        model = caller.weights("").served.info
        listed = [_listed(model.name, model)]
    ends = {"first_id": listed[0]["id"], "last_id": listed[-1]["id"]}
    return json_reply({"object": "list", "data": listed, "has_more": False, **ends})


@router.get("/models/{model:path}")
async def get_model(model: str, caller: Calling) -> Response:
    weights = caller.weights(model)
    info = weights.served.info
    if caller.rollout_id is not None:
        return json_reply(_listed(model, info))
    return json_reply(_listed_checkpoint(weights.checkpoint, info) if weights.checkpoint else _listed(info.name, info))


async def _models_of_user(access: Access) -> list[dict[str, object]]:
    models, store = access.services.models, access.services.store
    listed = [_listed(name, model.info) for model in models for name in (model.info.name, *model.info.further_names)]
    page = partial(store.checkpoints.page, owner=access.owner, kind="sampler_weights")
    for checkpoint in (await store.database.in_thread(page)).items:
        if is_served(checkpoint.base_model, info := models.of(checkpoint.base_model).info):
            listed.append(_listed_checkpoint(checkpoint, info))
    return listed


def _listed_checkpoint(checkpoint: Checkpoint, model: ModelInfo) -> dict[str, object]:
    return _listed(checkpoint.path, model, int(checkpoint.created_at), checkpoint.owner)


def _listed(name: str, model: ModelInfo, created: int = 0, owner: str = "warmloop") -> dict[str, object]:
    openai = {"object": "model", "id": name, "created": created, "owned_by": owner}
    anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC),
        "lifecycle": "active",
        "max_input_tokens": model.context_length,
    }
    return openai | anthropic
