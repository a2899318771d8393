"""Decides who may look at the server's state, and whose sessions they see."""

import re
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from engine.api.common.keys import LOCAL_USER, User, authenticate
from engine.api.common.services import services_of
from engine.records.errors import UserError
from engine.store import Run, Session, Store

_SHORTEST_ID = 4
# This matches a whole id, or one that a listing has shortened, such as 1a2b3c4d…:train:0.
_ID = re.compile(r"([^:.…]*)(?:…|\.\.\.)?(:.*)?", re.DOTALL)


async def authenticate_viewer(request: Request) -> User:
    """Returns the caller. Without a keys file any key would do, so a browser or a scraper need not send one."""
    return await authenticate(request) if services_of(request).settings.api_keys_file else LOCAL_USER


Viewer = Annotated[User, Depends(authenticate_viewer)]


def visible_owner(viewer: User, wanted: str | None = None) -> str | None:
    """Returns the user whose things are to be shown, or None for everyone's."""
    if not viewer.admin and wanted not in (None, viewer.name):
        raise HTTPException(403, f"only admins see other users, and {viewer.name} is not one")
    return wanted if viewer.admin else viewer.name


def find_visible(wanted: str, caller: User, store: Store) -> Session | Run | None:
    """Returns the session or run with this id, which may be shortened, if the caller may see it."""
    parts = _ID.fullmatch(wanted)
    prefix, rest = (parts[1].lower(), parts[2]) if parts else ("", None)
    sessions = store.sessions.starting_with(prefix, visible_owner(caller)) if len(prefix) >= _SHORTEST_ID else []
    if len(sessions) > 1:
        raise UserError(f"{len(sessions)} sessions start with {prefix}: give more of the id")
    if sessions and rest == ":sampling":
        raise UserError(f"that is all of a session's sampling: to end it, stop the session, {prefix}")
    if not sessions:
        return None
    return store.runs.find(sessions[0].id + rest) if rest else sessions[0]
