"""Storage quotas. A project holds the full size of each of its layers until gc, even if another has the same."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable

from nats.aio.msg import Msg

from dsec_common.projects import Projects
from dsec_imagefs.log import Log
from dsec_schemas.errors import QuotaExceeded
from dsec_schemas.projects import Amounts, Held


class Storage:
    def __init__(self, log: Log, projects: Projects) -> None:
        self._log, self._projects = log, projects
        self._turn = asyncio.Lock()

    def _size(self, project: str) -> int:
        catalog = self._log.catalog
        own = catalog.projects.get(project)
        return sum(catalog.layers[digest].size for digest in own.layers) if own else 0

    async def held(self, _: Msg) -> Held:
        catalog = await self._log.current()
        return Held(projects={name: Amounts(storage=self._size(name)) for name in catalog.projects})

    async def gauge(self, project: str) -> Callable[[int], None]:
        """A function that raises if so many more bytes would pass a quota, as things stand now."""
        table = await self._projects.current()
        await self._log.current()
        room, bound = math.inf, ""
        for name, quota in table.bounds(project):
            if quota.storage is not None:
                used = sum(map(self._size, table.family(name)))
                if quota.storage - used < room:
                    room = quota.storage - used
                    bound = f"project {name!r} ({used:,} of {quota.storage:,} bytes in use)"

        def require(size: int) -> None:
            if size > room:
                raise QuotaExceeded(f"the layer does not fit the storage quota of {bound}; remove images, then run gc")

        return require

    @contextlib.asynccontextmanager
    async def taking(self, project: str, size: int) -> AsyncIterator[None]:
        """The caller enters a layer in the catalog. Under a quota they take turns, so that each counts the last."""
        bounded = self._projects.table.ceiling(project, "storage") is not None
        async with self._turn if bounded else contextlib.nullcontext():
            (await self.gauge(project))(size)
            yield
