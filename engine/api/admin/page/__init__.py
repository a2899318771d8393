"""Serves the status page as one document that fetches only its data. It holds no secret, so it needs no key."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

router = APIRouter()


@router.get("/", include_in_schema=False)
async def status_page() -> HTMLResponse:
    html = _read("status.html")
    style = _read("status.css")
    script = _read("status.js") + _read("operate.js")
    policy = (
        f"default-src 'none'; style-src {_allow(style)}; script-src {_allow(script)}; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'"
    )
    page = Template(html).substitute(style=style, script=script)
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _allow(source: str) -> str:
    """Returns the Content-Security-Policy source that allows exactly this inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
