"""The parts of E2B's API that we lack. Its SDKs would report a 404 as a missing sandbox."""

from aiohttp import web
from aiohttp.typedefs import Handler

from dsec_gateway.errors import Refusal

_PATHS = {
    "/volumes": "volumes; put shared files in the template",
    "/secrets": "stored secrets; pass them in `envs`",
    "/sandboxes/{id}/metrics": "history of metrics; `dsec top` shows the present use",
    "/sandboxes/{id}/logs": "sandbox logs; `dsec trajectory` shows every command",
    "/v2/sandboxes/{id}/logs": "sandbox logs; `dsec trajectory` shows every command",
    "/sandboxes/{id}/paused-retention": "way to change a paused sandbox's retention; set it when you create it",
    "/templates": "such call on templates; `dsec image` manages them",
    "/v2/templates": "such call on templates; `dsec image` manages them",
}


def lacking(what: str) -> Refusal:
    return Refusal(501, f"dsec has no {what}")


def _refusing(what: str) -> Handler:
    async def refuse(_: web.Request) -> web.Response:
        raise lacking(what)

    return refuse


routes = [web.route("*", path + "{rest:(/.*)?}", _refusing(what)) for path, what in _PATHS.items()]
