"""The Connect protocol with JSON, which `envd` speaks: https://connectrpc.com/docs/protocol."""

import asyncio
import contextlib
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson
from aiohttp import web

from dsec import InvalidRequest
from dsec_gateway import bodies
from dsec_gateway.e2b import boxes
from dsec_gateway.errors import Refusal, explain
from dsec_schemas import wire
from dsec_schemas.fields import MIB

MAX_MESSAGE = 16 * MIB
KEEPALIVE = 30.0
"""Seconds. Proxies close a stream that is silent for longer."""

M = TypeVar("M", bound=wire.Model)
Json = dict[str, Any]

_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2
_STREAM_TYPE = "application/connect+json"
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    413: "invalid_argument",
    415: "invalid_argument",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}


class Malformed(Refusal):
    """The request is no call at all, so even a stream answers with an HTTP status."""


@dataclass(frozen=True, slots=True)
class Call:
    request: web.Request
    box: boxes.Box
    user: str | None

    @property
    def timeout(self) -> float | None:
        text = self.request.headers.get("Connect-Timeout-Ms", "0")
        if not (text.isascii() and text.isdigit() and len(text) <= 10):
            raise Malformed(400, "Connect-Timeout-Ms is a number of at most 10 digits")
        return int(text) / 1000 or None

    async def message(self, model: type[M]) -> M:
        if self.request.content_type != _STREAM_TYPE:
            return await bodies.parse(self.request, model, MAX_MESSAGE)
        if (found := await self.next_message(model)) is None:
            raise Malformed(400, "the request has no message")
        return found

    async def next_message(self, model: type[M]) -> M | None:
        content = self.request.content
        if not (first := await content.read(1)):
            return None
        try:
            flags, size = _ENVELOPE.unpack(first + await content.readexactly(_ENVELOPE.size - 1))
            if flags:
                raise Malformed(400, "a message starts with a zero byte and its length, and is not compressed")
            if size > MAX_MESSAGE:
                raise Malformed(413, f"a message has at most {MAX_MESSAGE:,} bytes")
            return wire.decode(model, await content.readexactly(size))
        except asyncio.IncompleteReadError:
            raise Malformed(400, "the request ends in the middle of a message") from None
        except InvalidRequest as error:
            raise Malformed(400, str(error)) from None


@dataclass(frozen=True)
class Streaming:
    answers: Callable[[Call], AsyncGenerator[Json, None]]
    keepalive: Json | None = None


Method = Callable[[Call], Awaitable[Json]] | Streaming


def frame(message: Json, flags: int = 0) -> bytes:
    data = orjson.dumps(message)
    return _ENVELOPE.pack(flags, len(data)) + data


async def _call(request: web.Request, content_type: str) -> Call:
    box = await boxes.addressed(request)
    if request.content_type != content_type:
        raise Malformed(415, f"this call's Content-Type is {content_type}")
    return Call(request, box, boxes.user_of(request))


async def _problem(call: Call | None, error: Exception) -> tuple[int, Json]:
    status, message = explain(await boxes.blame(call.box, error) if call else error)
    return status, {"code": _CODES.get(status, "internal"), "message": message}


async def _unary(request: web.Request, method: Callable[[Call], Awaitable[Json]]) -> web.Response:
    call = None
    try:
        return bodies.reply(await method(call := await _call(request, "application/json")))
    except Exception as error:
        status, problem = await _problem(call, error)
        return bodies.reply(problem, status)


async def _keep_alive(response: web.StreamResponse, message: Json) -> None:
    with contextlib.suppress(ConnectionError):
        while True:
            await asyncio.sleep(KEEPALIVE)
            await response.write(frame(message))


async def _stream(request: web.Request, method: Streaming) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": _STREAM_TYPE})
    call, end = None, {}
    try:
        call = await _call(request, _STREAM_TYPE)
        async with contextlib.AsyncExitStack() as stack:
            async for answer in await stack.enter_async_context(contextlib.aclosing(method.answers(call))):
                if not response.prepared:
                    await response.prepare(request)
                    if method.keepalive:
                        stack.callback(asyncio.create_task(_keep_alive(response, method.keepalive)).cancel)
                await response.write(frame(answer))
    except Exception as error:
        status, problem = await _problem(call, error)
        if not response.prepared and (isinstance(error, Malformed) or (not call and status < 500)):
            return bodies.reply(problem, status)
        if response.prepared and status == boxes.NOT_RUNNING:  # by other words the SDKs know that it had begun
            problem["message"] = problem["message"].partition(": ")[2]
        end = {"error": problem}
    await response.prepare(request)
    await response.write_eof(frame(end, _END_OF_STREAM))
    return response


def routes(service: str, methods: Mapping[str, Method]) -> list[web.RouteDef]:
    def route(name: str, method: Method) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            return await (_stream(request, method) if isinstance(method, Streaming) else _unary(request, method))

        return web.post(f"/{service}/{name}", handle)

    return [route(name, method) for name, method in methods.items()]
