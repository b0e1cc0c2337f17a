"""Template builds. A build's progress is all that a gateway holds; the cluster keeps its steps and its result."""

import asyncio
import tempfile
import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import Field

from dsec import AsyncClient, InvalidRequest, NotFound, PermissionDenied, QuotaExceeded
from dsec_gateway import bodies, callers
from dsec_gateway.e2b import recipes, startup, templates
from dsec_gateway.e2b.messages import Body, moment, query
from dsec_gateway.e2b.rpc import Json
from dsec_gateway.errors import Refusal, explain
from dsec_gateway.settings import SETTINGS
from dsec_schemas.fields import GIB, MIB, new_id
from dsec_schemas.gateway import api_key, token_of
from dsec_schemas.images import Conversion, ImageConfig
from dsec_schemas.wire import CHUNK

MAX_BUILDS = 64
"""For each project, that have not ended. As many ended ones are remembered."""
MAX_LOG, MAX_UPLOAD = MIB, 10 * GIB
START_WITHIN, PAGE = 3600.0, 100

routes = web.RouteTableDef()


class Order(startup.Size):
    name: str | None = None
    alias: str | None = None
    tags: list[str] = Field([], max_length=64)


class Progress(Body):
    logs_offset: int = Field(0, ge=0)


@dataclass
class Build:
    order: Order
    names: list[str]
    asked: float = field(default_factory=time.monotonic)
    task: asyncio.Task[None] | None = None
    failure: str | None = None
    log: list[Json] = field(default_factory=list)
    logged: int = 0

    @property
    def status(self) -> str:
        if not self.task:
            return "waiting"
        return "building" if not self.task.done() else "error" if self.failure else "ready"

    @property
    def over(self) -> bool:
        return self.task.done() if self.task else time.monotonic() - self.asked > START_WITHIN

    def say(self, text: str) -> None:
        if self.logged < MAX_LOG and text.strip():
            self.logged += len(text) + 100
            message = text.rstrip() + "\n(the rest of the log is left out)" * (self.logged >= MAX_LOG)
            self.log.append({"timestamp": moment(time.time()), "level": "info", "message": message})

    async def run(self, client: AsyncClient, dockerfile: str, cache: bool, network: list[str]) -> None:
        first, *others = self.names
        try:
            options: dict[str, Any] = self.order.limits() | {"cache": cache, "network": network, "on_output": self.say}
            # With an empty context and no registry, a build reads nothing but the project's own images.
            with tempfile.TemporaryDirectory(prefix="dsec-template-") as directory:
                (path := Path(directory, "Dockerfile")).write_text(dockerfile, encoding="utf-8")
                (context := Path(directory, "context")).mkdir()
                await client.images.build(context, first, dockerfile=path, pull=False, **options)
            for name in others:
                await client.images.tag(first, name)
        except Exception as error:
            self.failure = explain(error)[1]


_builds: dict[str, dict[str, Build]] = {}
"""By project and id."""


async def _named(request: web.Request) -> tuple[AsyncClient, Build]:
    client = await callers.client_of(request)
    if not (build := _builds.get(client.project, {}).get(request.match_info["build"])):
        raise NotFound("this gateway does not know the build; build again, and finished steps come from the cache")
    return client, build


@routes.post("/v3/templates")
async def order(request: web.Request) -> web.Response:
    client, body = await callers.client_of(request), await bodies.parse(request, Order)
    if client.role == "run":
        raise PermissionDenied("a template build needs a token with the role `build`")
    given = body.name or body.alias or ""
    template = templates.repository(name := templates.tag_of(given))
    names = [name] * (":" in given or not body.tags) + [templates.tag_of(f"{template}:{tag}") for tag in body.tags]
    builds = _builds.setdefault(client.project, {})
    for old in [key for key, build in builds.items() if build.over][:-MAX_BUILDS]:
        del builds[old]
    if sum(not build.over for build in builds.values()) >= MAX_BUILDS:
        raise QuotaExceeded(f"a project has at most {MAX_BUILDS} template builds under way on one gateway")
    builds[build_id := str(uuid.uuid4())] = Build(body, names)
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
    (client, build), recipe = await _named(request), await bodies.parse(request, recipes.Recipe)
    origin = await templates.config(client, recipe.origin)
    variables = startup.variables(build.order, recipe.start_cmd, recipe.ready_cmd)
    dockerfile = recipes.dockerfile(recipe, origin.user, variables)
    if build.task:
        raise InvalidRequest("the build has already started")
    cache = not (recipe.force or any(step.force for step in recipe.steps))
    build.task = asyncio.create_task(build.run(client, dockerfile, cache, request.config_dict[SETTINGS].network))
    callers.hold(request, build.task)
    return web.Response(status=202)


@routes.get("/templates/{name}/builds/{build}/status")
async def status(request: web.Request) -> web.Response:
    (_, build), offset = await _named(request), query(request, Progress).logs_offset
    entries = build.log[offset : offset + PAGE]
    answer = {"templateID": request.match_info["name"], "buildID": request.match_info["build"], "status": build.status}
    logs = {"logEntries": entries, "logs": [entry["message"] for entry in entries]}
    return bodies.reply(answer | logs | ({"reason": {"message": build.failure}} if build.failure else {}))
