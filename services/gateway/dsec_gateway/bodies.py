"""JSON in and out."""

import base64
import codecs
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


async def parse(request: web.Request, model: type[B], limit: int = MAX_JSON) -> B:
    return wire.decode(model, (await read(request, limit)).removeprefix(codecs.BOM_UTF8))


def reply(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(value), status=status, headers=headers, content_type="application/json")
