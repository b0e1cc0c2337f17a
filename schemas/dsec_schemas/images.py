"""Images and layers, as lifecycle and the node agent see them."""

from typing import Annotated

from pydantic import Field

from dsec_schemas.fields import Text
from dsec_schemas.wire import Message, Model

MAX_LAYERS = 480
"""In one sandbox. overlayfs stacks 500."""

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Reference = Annotated[Text, Field(min_length=1, max_length=512)]
"""What a user calls an image: `name`, `name:tag`, `name@digest` or a source such as `docker://...`."""


class ImageConfig(Model):
    env: dict[str, str] = {}
    user: str | None = None
    workdir: str | None = None
    entrypoint: list[str] = []
    cmd: list[str] = []


class Root(Model):
    """Everything that a sandbox's file system is made of."""

    layers: list[Digest]
    """Lowest first, without repeats."""
    config: ImageConfig = ImageConfig()
    digests: dict[str, Digest] = {}
    """The image that each reference stood for."""


class Resolve(Message):
    """On `images(project, "resolve")`. Answered within about two seconds, by `Resolved` or an error."""

    image: Reference
    layers: list[Reference] = []


class Resolved(Message):
    root: Root | None = None
    """None while a first use builds or imports the image: ask again."""
    waiting_for: str | None = None


class Mount(Message):
    """On `node_images(node, "mount")`. Answered by `Empty` once each layer is at `Settings.layer_dir / digest`."""

    layers: list[Digest]
