"""The events that the catalog is folded from. Each belongs to the project in its subject."""

import time
from typing import Literal

from pydantic import Field

from dsec_schemas import stored
from dsec_schemas.fields import new_id
from dsec_schemas.images import ImageConfig, LayerInfo
from dsec_schemas.wire import Message, Model, Problem


class Layer(Model):
    digest: str
    size: int
    index: str
    """The index's key in the store."""
    index_size: int
    index_sha256: str
    blobs: list[str]
    hooks: list[int]
    """A sample of the chunks that this layer stored. An import that meets one looks here for more."""
    opaque: bool = False
    """Whether it hides every layer below."""
    notes: list[str] = []

    @property
    def keys(self) -> list[str]:
        return [self.index, *self.blobs]

    @property
    def info(self) -> LayerInfo:
        return LayerInfo(digest=self.digest, size=self.size, notes=self.notes)


class Event(Message):
    id: str = Field(default_factory=new_id)
    """An event that repeats a recent id has no effect."""
    at: float = Field(default_factory=time.time)


class Writing(Event):
    """A conversion starts, or still runs. It names its objects `<writer>.*`."""

    kind: Literal["writing"] = "writing"
    writer: str
    node: str


class Written(Event):
    """A conversion ends: with a layer, unless it failed."""

    kind: Literal["written"] = "written"
    writer: str
    holder: str
    layer: Layer | None = None
    source: str | None = None


class Held(Event):
    """These layers are safe from gc for a while, though no tag needs them."""

    kind: Literal["held"] = "held"
    holder: str
    layers: list[str]
    seconds: float
    source: str | None = None
    """From now on, the first layer is found by this."""


class Tagged(Event):
    kind: Literal["tagged"] = "tagged"
    holder: str
    name: str
    layers: list[str]
    config: ImageConfig


class Untagged(Event):
    kind: Literal["untagged"] = "untagged"
    name: str


class Swept(Event):
    """No sandbox used these layers once the log had reached `seen`."""

    kind: Literal["swept"] = "swept"
    layers: list[str]
    seen: int


class Damaged(Event):
    """An object is corrupt or missing, so no import may lean on it."""

    kind: Literal["damaged"] = "damaged"
    key: str


class Touched(Event):
    """The chunks that an early run read: a bitmap, deflated, in base64."""

    kind: Literal["touched"] = "touched"
    layer: str
    run: str
    bitmap: str


class Claimed(Event):
    """A node offers to make an image on its first use, or is still at it. The first offer wins."""

    kind: Literal["claimed"] = "claimed"
    name: str
    node: str


class Released(Event):
    kind: Literal["released"] = "released"
    name: str
    problem: Problem | None = None


class Joined(Event):
    """A node's imagefs starts. Whatever it was converting before is over."""

    kind: Literal["joined"] = "joined"
    node: str


AnyEvent = Writing | Written | Held | Tagged | Untagged | Swept | Damaged | Touched | Claimed | Released | Joined
parse = stored.Reader[AnyEvent]("an event of the image catalog", AnyEvent, "kind")
