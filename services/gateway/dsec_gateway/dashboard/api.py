"""What the page asks for. A GET only looks; the caller's own client decides what it may see."""

import asyncio
from typing import Any, TypeVar

from aiohttp import web
from pydantic import Field

from dsec.overview import AsyncOnlooker, AsyncSight
from dsec_gateway import bodies
from dsec_gateway.callers import client_of
from dsec_gateway.dashboard import charts, diagnosis, steps
from dsec_gateway.dashboard.page import HEADERS
from dsec_gateway.errors import Refusal
from dsec_schemas import wire
from dsec_schemas.overview import AskMembers, AskOverview

routes = web.RouteTableDef()
M = TypeVar("M", bound=wire.Model)

API = "/dashboard/api"
SANDBOX = API + "/sandboxes/{id}"
ACTION = "{action:pause|resume|stop}"
MAX_MOMENTS = 500


class Page(wire.Model):
    after: int = Field(0, ge=0, lt=2**63)


def _reply(value: Any) -> web.Response:
    return bodies.reply(value.model_dump() if isinstance(value, wire.Model) else value, headers=HEADERS)


def _query(request: web.Request, model: type[M], *lists: str) -> M:
    fields = {name: request.query.getall(name) if name in lists else request.query[name] for name in request.query}
    return wire.build(model, **fields)


async def _look(request: web.Request) -> AsyncOnlooker:
    return (await client_of(request)).look


async def _sight(request: web.Request) -> AsyncSight:
    return await (await _look(request)).at(request.match_info["id"])


@routes.get(API + "/project")
async def project(request: web.Request) -> web.Response:
    return _reply({"name": (await client_of(request)).project})


@routes.get(API + "/overview")
async def overview(request: web.Request) -> web.Response:
    look, ask = await _look(request), _query(request, AskOverview)
    counted = await look.overview(job=ask.job, window=ask.window)
    tables = counted.model_dump(include={"at", "tags", "jobs", "more_jobs", "waiting", "causes", "nodes"})
    return _reply(tables | {"start": charts.start_times(counted), "series": charts.series(counted)})


@routes.get(API + "/diagnosis")
async def why_slow(request: web.Request) -> web.Response:
    look, ask = await _look(request), _query(request, AskOverview)
    return _reply(await diagnosis.examine(look, ask.job or "", ask.window))


@routes.get(API + "/sandboxes")
async def members(request: web.Request) -> web.Response:
    look, ask = await _look(request), _query(request, AskMembers, "tags", "after")
    page = await look.members(**ask.model_dump(exclude={"v"}))
    return _reply(page.model_dump() | {"next": page.next, "at": ask.at})


@routes.get(SANDBOX)
async def info(request: web.Request) -> web.Response:
    found = await (await _sight(request)).info()
    return _reply(found.model_dump(exclude={"root"}))


@routes.get(SANDBOX + "/timeline")
async def timeline(request: web.Request) -> web.Response:
    sight = await _sight(request)
    told, violations = await asyncio.gather(sight.timeline(), sight.violations())
    left_out = max(0, len(told.moments) - MAX_MOMENTS)
    del told.moments[MAX_MOMENTS // 2 : MAX_MOMENTS // 2 + left_out]
    return _reply(told.model_dump() | {"left_out": left_out, "violations": [one._asdict() for one in violations]})


@routes.get(SANDBOX + "/steps")
async def trajectory(request: web.Request) -> web.Response:
    sight = await _sight(request)
    page, following = await sight.steps(_query(request, Page).after)
    return _reply({"items": [await steps.brief(sight, stored) for stored in page], "next": following})


@routes.get(SANDBOX + r"/steps/{index:\d{1,12}}")
async def step(request: web.Request) -> web.Response:
    sight, index = await _sight(request), int(request.match_info["index"])
    page, _ = await sight.steps(_query(request, Page).after)
    if not (stored := next((stored for stored in page if stored[0].index == index), None)):
        raise Refusal(404, f"this page of the trajectory has no step {index}")
    return _reply(await steps.whole(sight, stored))


@routes.get(SANDBOX + "/changes")
async def changes(request: web.Request) -> web.Response:
    return _reply(await (await _sight(request)).changes())


@routes.post(f"{SANDBOX}/{ACTION}")
async def act_on_sandbox(request: web.Request) -> web.Response:
    sandbox = await (await client_of(request)).attach(request.match_info["id"])
    await getattr(sandbox, request.match_info["action"])()
    return _reply({})


@routes.post(f"{API}/jobs/{{job}}/{ACTION}")
async def act_on_job(request: web.Request) -> web.Response:
    job = (await client_of(request)).job(request.match_info["job"])
    await asyncio.shield(getattr(job, request.match_info["action"])())  # closing the tab must not leave it half done
    return _reply({})
