"""The gateway's own `/metrics` and `/health`. With E2B's header, those paths are a sandbox's."""

from aiohttp import web
from aiohttp.typedefs import Handler

from dsec_common import metrics, monitor

ANSWERS = metrics.Counter("http_responses", "HTTP requests answered.", "status")


@web.middleware
async def watch(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.path in ("/metrics", "/health") and "E2b-Sandbox-Id" not in request.headers:
        status, kind, body = await monitor.page(request.method.encode(), request.path.encode())
        return web.Response(status=status, body=body, headers={"Content-Type": kind})
    response = await handler(request)
    ANSWERS.add(1, str(response.status))
    return response
