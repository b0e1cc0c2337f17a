"""The page's files, as they are in `static/`."""

import functools
from pathlib import Path

from aiohttp import web

from dsec_gateway.errors import Refusal

routes = web.RouteTableDef()

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
"""With the last two, the browser refuses to turn any string into markup or code."""

HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@functools.cache
def _files() -> dict[str, Path]:
    return {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES}


@routes.get("/")
@routes.get("/dashboard")
async def to_the_page(_: web.Request) -> web.Response:
    raise web.HTTPFound("dashboard/")  # relative, for a proxy that serves the gateway under a path


@routes.get("/dashboard/")
@routes.get("/dashboard/{name}")
async def file(request: web.Request) -> web.Response:
    if not (path := _files().get(request.match_info.get("name", "index.html"))):
        raise Refusal(404, "the dashboard has no such file")
    return web.Response(body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8", headers=HEADERS)
