"""Who is asking. Each token gets an SDK client of its own, so the cluster decides what a caller may do."""

import asyncio
import time
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from dsec import AsyncClient, Error, InfrastructureError, PermissionDenied
from dsec_gateway.errors import Refusal
from dsec_schemas.gateway import token_of

MAX_CLIENTS = 1024
IDLE = 600
"""Seconds after which an unused client is closed."""


@dataclass
class _Caller:
    client: AsyncClient
    requests: int = 0
    last_used: float = 0

    def leave(self) -> None:
        self.requests -= 1
        self.last_used = time.monotonic()


class Callers:
    def __init__(self, bus: str) -> None:
        self._bus = bus
        self._by_token: dict[str, _Caller] = {}

    async def take(self, request: web.Request, token: str) -> AsyncClient:
        if not (caller := self._by_token.get(token)):
            await self._make_room()
        try:
            if not (caller := self._by_token.get(token)):
                caller = self._by_token[token] = _Caller(AsyncClient(self._bus, token))
            caller.requests += 1
            request[_CALLER] = caller
            await caller.client.__aenter__()  # each time, since the cluster disconnects a token that it has revoked
        except InfrastructureError:
            raise
        except Error as error:
            self._by_token.pop(token, None)
            cause = "the cluster does not accept this token" if isinstance(error, PermissionDenied) else error
            raise Refusal(401, f"{cause}; `dsec env` prints one") from None
        return caller.client

    async def _make_room(self) -> None:
        if len(self._by_token) >= MAX_CLIENTS:
            await self._close_unused(0)
        if len(self._by_token) >= MAX_CLIENTS:
            raise Refusal(429, f"one gateway serves {MAX_CLIENTS:,} tokens at once; start another")

    async def _close_unused(self, seconds: float) -> None:
        before = time.monotonic() - seconds
        unused = [token for token, it in self._by_token.items() if not it.requests and it.last_used <= before]
        await asyncio.gather(*(self._by_token.pop(token).client.close() for token in unused), return_exceptions=True)

    async def tidy(self) -> None:
        while True:
            await asyncio.sleep(IDLE / 10)
            await self._close_unused(IDLE)


CALLERS = web.AppKey("callers", Callers)
_CALLER = web.RequestKey("caller", _Caller)


def credential(request: web.Request) -> str:
    """As the caller wrote it. Never from a cookie, so no other site's page can act for a browser's user."""
    headers = request.headers
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    given = (
        request.match_info.get("token")
        or headers.get("X-Access-Token")
        or headers.get("X-API-Key")
        or (bearer if scheme.lower() == "bearer" else "")
    )
    return given.strip()


async def client_of(request: web.Request) -> AsyncClient:
    """The caller's client, which stays open until the request ends."""
    if _CALLER in request:
        return request[_CALLER].client
    token = token_of(credential(request)).strip()
    if not (token and token.isascii() and token.isprintable()):  # without one, the SDK would look for its own
        raise Refusal(401, "send a token as `Authorization: Bearer` or `X-API-Key`; `dsec env` prints one")
    return await request.config_dict[CALLERS].take(request, token)


def hold(request: web.Request, task: asyncio.Task[None]) -> None:
    """Keep the request's client open until `task` ends."""
    caller = request[_CALLER]
    caller.requests += 1
    task.add_done_callback(lambda _: caller.leave())


@web.middleware
async def release(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    finally:
        if caller := request.get(_CALLER):
            caller.leave()
