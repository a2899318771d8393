"""The routes with which a trainer opens, reads and deletes rollouts, and the way in for an agent that has a secret.

The secret is a signature of the rollout's id, so it is stored nowhere. It ends with its owner's key, as a link does.
"""

import hmac
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from engine.api.chat.sampling import Sampling
from engine.api.chat.weights import parsed_handle, weights_named
from engine.api.common.access import Access, Accessor
from engine.api.common.bodies import json_reply, read_json
from engine.api.common.errors import ROLLOUT_PREFIX
from engine.api.common.keys import link_secret
from engine.api.common.services import services_of
from engine.api.rollouts.caller import RolloutCaller
from engine.api.rollouts.requests import OpenRollout, RolloutParams, under_rollout
from engine.api.rollouts.sequences import CallTree
from engine.scheduling.sampling.rollouts import no_such_rollout
from engine.store.rollouts import Rollout

# An agent's routes are served under this prefix, with `admit_agent` as their dependency.
AGENT_PREFIX = ROLLOUT_PREFIX + "/{secret}/v1"

router = APIRouter()


@router.post("/rollouts")
async def open_rollout(request: Request, access: Accessor) -> Response:
    body = await read_json(request, OpenRollout)
    weights = weights_named(access, body.model)
    params = (body.sampling_params or RolloutParams()).fields()
    # Settings that do not fit the model are refused here, where the trainer sees it, and not at the agent's first call.
    under_rollout(Sampling(), params).params(weights.served.info)
    records = body.record_stability_info
    if records is None:
        records = bool((handle := parsed_handle(body.model)) and handle.record_stability_info)
    now = time.time()
    rollout = Rollout(
        id=uuid.uuid4().hex,
        owner=access.owner,
        sampling_params=params,
        record_stability_info=records,
        keep_reasoning=bool(body.keep_reasoning),
        metadata=body.metadata or {},
        created_at=now,
        used_at=now,
    )
    sampler = weights.as_sampler()
    # This raises if the weights are gone already.
    weights.served.lanes.sampling.version_to_use(sampler)
    await access.services.scheduler.rollouts.open(rollout, sampler)
    base_url = f"{str(request.base_url).rstrip('/')}{ROLLOUT_PREFIX}/{_secret(request, rollout)}"
    return json_reply({"id": rollout.id, "base_url": base_url})


@router.get("/rollouts")
async def list_rollouts(access: Accessor) -> Response:
    store = access.services.store
    rollouts = await store.database.in_thread(partial(store.rollouts.of_owner, access.owner))
    return json_reply({"rollouts": [_described(access, each) | {"call_count": each.calls} for each in rollouts]})


@router.get("/rollouts/{rollout_id}")
async def read_rollout(rollout_id: str, access: Accessor, messages: Literal["all", "new"] = "all") -> Response:
    rollout = _own(access, rollout_id)
    store = access.services.store

    def read() -> Response:
        # A thread sees the store as of one moment, which may be after the rollout has gone.
        if store.rollouts.find(rollout.id) is None:
            raise no_such_rollout()
        tree = CallTree(store.rollouts.calls(rollout.id))
        sequences = tree.sequences(partial(store.rollouts.files, rollout.id))
        calls = tree.calls(only_new_messages=messages == "new")
        return json_reply(_described(access, rollout) | {"sequences": sequences, "calls": calls})

    return await store.database.in_thread(read)


@router.delete("/rollouts/{rollout_id}")
async def delete_rollout(rollout_id: str, access: Accessor) -> Response:
    await access.services.scheduler.rollouts.delete(_own(access, rollout_id).id)
    return json_reply({"id": rollout_id, "deleted": True})


async def admit_agent(request: Request) -> AsyncIterator[None]:
    """Makes the request a call of the rollout whose secret is in its path. Any key that it carries is ignored."""
    services = services_of(request)
    secret: str = request.path_params["secret"]
    rollout = services.store.rollouts.find(secret.partition("-")[0])
    if rollout is None or not hmac.compare_digest(secret.encode(), _secret(request, rollout).encode()):
        raise no_such_rollout()
    access = Access(services, rollout.owner)
    # FastAPI goes on from the `yield` after it has sent the reply.
    with ExitStack() as until_answered:
        request.state.caller = RolloutCaller(access, request.app.state.grammar_checks, rollout, until_answered)
        yield


def _secret(request: Request, rollout: Rollout) -> str:
    signature = hmac.new(link_secret(request, rollout.owner), f"rollout {rollout.id}".encode(), "sha256")
    return f"{rollout.id}-{signature.hexdigest()[:32]}"


def _own(access: Access, rollout_id: str) -> Rollout:
    rollout = access.services.store.rollouts.find(rollout_id)
    if rollout is None or rollout.owner != access.owner:
        raise no_such_rollout()
    return rollout


def _described(access: Access, rollout: Rollout) -> dict[str, Any]:
    expires_at = access.services.scheduler.rollouts.expires_at(rollout)
    return {"id": rollout.id, "metadata": rollout.metadata, "created_at": rollout.created_at, "expires_at": expires_at}
