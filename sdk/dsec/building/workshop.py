"""The cluster's part in one build: sandboxes on unfinished images, and the step cache."""

import contextlib
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dsec import image_pack
from dsec.image_layers import Layers, read_ahead
from dsec.sources.first_use import FirstUse
from dsec_schemas import wire
from dsec_schemas.errors import Error
from dsec_schemas.fields import new_id
from dsec_schemas.images import Conversion, Converted, ImageConfig, ImageRequest, Step

if TYPE_CHECKING:
    from dsec.sandbox import AsyncSandbox

Create = Callable[..., Awaitable["AsyncSandbox"]]
_CACHE_VERSION = 1


@dataclass
class Workshop:
    layers: Layers
    first_use: FirstUse
    create: Create
    limits: dict[str, Any]
    network: list[str]
    use_cache: bool
    timeout: float
    """Of each RUN."""
    on_output: Callable[[str], object] | None
    pull: bool = True
    """Whether an image that the project lacks is fetched from its registry."""

    def __post_init__(self) -> None:
        self.holder = new_id()
        self._draft = f"building:{self.holder}"
        """A sandbox starts from a tag. This one moves from step to step, and goes with the build."""
        self._tagged = False

    def say(self, text: str) -> None:
        if self.on_output:
            self.on_output(text)

    async def step(self, below: Sequence[str], inputs: object, make: Callable[[], Awaitable[str | None]]) -> str | None:
        """The layer that `make` gives on top of `below`. It runs unless it has run before with the same `inputs`."""
        key = hashlib.sha256(json.dumps([_CACHE_VERSION, below, inputs], sort_keys=True).encode()).hexdigest()
        if self.use_cache and (known := await self._ask(Step(holder=self.holder, key=key))):
            self.say("(cached)\n")
            return known
        if layer := await make():
            await self._ask(Step(holder=self.holder, key=key, layer=layer))
        return layer

    async def _ask(self, request: Step) -> str | None:
        found = (await self.layers.ask("step", request, Converted)).layer
        return found.digest if found else None

    @contextlib.asynccontextmanager
    async def sandbox(self, layers: Sequence[str], **options: Any) -> AsyncIterator["AsyncSandbox"]:
        self._tagged = True
        await self.layers.put(new_id(), self._draft, layers or [await self.layers.empty(self.holder)], ImageConfig())
        options = {"labels": {"dsec.build": self.holder}, "trajectory": False} | self.limits | options
        async with await self.create(self._draft, **options) as made:
            yield made

    async def snapshot(self, sandbox: "AsyncSandbox") -> str:
        return (await sandbox.snapshot(self._draft)).layers[-1]

    async def pack(self, items: Sequence[image_pack.Item]) -> str:
        how = Conversion(whiteouts=False)
        return (await self.layers.convert(self.holder, lambda: read_ahead(image_pack.pieces(items)), how)).digest

    async def close(self) -> None:
        if self._tagged:
            with contextlib.suppress(Error):
                await self.layers.ask("remove", ImageRequest(image=self._draft), wire.Empty)
