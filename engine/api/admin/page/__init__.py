"""Serves the status page and its files. They hold no secret, so they need no key.

`static/main.js` is where the page starts. `static/uplot/` is the chart library, unchanged from its npm package.
"""

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

_FILES = StaticFiles(packages=[(__package__, "static")])
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; "
        "frame-ancestors 'none'"
    ),
    # A browser must ask whether a file has changed, or after an upgrade it would mix old modules with new ones.
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def status_page(request: Request) -> Response:
    return await page_file("index.html", request)


@router.get("/page/{name:path}")
async def page_file(name: str, request: Request) -> Response:
    response = await _FILES.get_response(name, request.scope)
    response.headers.update(_HEADERS)
    return response
