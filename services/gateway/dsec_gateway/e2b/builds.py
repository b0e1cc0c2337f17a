"""Template builds. The gateway that starts one runs it and holds its log; the cluster holds the rest."""

import asyncio
import contextlib
import tempfile
import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import Field

from dsec import AsyncClient, Error, InvalidRequest, PermissionDenied, QuotaExceeded
from dsec_gateway import bodies, callers
from dsec_gateway.e2b import progress, recipes, startup, templates
from dsec_gateway.e2b.messages import Body, moment, query
from dsec_gateway.e2b.rpc import Json
from dsec_gateway.errors import Refusal, explain
from dsec_gateway.settings import SETTINGS
from dsec_schemas.fields import GIB, MIB, new_id
from dsec_schemas.gateway import api_key, token_of
from dsec_schemas.images import Conversion, ImageConfig
from dsec_schemas.wire import CHUNK

MAX_BUILDS = 64
"""For each project, that have not ended."""
MAX_LOG, MAX_UPLOAD = MIB, 10 * GIB
PAGE = 100

routes = web.RouteTableDef()


class Order(startup.Size):
    name: str | None = None
    alias: str | None = None
    tags: list[str] = Field([], max_length=64)


class Progress(Body):
    logs_offset: int = Field(0, ge=0)


@dataclass
class Build:
    client: AsyncClient
    id: str
    record: progress.Record
    task: asyncio.Task[None] | None = None
    log: list[Json] = field(default_factory=list)
    logged: int = 0

    def say(self, text: str) -> None:
        if self.logged < MAX_LOG and text.strip():
            self.logged += len(text) + 100
            message = text.rstrip() + "\n(the rest of the log is left out)" * (self.logged >= MAX_LOG)
            self.log.append({"timestamp": moment(time.time()), "level": "info", "message": message})

    async def _build(self, dockerfile: str, **options: Any) -> None:
        images, (first, *others) = self.client.images, self.record.names
        options |= self.record.size.limits()
        try:
            # With an empty context and no registry, a build reads nothing but the project's own images.
            with tempfile.TemporaryDirectory(prefix="dsec-template-") as directory:
                (path := Path(directory, "Dockerfile")).write_text(dockerfile, encoding="utf-8")
                (context := Path(directory, "context")).mkdir()
                await images.build(context, first, dockerfile=path, pull=False, on_output=self.say, **options)
            for name in others:
                await images.tag(first, name)
            self.record.status = "ready"
        except Exception as error:
            self.record.status, self.record.failure = "error", explain(error)[1]

    async def run(self, dockerfile: str, **options: Any) -> None:
        work, ended = asyncio.create_task(self._build(dockerfile, **options)), False
        while not ended:
            ended = bool((await asyncio.wait([work], timeout=progress.BEAT))[0])
            with contextlib.suppress(Error):  # a record that is not saved for long counts as failed
                await progress.save(self.client, self.id, self.record)
        await asyncio.sleep(progress.KEPT)
        _builds.pop((self.client.project, self.id), None)
        with contextlib.suppress(Error):
            await progress.remove(self.client, self.id)


_builds: dict[tuple[str, str], Build] = {}
"""By project and id, those that this gateway has started."""


async def _named(request: web.Request) -> tuple[AsyncClient, str, progress.Record]:
    client, build_id = await callers.client_of(request), request.match_info["build"]
    return client, build_id, await progress.load(client, build_id)


@routes.post("/v3/templates")
async def order(request: web.Request) -> web.Response:
    client, body = await callers.client_of(request), await bodies.parse(request, Order)
    if client.role == "run":
        raise PermissionDenied("a template build needs a token with the role `build`")
    given = body.name or body.alias or ""
    template = templates.repository(name := templates.tag_of(given))
    names = [name] * (":" in given or not body.tags) + [templates.tag_of(f"{template}:{tag}") for tag in body.tags]
    if await progress.sweep(client) >= MAX_BUILDS:
        raise QuotaExceeded(f"a project has at most {MAX_BUILDS} template builds under way")
    size = startup.Size(cpu_count=body.cpu_count, memoryMB=body.memory_mb)
    await progress.save(client, build_id := str(uuid.uuid4()), progress.Record(names=names, size=size))
    tags = [name.partition(":")[2] for name in names]
    answer = {"templateID": template, "buildID": build_id, "public": False, "tags": tags}
    return bodies.reply(answer | {"names": [template], "aliases": [template]}, 202)


@routes.get(f"/templates/{{name}}/files/{{hash:{recipes.HASH}}}")
async def upload_link(request: web.Request) -> web.Response:
    client, digest = await callers.client_of(request), request.match_info["hash"]
    present = await client.images.first_use.find(f"{recipes.UPLOADS}:{digest}")
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    key = api_key(token_of(callers.credential(request)))  # the SDKs send no header with the upload
    return bodies.reply({"present": bool(present), "url": f"{scheme}://{request.host}/t/{key}/uploads/{digest}"}, 201)


@routes.put(f"/t/{{token}}/uploads/{{hash:{recipes.HASH}}}")
async def upload(request: web.Request) -> web.Response:
    """The tar goes straight to the cluster's confined builder. The gateway never opens it."""
    layers, holder = (await callers.client_of(request)).images.layers, new_id()

    async def pieces() -> AsyncGenerator[bytes, None]:
        size = 0
        async for piece in request.content.iter_chunked(CHUNK):
            if max(size := size + len(piece), request.content_length or 0) > MAX_UPLOAD:
                raise Refusal(413, f"the files of one COPY have at most {MAX_UPLOAD:,} bytes")
            yield piece

    layer = await layers.upload(holder, pieces(), Conversion(at=recipes.UPLOADED_AT, whiteouts=False))
    await layers.put(holder, f"{recipes.UPLOADS}:{request.match_info['hash']}", [layer.digest], ImageConfig())
    return web.Response()


@routes.post("/v2/templates/{name}/builds/{build}")
async def start(request: web.Request) -> web.Response:
    (client, build_id, record), recipe = await _named(request), await bodies.parse(request, recipes.Recipe)
    if record.status != "waiting":
        raise InvalidRequest(record.failure or "the build has already started")
    try:
        origin = await templates.config(client, recipe.origin)
        variables = startup.variables(record.size, recipe.start_cmd, recipe.ready_cmd)
        dockerfile = recipes.dockerfile(recipe, origin.user, variables)
    except (InvalidRequest, Refusal):
        await progress.remove(client, build_id)  # or it would count as under way for an hour
        raise
    record.status = "building"
    await progress.save(client, build_id, record)
    build = _builds.setdefault((client.project, build_id), Build(client, build_id, record))
    if not build.task:
        cache = not (recipe.force or any(step.force for step in recipe.steps))
        network = request.config_dict[SETTINGS].network
        build.task = asyncio.create_task(build.run(dockerfile, cache=cache, network=network))
        callers.hold(request, build.task)
    return web.Response(status=202)


@routes.get("/templates/{name}/builds/{build}/status")
async def status(request: web.Request) -> web.Response:
    (client, build_id, record), offset = await _named(request), query(request, Progress).logs_offset
    entries = build.log[offset : offset + PAGE] if (build := _builds.get((client.project, build_id))) else []
    answer = {"templateID": request.match_info["name"], "buildID": build_id, "status": record.status}
    logs = {"logEntries": entries, "logs": [entry["message"] for entry in entries]}
    return bodies.reply(answer | logs | ({"reason": {"message": record.failure}} if record.failure else {}))
