"""The routes that look up training runs."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from engine.api.common.access import Accessor
from engine.api.common.bodies import Body, json_reply, read_json
from engine.api.tinker.fields import Paging, Scope
from engine.api.tinker.listings import cursor, listed_run, optimizer_of, rank_of

router = APIRouter()


class _GetInfo(Body):
    type: Literal["get_info"] = "get_info"
    model_id: str


class _RunPaging(Paging):
    project_id: str | None = None


@router.post("/get_info")
async def get_info(request: Request, access: Accessor) -> Response:
    run = access.run((await read_json(request, _GetInfo)).model_id)
    model = access.services.models.of(run.base_model).info
    data = {"model_name": run.base_model, "tokenizer_id": model.source, "arch": model.architecture}
    names = {"model_id": run.id, "model_name": run.base_model}
    return json_reply({**names, "model_data": data, **rank_of(run.spec), **optimizer_of(run)})


@router.get("/training_runs")
async def list_runs(paging: Annotated[_RunPaging, Query()], access: Accessor) -> Response:
    store = access.services.store

    def read() -> Response:
        page = store.runs.page(
            owner=access.owner, project_id=paging.project_id, limit=paging.limit, offset=paging.offset
        )
        runs = [listed_run(run, store) for run in page.items]
        return json_reply({"training_runs": runs, "cursor": cursor(paging, page.total)})

    return await store.database.in_thread(read)


@router.get("/training_runs/{run_id}")
async def get_run(run_id: str, _scope: Annotated[Scope, Query()], access: Accessor) -> Response:
    run = access.run(run_id)
    store = access.services.store
    return json_reply(await store.database.in_thread(lambda: listed_run(run, store)))
