"""Decides who may look at the server's state, and whose sessions they see."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request

from engine.api.common.keys import LOCAL_USER, User, authenticate
from engine.api.common.services import services_of


async def authenticate_viewer(request: Request) -> User:
    """Returns the caller. Without a keys file any key would do, so a browser or a scraper need not send one."""
    return await authenticate(request) if services_of(request).settings.api_keys_file else LOCAL_USER


Viewer = Annotated[User, Depends(authenticate_viewer)]


def visible_owner(viewer: User, wanted: str | None = None) -> str | None:
    """Returns the user whose things are to be shown, or None for everyone's."""
    if not viewer.admin and wanted not in (None, viewer.name):
        raise HTTPException(403, f"only admins see other users, and {viewer.name} is not one")
    return wanted if viewer.admin else viewer.name
