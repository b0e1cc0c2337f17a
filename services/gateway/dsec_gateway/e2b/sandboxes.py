"""The life of a sandbox: create, connect, list, timeout, pause, fork, network and kill."""

import asyncio
import contextlib
import math
import time
import weakref
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from aiohttp import web
from pydantic import Field

from dsec import AsyncClient, AsyncSandbox, Error, InvalidRequest, NotFound, SandboxLost
from dsec_gateway import bodies
from dsec_gateway.callers import client_of, credential
from dsec_gateway.e2b import boxes, startup, templates
from dsec_gateway.e2b.lacking import lacking
from dsec_gateway.e2b.messages import Body, Page, moment, query
from dsec_gateway.e2b.rpc import Json
from dsec_gateway.e2b.rules import Network, rules
from dsec_gateway.errors import Refusal, explain
from dsec_gateway.settings import SETTINGS
from dsec_schemas.fields import MIB
from dsec_schemas.operations import Life
from dsec_schemas.sandboxes import LONGEST, Info

ENVD_VERSION = "0.6.4"
"""The SDKs decide by it which features to use."""
DOMAIN = "dsec.invalid"
"""Ports have no public names. Without a domain, `get_host` would name a host of E2B's."""
LABEL = "dsec.gateway"
"""Marks the sandboxes that were made through this API. Only they are listed."""
REQUEST_LABEL = "dsec.idempotency-key"
LIFETIME, MAX_FORKS = 300, 100

Seconds = Annotated[int, Field(ge=0, le=LONGEST)]
routes = web.RouteTableDef()
_creating = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()


class Create(startup.Size):
    template: str = Field("base", alias="templateID")
    timeout: Seconds = LIFETIME
    auto_pause: bool = False
    auto_pause_memory: bool = True
    paused_retention_seconds: Seconds | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    network: Network | None = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None


class Timeout(Body):
    timeout: Seconds


class Resume(startup.Size):
    timeout: Seconds = LIFETIME
    memory: bool = True


class Fork(Body):
    timeout: Seconds = LIFETIME
    count: int = Field(1, ge=1, le=MAX_FORKS)


class Filter(Page):
    metadata: str = ""
    state: str = Field("running,paused", pattern=r"^(running|paused)(,(running|paused))*$")
    order: Literal["asc", "desc"] = "desc"
    started_after: datetime | None = None
    template: str | None = None


def _summary(info: Info) -> Json:
    template = templates.BASE if info.image == templates.BASE_IMAGE else info.image
    return {
        "sandboxID": info.id,
        "templateID": template,
        "alias": template,
        "clientID": "dsec",
        "envdVersion": ENVD_VERSION,
        "domain": DOMAIN,
        "cpuCount": math.ceil(info.limits.cpu),
        "memoryMB": info.limits.memory // MIB,
    }


def _handle(request: web.Request, info: Info) -> Json:
    """The SDKs show `envd` only the access token, and the gateway has no rights but the caller's."""
    return _summary(info) | {"envdAccessToken": credential(request)}


def _detail(info: Info, life: Life) -> Json:
    return _summary(info) | {
        "state": "paused" if life.paused else "running",
        "startedAt": moment(info.started_at or info.created_at),
        "endAt": moment(life.until or time.time() + LONGEST),
        "diskSizeMB": info.limits.disk // MIB,
        "metadata": {key: value for key, value in info.labels.items() if key not in (LABEL, REQUEST_LABEL)},
        "lifecycle": {"autoResume": True, "onTimeout": "pause" if life.then == "pause" else "kill"},
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


async def _named(request: web.Request) -> tuple[AsyncClient, AsyncSandbox]:
    client = await client_of(request)
    try:
        return client, (await boxes.find(client, request.match_info["id"])).sandbox
    except InvalidRequest:
        raise NotFound("no sandbox has such an id") from None


async def _begin(client: AsyncClient, sandbox: AsyncSandbox, seconds: int, then: Literal["stop", "pause"]) -> Info:
    """Make a new sandbox ready for its caller, or leave nothing of it."""
    try:
        info, _ = await asyncio.gather(client.info(sandbox.id), sandbox.lifetime(seconds, then=then))
        if await startup.start(boxes.remember(client, sandbox, info), boxes.config_of(info)):
            await sandbox.lifetime(seconds)
    except BaseException:
        with contextlib.suppress(Error):
            await sandbox.stop()
        raise
    return info


def _keep_memory(wanted: bool) -> None:
    if not wanted:
        raise lacking("pause that drops the memory: a paused sandbox keeps its processes")


@routes.post("/sandboxes")
@routes.post("/v2/sandboxes")
async def create(request: web.Request) -> web.Response:
    client, body = await client_of(request), await bodies.parse(request, Create)
    if body.mcp is not None or body.iam or body.volume_mounts:
        raise lacking("MCP gateway, workload identities or volumes")
    _keep_memory(body.auto_pause_memory)
    network = body.network or Network()
    if body.allow_internet_access is not None and network.allow_internet_access is not False:
        network.allow_internet_access = body.allow_internet_access
    image = templates.image_of(body.template)
    options: dict[str, Any] = {
        "network": rules(network, request.config_dict[SETTINGS].network),
        "env": body.env_vars,
        "labels": (body.metadata or {}) | {LABEL: "e2b"},
        "pause_timeout": body.paused_retention_seconds,
        "idle_timeout": max(body.timeout, 60),  # in case the gateway dies before it has set the lifetime
        "over_quota": "raise",
    }
    if image != templates.BASE_IMAGE:
        options |= startup.size_of(await templates.config(client, image)).limits()

    async def make() -> web.Response:
        sandbox = await client.create(image, **options | body.limits())
        info = await _begin(client, sandbox, body.timeout, "pause" if body.auto_pause else "stop")
        return bodies.reply(_handle(request, info), 201)

    if not (key := request.headers.get("Idempotency-Key")):
        return await make()
    async with _creating.setdefault((client.project, key), asyncio.Lock()):
        for earlier in await client.list_info(labels={REQUEST_LABEL: key}):
            if earlier.state in ("running", "paused") and not earlier.parent:
                return bodies.reply(_handle(request, earlier), 201)
        options["labels"][REQUEST_LABEL] = key
        return await make()


@routes.get("/sandboxes")
@routes.get("/v2/sandboxes")
async def list_all(request: web.Request) -> web.Response:
    client, wanted = await client_of(request), query(request, Filter)
    labels = {unquote(key): unquote(value) for key, value in parse_qsl(wanted.metadata, keep_blank_values=True)}
    since = after.replace(tzinfo=after.tzinfo or UTC).timestamp() if (after := wanted.started_after) else 0
    matches = {
        f"{info.created_at:020.6f}-{info.id}": info
        for info in await client.list_info(labels=labels | {LABEL: "e2b"})
        if info.state in wanted.state.split(",")
        and (info.started_at or 0) >= since
        and (not wanted.template or templates.image_of(wanted.template) == info.image)
    }
    page, headers = wanted.of(matches, reverse=wanted.order == "desc")

    async def detail(info: Info) -> Json | None:
        with contextlib.suppress(NotFound, SandboxLost):
            return _detail(info, await (await boxes.find(client, info.id)).sandbox.lifetime())
        return None

    return bodies.reply([item for item in await asyncio.gather(*map(detail, page)) if item], headers=headers)


@routes.get("/sandboxes/{id}")
async def get(request: web.Request) -> web.Response:
    client, sandbox = await _named(request)
    return bodies.reply(_detail(*await asyncio.gather(client.info(sandbox.id), sandbox.lifetime())))


@routes.delete("/sandboxes/{id}")
async def kill(request: web.Request) -> web.Response:
    try:
        client, sandbox = await _named(request)
        boxes.forget(client, sandbox.id)
        await sandbox.lifetime()  # the caller is told if it had ended before
    except SandboxLost as error:
        raise NotFound(str(error)) from None
    await sandbox.stop()
    return web.Response(status=204)


@routes.post("/sandboxes/{id}/timeout")
async def set_timeout(request: web.Request) -> web.Response:
    _, sandbox = await _named(request)
    await sandbox.lifetime((await bodies.parse(request, Timeout)).timeout)
    return web.Response(status=204)


@routes.post("/sandboxes/{id}/pause")
async def pause(request: web.Request) -> web.Response:
    _, sandbox = await _named(request)
    _keep_memory((await bodies.parse(request, Resume)).memory)
    if (await sandbox.lifetime()).paused:
        raise Refusal(409, "the sandbox is already paused")
    await sandbox.pause()
    return web.Response(status=204)


@routes.post("/sandboxes/{id}/resume")
@routes.post("/sandboxes/{id}/connect")
@routes.post("/v2/sandboxes/{id}/connect")
async def connect(request: web.Request) -> web.Response:
    """It never shortens a running sandbox's life, and gives no end to one that the dsec SDK made without."""
    (client, sandbox), body = await _named(request), await bodies.parse(request, Resume)
    _keep_memory(body.memory)
    if body.limits():
        raise lacking("way to resize a sandbox")
    life, info = await asyncio.gather(sandbox.lifetime(), client.info(sandbox.id))
    if life.paused:
        await sandbox.resume()
    if life.left is not None and (life.paused or life.left < body.timeout):
        await sandbox.lifetime(body.timeout)
    return bodies.reply(_handle(request, info), 201 if life.paused or request.path.endswith("/resume") else 200)


@routes.put("/sandboxes/{id}/network")
async def set_network(request: web.Request) -> web.Response:
    _, sandbox = await _named(request)
    await sandbox.set_network(rules(await bodies.parse(request, Network), request.config_dict[SETTINGS].network))
    return web.Response(status=204)


@routes.post("/sandboxes/{id}/fork")
async def fork(request: web.Request) -> web.Response:
    """Processes are not copied, so it refuses a sandbox that has any, unless its template starts them anew."""
    (client, sandbox), body = await _named(request), await bodies.parse(request, Fork)
    life, info = await asyncio.gather(sandbox.lifetime(), client.info(sandbox.id))

    async def outcome(child: AsyncSandbox) -> Json:
        try:
            return {"sandbox": _handle(request, await _begin(client, child, body.timeout, life.then))}
        except Error as error:
            return {"error": dict(zip(("code", "message"), explain(error), strict=True))}

    children = await sandbox.fork(body.count, drop_processes=startup.START in boxes.config_of(info).env)
    return bodies.reply(await asyncio.gather(*map(outcome, children)), 201)
