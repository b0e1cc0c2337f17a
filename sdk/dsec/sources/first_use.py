"""`create("docker://...")`: the image is imported when it is first asked for, once, however many ask."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from dsec.image_layers import Layers
from dsec.sources.claims import claimed
from dsec_schemas import wire
from dsec_schemas.errors import InfrastructureError, NotFound
from dsec_schemas.images import ImageInfo, ImageRequest, Resolve, Resolved
from dsec_schemas.sandboxes import Create

REGISTRY = "docker://"
"""The only source that a create imports. The others name things that differ from one machine to the next."""


@dataclass
class _Flight:
    task: asyncio.Task[ImageInfo] = field(init=False)
    waiters: int = 0
    state: str = ""


class FirstUse:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._flights: dict[tuple[asyncio.AbstractEventLoop, str], _Flight] = {}

    async def prepare(self, request: Create, on_wait: Callable[[str], object] | None) -> None:
        """Import what a create request needs and the project lacks."""
        for reference in (request.image, *request.layers):
            if reference.startswith(REGISTRY):
                try:
                    async with asyncio.timeout(request.timeout):
                        await self.image(reference, on_wait)
                except TimeoutError:
                    raise InfrastructureError(
                        f"create waited {request.timeout:g} s for the import of {reference}; finished layers are kept"
                    ) from None

    async def image(self, reference: str, on_wait: Callable[[str], object] | None = None) -> ImageInfo:
        """Callers in this process share one import, which ends when the last of them gives up."""
        key = asyncio.get_running_loop(), reference
        if not (flight := self._flights.get(key)) or flight.task.done():
            flight = self._flights[key] = _Flight()
            flight.task = asyncio.create_task(self._provide(reference, flight))
        flight.waiters += 1
        try:
            while not (await asyncio.wait([flight.task], timeout=0.5 if on_wait else None))[0]:
                if on_wait:
                    on_wait(f"the import of {reference}{flight.state}")
            return flight.task.result()
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                if self._flights.get(key) is flight:
                    del self._flights[key]
                if flight.task.cancel():
                    await asyncio.wait([flight.task])

    async def existing(self, reference: str) -> ImageInfo | None:
        """Like `find`, but it waits for an image that the cluster makes itself, such as `python`."""
        with contextlib.suppress(NotFound):
            while not (await self._layers.ask("resolve", wire.build(Resolve, image=reference), Resolved)).root:
                pass  # each request waits a while
        return await self.find(reference)

    async def find(self, reference: str) -> ImageInfo | None:
        with contextlib.suppress(NotFound):
            return await self._layers.ask("get", wire.build(ImageRequest, image=reference), ImageInfo)
        return None

    async def _provide(self, reference: str, flight: _Flight) -> ImageInfo:
        def progress(done: int, total: int | None) -> None:
            flight.state = f" ({done / (total or 1):.0%})"

        if found := await self.find(reference):
            return found
        from dsec.sources.importer import import_image  # loads requests and docker-py

        async with claimed(self._layers, reference):
            return await self.find(reference) or await import_image(self._layers, reference, reference, None, progress)
