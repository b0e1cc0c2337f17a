"""The HTTP server and its routes."""

import gc
import socket
import ssl

import uvloop
from aiohttp import web
from aiohttp.log import server_logger

from dsec_common import logs
from dsec_gateway import bodies, callers, dashboard, e2b, errors, monitoring, run_code
from dsec_gateway.settings import SETTINGS, Settings


def application(settings: Settings) -> web.Application:
    app = web.Application(
        middlewares=[monitoring.watch, errors.answer, callers.release], client_max_size=bodies.MAX_JSON
    )
    app[SETTINGS] = settings
    app[callers.CALLERS] = callers.Callers(settings.bus)
    app.add_routes([*run_code.routes, *e2b.routes, *dashboard.routes])
    return app


async def _serve(listener: socket.socket) -> None:
    settings, tls = Settings(), None
    if settings.certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(settings.certificate, settings.key)
    app = application(settings)
    # No access log: a URL may hold a token. A handler is cancelled when its caller leaves.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=4096, ssl_context=tls).start()
    gc.freeze()
    await app[callers.CALLERS].tidy()


def run(listener: socket.socket) -> None:
    logs.setup("gateway")
    server_logger.addFilter(errors.without_requests)
    uvloop.run(_serve(listener))
