"""The requests that imagefs answers. The project always comes from the subject."""

import functools
import platform
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from nats.aio.client import Client
from nats.aio.msg import Msg

from dsec_common.bus import Reply, serve
from dsec_common.service import background
from dsec_imagefs import events
from dsec_imagefs.chores import Chores, Fetch, Running
from dsec_imagefs.fetcher import Fetcher
from dsec_imagefs.first_use import FirstUse
from dsec_imagefs.library import Library
from dsec_imagefs.log import Log
from dsec_imagefs.mounts import Mounts
from dsec_imagefs.resolver import Resolver
from dsec_imagefs.transfers import Download, S, Sessions, Upload
from dsec_schemas import images, subjects, wire
from dsec_schemas.errors import InvalidRequest, NotFound
from dsec_schemas.fields import new_id
from dsec_schemas.wire import Empty

Handler = Callable[[str, bytes], Awaitable[Reply]]


@dataclass
class Api:
    node: str
    log: Log
    fetcher: Fetcher
    library: Library
    resolver: Resolver
    mounts: Mounts
    chores: Chores
    first_use: FirstUse
    overflow: bool
    """Its store may be a partial copy of the cluster's, so it serves its own node alone, and stores nothing."""
    sessions: Sessions = field(default_factory=Sessions)

    async def listen(self, bus: Client) -> None:
        async def route(subject: str, handler: Handler, queue: str = "") -> None:
            def handle(message: Msg) -> Awaitable[Reply]:
                return handler(subjects.owner(subjects.project_of(message.subject)), message.data)

            await serve(bus, subject, handle, queue)

        any_node: dict[str, Handler] = {
            "resolve": self.resolver.resolve,
            "get": self.get,
            "list": self.list,
            "remove": self.remove,
            "put": self.put,
            "find": self.find,
            "step": self.step,
            "claim": self.claim,
            "worker": self.worker,
        }
        this_node: dict[str, Handler] = {
            "begin": self.begin,
            "write": self.write,
            "finish": self.finish,
            "export": self.export,
            "read": self.read,
            "abort": self.abort,
            "prefetch": self.prefetch,
            "gc": self.gc,
        }
        if not self.overflow:
            for verb, handler in any_node.items():
                await route(subjects.images("*", verb), handler, "imagefs")
            for verb, handler in this_node.items():
                await route(subjects.images("*", f"{self.node}.{verb}"), handler)
            await route(subjects.node_images(self.node, "prefetch"), self.prefetch_here)
        await route(subjects.node_images(self.node, "mount"), self.mount)
        await route(subjects.node_images(self.node, "reach"), self.reach)
        background(self.sessions.expire(), vital=True)

    async def mount(self, _: str, payload: bytes) -> Reply:
        await self.mounts.mount(wire.decode(images.Mount, payload).layers)
        return Empty()

    async def reach(self, _: str, payload: bytes) -> Reply:
        await self.chores.require_reach(wire.decode(images.Mount, payload).layers)
        return Empty()

    async def get(self, project: str, payload: bytes) -> Reply:
        reference = wire.decode(images.ImageRequest, payload).image
        catalog = await self.log.current()
        if image := catalog.lookup(project, reference):
            return catalog.info(reference if "@" in reference else images.full_tag(reference), image)
        raise catalog.missing(project, reference)

    async def list(self, project: str, payload: bytes) -> Reply:
        after = wire.decode(images.ListImages, payload).after
        catalog = await self.log.current()
        tags = catalog.projects[subjects.SYSTEM].tags | catalog.projects[project].tags
        page, size = images.ImageList(images=[], more=False), 0
        for name in sorted(name for name in tags if name > after):
            if size > wire.MAX_MESSAGE // 3:
                page.more = True
                break
            page.images.append(catalog.info(name, tags[name]))
            size += len(wire.encode(page.images[-1]))
        return page

    async def remove(self, project: str, payload: bytes) -> Reply:
        request = wire.decode(images.ImageRequest, payload)
        name = images.full_tag(request.image)
        try:
            await self.log.append(project, events.Untagged(id=f"remove {request.id or new_id()}", name=name))
        except NotFound:
            if name in self.log.catalog.projects[subjects.SYSTEM].tags:
                raise InvalidRequest(f"the image {name} is built in, and cannot be removed") from None
            if "@" in request.image and self.log.catalog.lookup(project, request.image):
                raise InvalidRequest("remove an image by its tags; gc then drops what no tag needs") from None
            raise
        return Empty()

    async def put(self, project: str, payload: bytes) -> Reply:
        request = wire.decode(images.PutImage, payload)
        return await self.library.put(project, request.holder, request.name, request.layers, request.config)

    async def find(self, project: str, payload: bytes) -> Reply:
        request = wire.decode(images.FindLayer, payload)
        return images.Converted(layer=await self.library.find(project, request.holder, request.source))

    async def step(self, project: str, payload: bytes) -> Reply:
        return images.Converted(layer=await self.library.step(project, wire.decode(images.Step, payload)))

    async def claim(self, project: str, payload: bytes) -> Reply:
        return images.Granted(granted=await self.first_use.claim(project, wire.decode(images.Claim, payload)))

    async def worker(self, project: str, payload: bytes) -> Reply:
        return images.Worker(node=self.node, machine=platform.machine())

    async def begin(self, project: str, payload: bytes) -> Reply:
        request = wire.decode(images.BeginUpload, payload)
        return await self._session(project, request.id, Upload, lambda: Upload(self.library, project, request)).begin()

    async def write(self, project: str, payload: bytes) -> Reply:
        request, data = wire.decode_with_data(images.Transfer, payload)
        await self.sessions.get(project, request.id, Upload).write(request.offset, data)
        return Empty()

    async def finish(self, project: str, payload: bytes) -> Reply:
        return await self.sessions.get(project, wire.decode(images.Transfer, payload).id, Upload).finish()

    async def export(self, project: str, payload: bytes) -> Reply:
        request = wire.decode(images.BeginDownload, payload)
        if not (await self.log.current()).owns(project, request.layer):
            raise NotFound(f"no layer {request.layer}")
        self._session(project, request.id, Download, lambda: Download(self.fetcher, request.layer))
        return Empty()

    async def read(self, project: str, payload: bytes) -> Reply:
        request = wire.decode(images.Transfer, payload)
        return await self.sessions.get(project, request.id, Download).read(request.offset)

    async def abort(self, project: str, payload: bytes) -> Reply:
        self.sessions.close(project, wire.decode(images.Transfer, payload).id)
        return Empty()

    async def prefetch(self, project: str, payload: bytes) -> Reply:
        request = wire.decode(images.Chore, payload)
        if request.image is None:
            raise InvalidRequest("image: name the image to prefetch")
        work = functools.partial(self.chores.prefetch_everywhere, project, request.image)
        return await self._session(project, request.id, Running, lambda: Running(work)).poll()

    async def prefetch_here(self, project: str, payload: bytes) -> Reply:
        request = wire.decode(Fetch, payload)
        work = functools.partial(self.chores.prefetch_here, request.layers)
        return await self._session(project, request.id, Running, lambda: Running(work)).poll()

    async def gc(self, project: str, payload: bytes) -> Reply:
        request = wire.decode(images.Chore, payload)
        work = functools.partial(self.chores.collect, project)
        return await self._session(project, request.id, Running, lambda: Running(work)).poll()

    def _session(self, project: str, name: str, kind: type[S], start: Callable[[], S]) -> S:
        if not self.sessions.has(project, name):
            self.sessions.require_room(project)
            self.sessions.add(project, name, start())
        return self.sessions.get(project, name, kind)
