"""JSON in and out."""

import asyncio
import base64
import codecs
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeVar

import orjson
from aiohttp import web
from pydantic import BeforeValidator, ConfigDict

from dsec_schemas import wire
from dsec_schemas.fields import MIB

MAX_JSON = MIB
B = TypeVar("B", bound=wire.Model)


def _from_base64(text: object) -> bytes:
    """In either alphabet, with or without padding and line breaks."""
    if not isinstance(text, str):
        raise ValueError("expected text in base64")
    digits = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError:
        raise ValueError("this is not base64") from None


Base64 = Annotated[bytes, BeforeValidator(_from_base64)]


class Body(wire.Model):
    """What another project's client sends. Its next version may send more."""

    model_config = ConfigDict(extra="ignore", hide_input_in_errors=True)


async def read(request: web.Request, limit: int = MAX_JSON) -> bytes:
    """The limit holds after decompression."""
    parts, size = list[bytes](), 0
    while max(size, request.content_length or 0) <= limit:
        if not (part := await request.content.readany()):
            return b"".join(parts)
        parts.append(part)
        size += len(part)
    raise web.HTTPRequestEntityTooLarge(limit, size, text=f"this request's body has at most {limit:,} bytes")


def _decode(model: type[B], data: bytes) -> B:
    return wire.decode(model, data.removeprefix(codecs.BOM_UTF8))


async def parse(request: web.Request, model: type[B], limit: int = MAX_JSON) -> B:
    return _decode(model, await read(request, limit))


class Allowance:
    """Bounds the bytes of the bodies in use. A request past it waits, and its body stays in the network."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    def _give_back(self, size: int) -> None:
        self._free += size
        self._freed.set()

    @contextlib.asynccontextmanager
    async def parse(self, request: web.Request, model: type[B], limit: int) -> AsyncIterator[B]:
        known = None if "Content-Encoding" in request.headers else request.content_length
        share = limit if known is None else min(known, limit)
        async with self._turn:
            while self._free < share:
                self._freed.clear()
                await self._freed.wait()
            self._free -= share
        try:
            data = await read(request, limit)
            self._give_back(share - len(data))
            share = len(data)
            body = _decode(model, data)
            del data
            yield body
        finally:
            self._give_back(share)


def reply(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(value), status=status, headers=headers, content_type="application/json")
