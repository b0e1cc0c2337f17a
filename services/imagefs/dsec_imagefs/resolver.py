"""From the references in a create request to the layers of its root. Every create waits for this."""

import asyncio
import contextlib
import functools
import time
from collections import OrderedDict

from dsec_common.service import background
from dsec_imagefs import contents, events, stacking
from dsec_imagefs.catalog import Image
from dsec_imagefs.fetcher import Fetcher
from dsec_imagefs.first_use import FirstUse, Recipe
from dsec_imagefs.index import Index
from dsec_imagefs.library import Library
from dsec_imagefs.log import Log
from dsec_schemas import wire
from dsec_schemas.errors import Error, InvalidRequest
from dsec_schemas.images import MAX_LAYERS, Resolve, Resolved, Root
from dsec_schemas.subjects import SYSTEM

_PATIENCE = 1.5
_PIN_HOLD = 30
"""An image that only its digest names is kept from gc this long, for its sandbox to be admitted."""
_REMEMBERED = 4096

_Stack = tuple[tuple[str, int], ...]
"""Each layer, lowest first, with the number of the reference that it came by."""


@functools.lru_cache(128)
def _outline(index: Index) -> stacking.Outline:
    return stacking.Outline(contents.metadata(index))


class Resolver:
    def __init__(self, log: Log, fetcher: Fetcher, library: Library, first_use: FirstUse) -> None:
        self._log, self._fetcher, self._library, self._first_use = log, fetcher, library, first_use
        self._answers: dict[tuple[str, bytes], Resolved] = {}
        self._answers_at = -1
        self._repairs: OrderedDict[_Stack, asyncio.Task[list[str]]] = OrderedDict()

    async def resolve(self, project: str, payload: bytes) -> Resolved:
        sequence = (await self._log.current()).sequence
        if sequence != self._answers_at or len(self._answers) > _REMEMBERED:
            self._answers, self._answers_at = {}, sequence
        answers = self._answers
        if answer := answers.get((project, payload)):
            return answer
        request = wire.decode(Resolve, payload)
        references = [request.image, *request.layers]
        if len(references) > MAX_LAYERS:
            raise InvalidRequest(f"{len(references)} images are stacked; the limit is {MAX_LAYERS} layers")
        images = await self.images(project, references)
        if isinstance(images, str):
            return Resolved(waiting_for=images)
        stack = self._stack(images)
        layers = [layer for layer, _ in stack]
        if stack[0][1] != stack[-1][1]:
            repair = self._repair(stack, references)
            if not repair.done() and not (await asyncio.wait([repair], timeout=_PATIENCE))[0]:
                return Resolved(waiting_for=f"the layer store, for the metadata of {request.image}")
            if repair.exception():
                self._repairs.pop(stack, None)
            layers = [layer for layer in layers if layer not in repair.result()] + repair.result()
        digests = {reference: image.digest for reference, image in zip(references, images, strict=True)}
        root = Root(layers=layers, config=images[0].config, digests=digests)
        answer = Resolved(root=root, lasting=all(image.tags for image in images))
        if answer.lasting:
            answers[project, payload] = answer
        return answer

    async def images(self, project: str, references: list[str]) -> list[Image] | str:
        """What each reference stands for, or else the one that a first use is still making."""
        catalog = await self._log.current()
        recipes = []
        for reference in references:
            image, recipe = catalog.lookup(project, reference), self._first_use.recipe(project, reference)
            if image is None and recipe is None:
                if not catalog.projects[project].claimant(reference, time.time()):
                    raise catalog.missing(project, reference)
                await asyncio.sleep(0.1)  # a client is importing it
                return reference
            if image is None and recipe:
                recipes.append(recipe)
            elif image and recipe and recipe.project == SYSTEM and not all(map(catalog.sound, image.layers)):
                background(self._mend(recipe))
        if recipes:
            await asyncio.gather(*(self._first_use.advance(recipe, _PATIENCE) for recipe in recipes))
        images = []
        for reference in references:
            if not (image := catalog.lookup(project, reference)):
                return reference
            images.append(image)
            hold = catalog.projects[project].holds.get(image.digest)
            if not image.tags and not (hold and hold.until > time.time() + _PIN_HOLD / 2):
                await self._log.append(
                    project, events.Held(holder=image.digest, layers=image.layers, seconds=_PIN_HOLD)
                )
        return images

    async def _mend(self, recipe: Recipe) -> None:
        """No user can add a built-in image again, so a damaged one is converted anew unasked."""
        with contextlib.suppress(Error):
            await self._first_use.advance(recipe, 0)

    def _stack(self, images: list[Image]) -> _Stack:
        """A layer that comes twice counts where it is highest: that copy overrides all that the lower did."""
        stack: dict[str, int] = {}
        for part, image in enumerate(images):
            own = set(image.layers)
            for digest in image.layers:
                if self._log.catalog.layers[digest].opaque:
                    stack = {layer: owner for layer, owner in stack.items() if layer not in own}
                stack.pop(digest, None)
                stack[digest] = part
        if len(stack) > MAX_LAYERS:
            raise InvalidRequest(f"these images have {len(stack)} layers together; the limit is {MAX_LAYERS}")
        return tuple(stack.items())

    def _repair(self, stack: _Stack, references: list[str]) -> asyncio.Task[list[str]]:
        async def repair() -> list[str]:
            indexes = await asyncio.gather(*(self._fetcher.index(layer) for layer, _ in stack))
            placed = [
                stacking.Placed(_outline(index), part, references[part])
                for index, (_, part) in zip(indexes, stack, strict=True)
            ]
            tree = await asyncio.to_thread(stacking.repair, placed)
            return [await self._library.generate(tree)] if tree else []

        if stack not in self._repairs:
            self._repairs[stack] = asyncio.create_task(repair())
            if len(self._repairs) > _REMEMBERED:
                self._repairs.popitem(last=False)
        self._repairs.move_to_end(stack)
        return self._repairs[stack]
