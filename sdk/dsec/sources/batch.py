"""Importing a list of images. The cluster is the only record of what is done, so any client can resume."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dsec.image_layers import Layers, check_name
from dsec.sources import OnProgress
from dsec.sources.first_use import REGISTRY, FirstUse
from dsec.sources.importer import import_image, in_parallel
from dsec_schemas.errors import Error, InvalidRequest
from dsec_schemas.images import SOURCES, ImageInfo, full_tag


@dataclass
class Batch:
    first_use: FirstUse
    layers: Layers
    refresh: bool
    platform: str | None
    return_exceptions: bool
    progress: OnProgress | None
    on_done: Callable[[ImageInfo | Error], object] | None
    _bytes: int = 0

    async def run(self, sources: Iterable[str | tuple[str, str]], parallel: int) -> list[ImageInfo | Error]:
        """A mistake in the list fails before any work."""
        if isinstance(sources, str) or parallel < 1:
            raise InvalidRequest("give a list of sources, and import at least one at a time")
        pairs = [(entry, entry) if isinstance(entry, str) else entry for entry in sources]
        named: dict[str, str] = {}
        for source, name in pairs:
            if not source.startswith(SOURCES):
                raise InvalidRequest(f"{source!r} is no source; start it with one of {', '.join(SOURCES)}")
            check_name(name)
            if named.setdefault(full_tag(name), source) != source:
                raise InvalidRequest(f"{named[full_tag(name)]} and {source} cannot both be named {name}")
        jobs = [functools.partial(self._one, source, name) for name, source in named.items()]
        outcomes = dict(zip(named, await in_parallel(jobs, parallel), strict=True))
        return [outcomes[full_tag(name)] for _, name in pairs]

    async def _one(self, source: str, name: str) -> ImageInfo | Error:
        counted = 0

        def advance(done: int, _: int | None) -> None:
            nonlocal counted
            self._bytes, counted = self._bytes + done - counted, done
            if self.progress:
                self.progress(self._bytes, None)

        settled = name == source and source.startswith(REGISTRY) and not (self.refresh or self.platform)
        outcome: ImageInfo | Error
        try:
            found = await self.first_use.find(name) if settled else None
            outcome = found or await import_image(self.layers, source, name, self.platform, advance)
        except Error as error:
            if not self.return_exceptions:
                raise
            outcome = error
        if self.on_done:
            self.on_done(outcome)
        return outcome
