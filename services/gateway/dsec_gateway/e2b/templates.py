"""Templates and snapshots are the project's images. `base` is the built-in image `e2b-base`."""

import contextlib
import uuid

from aiohttp import web
from pydantic import AliasChoices, Field

from dsec import AsyncClient, NotFound
from dsec_gateway import bodies
from dsec_gateway.callers import client_of
from dsec_gateway.e2b import boxes
from dsec_gateway.e2b.lacking import lacking
from dsec_gateway.e2b.messages import Body, Page, moment, query
from dsec_gateway.e2b.rpc import Json
from dsec_gateway.names import image_name
from dsec_schemas import wire
from dsec_schemas.fields import new_id
from dsec_schemas.images import ImageConfig, ImageInfo, Tag

BASE, BASE_IMAGE = "base", "e2b-base"
_SNAPSHOT = "snapshot-"

routes = web.RouteTableDef()


class Named(wire.Model):
    name: Tag


class Snapshot(Body):
    name: str | None = None
    memory: bool | None = None


class Snapshots(Page):
    sandbox: str = Field("", alias="sandboxID")
    name: str | None = None


class Tags(Body):
    target: str = Field(validation_alias=AliasChoices("target", "name"))
    tags: list[str] = Field(max_length=64)


def tag_of(given: str) -> str:
    """As `name:tag`, or an error if no image can be called that."""
    return wire.build(Named, name=image_of(given)).name


def repository(name: str) -> str:
    return name.partition(":")[0]


def image_of(template: str) -> str:
    name = image_name(template)
    return BASE_IMAGE if name.removesuffix(":latest") in (BASE, "e2bdev/base") else name


async def config(client: AsyncClient, image: str) -> ImageConfig:
    """Empty if the image is missing: the cluster makes some on first use, and refuses the rest."""
    with contextlib.suppress(NotFound):
        return (await client.images.get(image)).config
    return ImageConfig()


def _build_id(image: ImageInfo) -> str:
    return str(uuid.UUID(image.digest[:32]))


async def _tagged(client: AsyncClient, name: str) -> list[ImageInfo]:
    """The image with this tag, or without a tag all of this name."""
    name = image_name(name)
    if found := [image for image in await client.images.list() if name in (image.name, repository(image.name))]:
        return found
    raise NotFound(f"the project has no template {name[:200]!r}")


def _snapshot(name: str, names: list[str]) -> Json:
    return {"snapshotID": name, "names": names}


def _aliases(snapshot: ImageInfo, images: list[ImageInfo]) -> list[str]:
    return [it.name for it in images if it.digest == snapshot.digest and not it.name.startswith(_SNAPSHOT)]


@routes.post("/sandboxes/{id}/snapshots")
async def snapshot(request: web.Request) -> web.Response:
    client, body = await client_of(request), await bodies.parse(request, Snapshot)
    if body.memory:
        raise lacking("snapshots of a container's memory; a snapshot holds its files")
    names = [tag_of(body.name)] if body.name else []
    sandbox = (await boxes.find(client, request.match_info["id"])).sandbox
    image = await sandbox.snapshot(f"{_SNAPSHOT}{sandbox.id}-{new_id()}")
    for name in names:
        await client.images.tag(image.name, name)
    return bodies.reply(_snapshot(image.name, names), 201)


@routes.get("/snapshots")
async def snapshots(request: web.Request) -> web.Response:
    client, wanted = await client_of(request), query(request, Snapshots)
    images = await client.images.list()
    prefix = f"{_SNAPSHOT}{wanted.sandbox}-" if wanted.sandbox else _SNAPSHOT
    digests = {
        image.digest for image in images if not wanted.name or wanted.name in (image.name, repository(image.name))
    }
    page, headers = wanted.of({it.name: it for it in images if it.name.startswith(prefix) and it.digest in digests})
    return bodies.reply([_snapshot(image.name, _aliases(image, images)) for image in page], headers=headers)


@routes.get("/templates/aliases/{name}")
async def exists(request: web.Request) -> web.Response:
    client, name = await client_of(request), image_name(request.match_info["name"])
    if name != BASE:
        await _tagged(client, name)
    return bodies.reply({"templateID": repository(name), "public": False})


@routes.post("/templates/tags")
async def add_tags(request: web.Request) -> web.Response:
    client, body = await client_of(request), await bodies.parse(request, Tags)
    image = await client.images.get(target := tag_of(body.target))
    for name in [tag_of(f"{repository(target)}:{tag}") for tag in body.tags]:
        await client.images.tag(target, name)
    return bodies.reply({"tags": body.tags, "buildID": _build_id(image)}, 201)


@routes.delete("/templates/tags")
async def remove_tags(request: web.Request) -> web.Response:
    client, body = await client_of(request), await bodies.parse(request, Tags)
    for name in [tag_of(f"{repository(tag_of(body.target))}:{tag}") for tag in body.tags]:
        await client.images.remove(name)
    return web.Response(status=204)


@routes.get("/templates/{name}/tags")
async def tags(request: web.Request) -> web.Response:
    images = await _tagged(await client_of(request), request.match_info["name"])
    return bodies.reply(
        [{"tag": it.name.partition(":")[2], "buildID": _build_id(it), "createdAt": moment(it.created)} for it in images]
    )


@routes.delete("/templates/{name}")
async def remove(request: web.Request) -> web.Response:
    client = await client_of(request)
    for image in await _tagged(client, request.match_info["name"]):
        await client.images.remove(image.name)
    return web.Response(status=204)
