"""`envd`'s plain HTTP: a file's content, of any size, in and out; and whether the sandbox runs."""

import contextlib
import email.message
import posixpath
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterator

from aiohttp import BodyPartReader, web

from dsec import InvalidRequest, QuotaExceeded
from dsec_gateway import bodies
from dsec_gateway.e2b import boxes, files
from dsec_gateway.e2b.lacking import lacking
from dsec_gateway.e2b.rpc import Json
from dsec_gateway.errors import Refusal
from dsec_schemas.wire import CHUNK

_METADATA_HEADER = "x-metadata-"
_NO_SPACE = 507

routes = web.RouteTableDef()


@contextlib.asynccontextmanager
async def _box(request: web.Request) -> AsyncIterator[boxes.Box]:
    if "signature" in request.query:
        expiry = request.query.get("signature_expiration", "")[:20]
        if expiry.isdecimal() and int(expiry) < time.time():
            raise Refusal(401, "signature is already expired")
        raise lacking("signed URLs, which name neither a sandbox nor a token; use files.read and files.write")
    box = await boxes.addressed(request)
    try:
        yield box
    except QuotaExceeded as error:
        raise Refusal(_NO_SPACE, str(error)) from None
    except Exception as error:
        raise await boxes.blame(box, error) from None


def _path(given: str | None) -> str:
    if not given:
        raise InvalidRequest("name the file, in the parameter `path` or as the part's filename")
    return boxes.from_home(given)


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    async with _box(request) as box:
        if (await box.sandbox.lifetime()).paused:
            raise boxes.not_running("it is paused")
    return web.Response(status=204)


@routes.get("/files", allow_head=False)
async def download(request: web.Request) -> web.StreamResponse:
    headers = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
    async with _box(request) as box:
        content = box.sandbox.files.stream(_path(request.query.get("path")), user=boxes.user_of(request))
        async with contextlib.aclosing(content) as blocks:
            first, second = await anext(blocks, b""), await anext(blocks, b"")
            if not second:
                return web.Response(body=first, headers=headers)
            response = web.StreamResponse(headers=headers)
            await response.prepare(request)
            await response.write(first + second)
            async for block in blocks:
                await response.write(block)
            return response


async def _write(request: web.Request, box: boxes.Box, path: str, blocks: AsyncIterable[bytes]) -> Json:
    """An upload replaces the file's metadata too."""
    user, inside = boxes.user_of(request), box.sandbox.files
    headers = ((name.lower(), value) for name, value in request.headers.items())
    wanted = {name.removeprefix(_METADATA_HEADER): text for name, text in headers if name.startswith(_METADATA_HEADER)}
    await inside.write_from(path, blocks, user=user)
    details = await inside.describe(path, user=user)
    if wanted != (present := files.metadata(details)):
        await inside.set_attributes(
            path, {files.METADATA + key: wanted.get(key) for key in present | wanted}, user=user
        )
    written = {"name": posixpath.basename(details.path), "type": "file", "path": details.path}
    return written | ({"metadata": wanted} if wanted else {})


@contextlib.contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (ValueError, AssertionError, RuntimeError) as error:  # how aiohttp refuses a form
        raise InvalidRequest(f"the multipart body is malformed: {error}") from None


def _filename(part: BodyPartReader) -> str | None:
    """aiohttp's own drops the slash that makes a path absolute."""
    message = email.message.Message()
    message["Content-Disposition"] = part.headers.get("Content-Disposition", "")
    return message.get_filename()


async def _content(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await part.read_chunk(CHUNK)


@routes.post("/files")
async def upload(request: web.Request) -> web.Response:
    path = request.query.get("path")
    async with _box(request) as box:
        if request.content_type == "application/octet-stream":
            blocks = request.content.iter_chunked(CHUNK)  # aiohttp then reads this far ahead while one is sent on
            return bodies.reply([await _write(request, box, _path(path), blocks)])
        if request.content_type != "multipart/form-data":
            raise Refusal(415, "a file is sent as application/octet-stream or multipart/form-data")
        written = []
        with _well_formed():
            async for part in await request.multipart():
                if isinstance(part, BodyPartReader) and part.name == "file":
                    written.append(await _write(request, box, _path(path or _filename(part)), _content(part)))
        if not written:
            raise InvalidRequest("the form has no part named `file`")
        return bodies.reply(written)
