"""The routes that search the caller's sessions and checkpoints. Results come newest first."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import AwareDatetime, Field

from engine.api.common.access import Accessor
from engine.api.common.bodies import Body, json_reply, read_json
from engine.api.tinker import listings
from engine.api.tinker.fields import Label, Metadata
from engine.store import Checkpoint, Session

router = APIRouter()

_Labels = Annotated[list[Label], Field(max_length=1000)]
_Item = TypeVar("_Item", Checkpoint, Session)
_Place = tuple[datetime, str]


class _Owner(Body):
    type: Literal["own", "accessible", "user"] = "own"
    owner_urns: _Labels | None = None


class _Search(Body):
    project_ids: _Labels | None = None
    user_metadata: Metadata = Field(default_factory=dict)
    owner: _Owner = Field(default_factory=_Owner)
    limit: Annotated[int, Field(ge=1, le=200)] = 50

    def page(
        self, items: Iterable[_Item], place: Callable[[_Item], _Place], after: _Place | None
    ) -> tuple[list[_Item], _Place | None]:
        """Returns one page of the matching items, and the place to continue from if there are more."""
        found = [
            item
            for item in items
            if self.user_metadata.items() <= (item.user_metadata or {}).items()
            and (self.owner.owner_urns is None or item.owner in self.owner.owner_urns)
            and (after is None or place(item) < after)
        ]
        found.sort(key=place, reverse=True)
        return found[: self.limit], place(found[self.limit - 1]) if len(found) > self.limit else None

    def projects(self) -> set[str] | list[None]:
        return [None] if self.project_ids is None else set(self.project_ids)


class _SessionCursor(Body):
    last_created_at: AwareDatetime
    last_session_id: str


class _Status(Body):
    type: Literal["active", "cancelled", "failed", "client_finished"]
    reasons: _Labels | None = None

    def holds_for(self, session: Session) -> bool:
        return self.type == listings.status_type(session) and (
            not self.reasons or session.finish_reason in self.reasons
        )


class _SessionSearch(_Search):
    session_id: str | None = None
    display_name: Label | None = None
    statuses: Annotated[list[_Status], Field(max_length=100)] | None = None
    cursor: _SessionCursor | None = None

    def finds(self, session: Session) -> bool:
        if self.statuses is not None and not any(status.holds_for(session) for status in self.statuses):
            return False
        if self.display_name is None:
            return self.session_id in (None, session.id)
        name = (session.display_name or "").casefold()
        return self.session_id == session.id or all(word in name for word in self.display_name.casefold().split())


class _CheckpointCursor(Body):
    last_created_at: AwareDatetime
    last_checkpoint_uuid: str


class _CheckpointSearch(_Search):
    checkpoint_type: listings.CheckpointType | None = None
    base_models: _Labels | None = None
    cursor: _CheckpointCursor | None = None

    def finds(self, checkpoint: Checkpoint) -> bool:
        of_model = self.base_models is None or checkpoint.base_model in self.base_models
        return of_model and self.checkpoint_type in (None, listings.CHECKPOINT_TYPES[checkpoint.kind])


@router.post("/sessions/search")
async def search_sessions(request: Request, access: Accessor) -> Response:
    search = await read_json(request, _SessionSearch)
    store = access.services.store

    def read() -> Response:
        pages = [store.sessions.page(owner=access.owner, project_id=project) for project in search.projects()]
        found, last = search.page(
            (session for page in pages for session in page.items if search.finds(session)),
            lambda session: (listings.moment(session.created_at), session.id),
            (search.cursor.last_created_at, search.cursor.last_session_id) if search.cursor else None,
        )
        cursor = last and {"last_created_at": last[0], "last_session_id": last[1]}
        return json_reply({"sessions": [listings.listed_session(each, store) for each in found], "next_cursor": cursor})

    return await store.database.in_thread(read)


@router.post("/checkpoints/search")
async def search_checkpoints(request: Request, access: Accessor) -> Response:
    search = await read_json(request, _CheckpointSearch)
    store = access.services.store

    def read() -> Response:
        pages = [store.checkpoints.page(owner=access.owner, project_id=project) for project in search.projects()]
        found, last = search.page(
            (checkpoint for page in pages for checkpoint in page.items if search.finds(checkpoint)),
            lambda checkpoint: (listings.moment(checkpoint.created_at), checkpoint.path),
            (search.cursor.last_created_at, search.cursor.last_checkpoint_uuid) if search.cursor else None,
        )
        cursor = last and {"last_created_at": last[0], "last_checkpoint_uuid": last[1]}
        return json_reply({"checkpoints": list(map(listings.listed_checkpoint, found)), "next_cursor": cursor})

    return await store.database.in_thread(read)
