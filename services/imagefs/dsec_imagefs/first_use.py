"""Images that are made when they are first asked for: once, however many ask, on however many nodes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from dsec_common.service import background
from dsec_imagefs import e2b_image, events, python_image
from dsec_imagefs.catalog import Image
from dsec_imagefs.library import Library
from dsec_imagefs.log import Log
from dsec_schemas.errors import Error, InfrastructureError
from dsec_schemas.fields import new_id
from dsec_schemas.images import CLAIM_SILENCE, Claim, Conversion, full_tag
from dsec_schemas.subjects import SYSTEM
from dsec_schemas.wire import Problem

logger = logging.getLogger(__name__)

_FAILURE_STANDS = 5
"""Seconds for which everyone who asks gets the last failure. After that the next one starts afresh."""

Importer = Callable[[Library, str, str], Awaitable[object]]
"""Given the library, a project and a reference, `put`s an image whose name is that reference."""


class Recipe(NamedTuple):
    project: str
    name: str
    importer: Importer


async def _python(library: Library, project: str, name: str) -> None:
    path = await asyncio.to_thread(python_image.tar)

    async def pieces() -> AsyncIterator[bytes]:
        with open(path, "rb") as file:
            while piece := await asyncio.to_thread(file.read, 2**20):
                yield piece

    holder = new_id()
    layer = await library.convert(project, holder, pieces(), Conversion())
    await library.put(project, holder, name, [layer.digest], python_image.CONFIG)


class FirstUse:
    def __init__(self, node: str, log: Log, library: Library) -> None:
        self._node, self._log, self._library = node, log, library
        self._making: dict[tuple[str, str], asyncio.Task[None]] = {}

    def recipe(self, project: str, reference: str) -> Recipe | None:
        if full_tag(reference) == python_image.NAME:
            return Recipe(SYSTEM, python_image.NAME, _python)
        if full_tag(reference) == e2b_image.NAME:
            return Recipe(SYSTEM, e2b_image.NAME, self._e2b)
        return None

    async def _e2b(self, library: Library, project: str, name: str) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            yield await asyncio.to_thread(e2b_image.layer)

        while not (below := self._sound(project, python_image.NAME)):
            await self.advance(Recipe(project, python_image.NAME, _python), CLAIM_SILENCE)
        holder = new_id()
        layer = await library.convert(project, holder, pieces(), Conversion())
        await library.put(project, holder, name, [*below.layers, layer.digest], e2b_image.CONFIG)

    def _sound(self, project: str, name: str) -> Image | None:
        image = self._log.catalog.projects[project].tags.get(name)
        return image if image and all(map(self._log.catalog.sound, image.layers)) else None

    async def claim(self, project: str, request: Claim) -> bool:
        """Clients import from registries themselves, with their own credentials and network, and take turns here."""
        state, client = (await self._log.current()).projects[project], f"client {request.holder}"
        claimant = state.claimant(request.name, time.time())
        if request.release and claimant == client:
            await self._log.append(project, events.Released(name=request.name))
        elif not request.release and claimant in (None, client):
            await self._log.append(project, events.Claimed(name=request.name, node=client))
        return state.claimant(request.name, time.time()) == client

    async def advance(self, recipe: Recipe, patience: float) -> None:
        """See that someone is making the image, and wait a little for it. Raises what made it fail."""
        key = recipe.project, recipe.name
        project = (await self._log.current()).projects[recipe.project]
        failure = project.failures.get(recipe.name)
        if failure and failure.problem and time.time() < failure.at + _FAILURE_STANDS:
            raise failure.problem.exception()
        free = project.claimant(recipe.name, time.time()) in (None, self._node)
        if free and key not in self._making:
            self._making[key] = background(self._make(recipe))
            self._making[key].add_done_callback(lambda _: self._making.pop(key))
        if key in self._making:
            await asyncio.wait([self._making[key]], timeout=patience)
        else:
            await asyncio.sleep(min(patience, 0.1))

    async def _make(self, recipe: Recipe) -> None:
        async def claim() -> None:
            await self._log.append(recipe.project, events.Claimed(name=recipe.name, node=self._node))

        async def renew() -> None:
            while True:
                await asyncio.sleep(CLAIM_SILENCE / 3)
                with contextlib.suppress(Error):
                    await claim()

        await claim()
        project = self._log.catalog.projects[recipe.project]
        if recipe.name not in project.claims or project.claims[recipe.name].node != self._node:
            return
        problem = None
        renewing = background(renew())
        try:
            if not self._sound(recipe.project, recipe.name):
                await recipe.importer(self._library, recipe.project, recipe.name)
        except Error as error:
            problem = Problem.of(error)
        except Exception as error:
            logger.exception("making %s", recipe.name)
            problem = Problem.of(InfrastructureError(f"cannot make the image {recipe.name}: {error!r}"))
        finally:
            renewing.cancel()
        await self._log.append(recipe.project, events.Released(name=recipe.name, problem=problem))
