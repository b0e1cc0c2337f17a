"""A service's `GET /metrics` and `GET /health`. A web framework would cost each idle process megabytes."""

import asyncio
import contextlib
import json
import sys
from http import HTTPStatus
from urllib.parse import urlsplit

from dsec_common import metrics

MAX_HEAD = 16 * 1024
MAX_CALLERS = 32
PATIENCE = 15


async def page(method: bytes, path: bytes) -> tuple[HTTPStatus, str, bytes]:
    if method not in (b"GET", b"HEAD"):
        return HTTPStatus.METHOD_NOT_ALLOWED, "text/plain", b"Only GET is served.\n"
    if path == b"/metrics":
        return HTTPStatus.OK, metrics.CONTENT_TYPE, await metrics.render()
    if path == b"/health":
        checks = {name: bool(check()) for name, check in metrics.checks.items()}
        body = json.dumps({"healthy": (healthy := all(checks.values())), "checks": checks})
        return HTTPStatus.OK if healthy else HTTPStatus.SERVICE_UNAVAILABLE, "application/json", f"{body}\n".encode()
    return HTTPStatus.NOT_FOUND, "text/plain", b"There are /metrics and /health.\n"


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    method, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")
    status, kind, body = await page(method, rest.partition(b" ")[0].partition(b"?")[0])
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n"
    writer.write(f"{head}Connection: close\r\n\r\n".encode() + (b"" if method == b"HEAD" else body))
    await writer.drain()


async def listen(address: str) -> str:
    """On `HOST:PORT`, where port 0 is any. Returns the URL."""
    callers: set[asyncio.StreamWriter] = set()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        callers.add(writer)
        with (
            contextlib.closing(writer),
            contextlib.suppress(ConnectionError, TimeoutError, EOFError, asyncio.LimitOverrunError),
        ):
            try:
                if len(callers) <= MAX_CALLERS:
                    async with asyncio.timeout(PATIENCE):
                        await _answer(reader, writer)
            finally:
                callers.remove(writer)

    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or parts.port is None:
            raise ValueError("it is not HOST:PORT")
        server = await asyncio.start_server(serve, parts.hostname, parts.port, limit=MAX_HEAD)
    except (ValueError, OSError) as error:
        sys.exit(f"cannot serve metrics on DSEC_METRICS={address}: {error}")
    return f"http://{address.rpartition(':')[0]}:{server.sockets[0].getsockname()[1]}"
