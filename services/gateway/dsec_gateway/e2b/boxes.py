"""Finding the sandbox that a request is about. Handles are only a cache: any gateway can answer for any sandbox."""

import base64
import contextlib
from collections import OrderedDict
from dataclasses import dataclass

from aiohttp import web

from dsec import AsyncClient, AsyncSandbox, FileNotFound, InvalidRequest, NotFound, SandboxLost
from dsec_gateway.callers import client_of
from dsec_gateway.errors import Refusal
from dsec_schemas.images import ImageConfig
from dsec_schemas.sandboxes import Info

MAX_HANDLES = 8192
NOT_RUNNING = 502


@dataclass(frozen=True, slots=True)
class Box:
    sandbox: AsyncSandbox
    directory: str
    """Where a command starts."""


_handles: OrderedDict[tuple[AsyncClient, str], Box] = OrderedDict()


def config_of(info: Info) -> ImageConfig:
    return info.root.config if info.root else ImageConfig()


def remember(client: AsyncClient, sandbox: AsyncSandbox, info: Info) -> Box:
    box = _handles[client, sandbox.id] = Box(sandbox, config_of(info).workdir or "~")
    if len(_handles) > MAX_HANDLES:
        _handles.popitem(last=False)
    return box


def forget(client: AsyncClient, sandbox_id: str) -> None:
    _handles.pop((client, sandbox_id), None)


async def find(client: AsyncClient, sandbox_id: str) -> Box:
    if box := _handles.get((client, sandbox_id)):
        _handles.move_to_end((client, sandbox_id))
        return box
    return remember(client, await client.attach(sandbox_id), await client.info(sandbox_id))


def not_running(cause: object) -> Refusal:
    """E2B's SDKs know it by its status and these words."""
    return Refusal(NOT_RUNNING, f"the sandbox was not found: {cause}")


async def addressed(request: web.Request) -> Box:
    """For a request to `envd`."""
    client = await client_of(request)
    if not (sandbox_id := request.headers.get("E2b-Sandbox-Id")):
        raise InvalidRequest("name the sandbox in the header E2b-Sandbox-Id")
    try:
        return await find(client, sandbox_id)
    except (NotFound, SandboxLost) as error:
        raise not_running(error) from None


async def blame(box: Box, error: Exception) -> Exception:
    """The error to report: a missing process is one thing, and a missing sandbox another."""
    if isinstance(error, NotFound | SandboxLost) and not isinstance(error, FileNotFound):
        try:
            await box.sandbox.lifetime()
        except (NotFound, SandboxLost) as end:
            return not_running(end)
    return error


def user_of(request: web.Request) -> str | None:
    """The Unix user, which is no credential."""
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return request.query.get("username") or None
    with contextlib.suppress(ValueError):
        return base64.b64decode(encoded, validate=True).decode().partition(":")[0] or None
    raise InvalidRequest("the header Authorization holds no user name in base64")


def from_home(path: str) -> str:
    """E2B reads a relative path from the user's home."""
    return path if path.startswith(("/", "~/")) or path == "~" else f"~/{path}"
