"""Images and layers: what clients, lifecycle and the node agent say to imagefs.

A layer is one tree of files. An image is a stack of layers with a config, named by the digest of both.
A tag, `name:tag`, points at an image and can be moved.
"""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from dsec_schemas.fields import AbsolutePath, Name, Text
from dsec_schemas.wire import Message, Model

MAX_LAYERS = 480
"""In one sandbox. overlayfs stacks 500."""

CLAIM_SILENCE = 10
"""Seconds after which a claim that was not renewed is free again."""

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Reference = Annotated[Text, Field(min_length=1, max_length=512)]
"""What a user calls an image: `name`, `name:tag`, `name@digest` or a source such as `docker://...`."""

SourceDigest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
"""Of a layer's tar, compressed or not: an OCI blob digest or diff id."""
OwnerId = Annotated[int, Field(ge=0, lt=2**32)]

SOURCES = ("docker://", "docker-daemon:", "docker-archive:", "oci:")
_TAG = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,254}(:[A-Za-z0-9_][A-Za-z0-9._-]{0,127})?")


def full_tag(reference: str) -> str:
    """`name` is short for `name:latest`. A source is its own tag."""
    return reference if ":" in reference else f"{reference}:latest"


def pinned(reference: str, digest: str) -> str:
    """A reference to that very image, wherever its tag moves. A source cannot stand before our digest."""
    return f"{'' if reference.startswith(SOURCES) else reference.partition('@')[0]}@{digest}"


def _tag(text: str) -> str:
    if not (_TAG.fullmatch(text) or (text.startswith(SOURCES) and text.isprintable())):
        raise ValueError("an image's name is `name` or `name:tag`, in letters, digits and '._-/'")
    return full_tag(text)


Tag = Annotated[Reference, AfterValidator(_tag)]


class ImageConfig(Model):
    env: dict[str, str] = {}
    user: str | None = None
    workdir: str | None = None
    entrypoint: list[str] = []
    cmd: list[str] = []
    shell: list[str] = []
    """What a Dockerfile's SHELL set. Only builds use it."""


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
    lasting: bool = False
    """It holds until the catalog changes."""


class Mount(Message):
    """On `node_images(node, "mount")`. Answered by `Empty` once each layer is at `Settings.layer_dir / digest`."""

    layers: list[Digest]


class ImageInfo(Message):
    name: str
    """The tag, as `name:tag`."""
    digest: Digest
    layers: list[Digest]
    config: ImageConfig
    size: int
    """Bytes, uncompressed."""
    created: float
    notes: list[str] = []
    """What an import had to change, such as owner ids."""


class ImageRequest(Message):
    """On `images(project, "get")`, answered by `ImageInfo`, and "remove", answered by `Empty`."""

    image: Reference
    id: Name | None = None
    """A resent removal with the same id succeeds again."""


class ListImages(Message):
    """On `images(project, "list")`. Answered by `ImageList`."""

    after: str = ""


class ImageList(Message):
    images: list[ImageInfo]
    """In order of name."""
    more: bool


class PutImage(Message):
    """On `images(project, "put")`: tag an image made of the project's layers. Answered by `ImageInfo`."""

    holder: Name
    """The id of this import. Its layers are safe from gc until now, or for six hours."""
    name: Tag
    layers: list[Digest] = Field(min_length=1, max_length=4 * MAX_LAYERS)
    config: ImageConfig = ImageConfig()


class LayerInfo(Model):
    digest: Digest
    size: int
    notes: list[str] = []


class FindLayer(Message):
    """On `images(project, "find")`: has the project converted this tar before? Answered by `Converted`."""

    holder: Name
    source: SourceDigest


class Step(Message):
    """On `images(project, "step")`: the layer that a build step made. Answered by `Converted`."""

    holder: Name
    key: Digest
    layer: Digest | None = None
    """Remember this one, for as long as it exists. Without it, the step is looked up."""


class Claim(Message):
    """On `images(project, "claim")`: be the only one to import an image or a layer. Answered by `Granted`.

    Sending it again renews it. A create request for a claimed name waits for the image.
    """

    holder: Name
    name: Reference
    release: bool = False


class Granted(Message):
    granted: bool


class Converted(Message):
    layer: LayerInfo | None = None


class Worker(Message):
    """The answer to `Empty` on `images(project, "worker")`: a node for work that takes several requests.

    Those go to `images(project, f"{node}.{verb}")`.
    """

    node: Name
    machine: str
    """Its processor, as `uname -m` gives it."""


class Conversion(Model):
    """How a tar (plain, gzip, zstd, xz or bzip2) becomes a layer."""

    at: AbsolutePath = "/"
    owner: tuple[OwnerId, OwnerId] | None = None
    """The user and group of every file, in place of those in the tar."""
    whiteouts: bool = True
    """Whether names that start with `.wh.` delete files of lower layers."""
    source: SourceDigest | None = None
    """The tar is checked against this, and `FindLayer` then finds the layer by it."""


class BeginUpload(Message):
    """The worker's verb "begin". Answered by `Progress`, which is done once the node has room."""

    id: Name
    holder: Name
    conversion: Conversion = Conversion()


class Transfer(Message):
    """The worker's verbs "write" (with the tar's next bytes; answered by `Empty`), "finish" (ask until
    `Converted` has a layer), "read" (answered by `Progress` and bytes of a download) and "abort"."""

    id: Name
    offset: int = Field(default=0, ge=0)


class BeginDownload(Message):
    """The worker's verb "export": a layer as an OCI tar. Answered by `Empty`."""

    id: Name
    layer: Digest


class Chore(Message):
    """The worker's verbs "prefetch" (with an image) and "gc". Ask again until `Progress` is done."""

    id: Name
    image: Reference | None = None


class Progress(Message):
    done: bool
    bytes: int = 0
    """Fetched by a prefetch, or freed by gc."""
    total: int | None = None
