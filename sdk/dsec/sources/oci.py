"""The documents that describe an image, in OCI's and Docker's spelling, and the way from an index to the layers."""

import functools
import hashlib
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, NamedTuple, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel, to_pascal

from dsec.sources import Blob, Source
from dsec_schemas.errors import InvalidRequest, NotFound
from dsec_schemas.images import MAX_LAYERS, ImageConfig, SourceDigest

MAX_DOCUMENT = 8 * 2**20
INDEX, MANIFEST = "application/vnd.oci.image.index.v1+json", "application/vnd.oci.image.manifest.v1+json"
CONFIG, LAYER = "application/vnd.oci.image.config.v1+json", "application/vnd.oci.image.layer.v1.tar"
REF_NAME, FULL_NAME = "org.opencontainers.image.ref.name", "io.containerd.image.name"

_MAX_NESTING = 4
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "i686": "386"}
_PLAIN_VARIANTS = {"amd64": "v1", "arm64": "v8"}

D = TypeVar("D", bound=BaseModel)


class Platform(NamedTuple):
    os: str
    architecture: str
    variant: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """`linux/arm64/v8`, `linux/amd64`, or a processor alone."""
        parts = text.strip().lower().split("/")
        system, architecture, *variant = parts if len(parts) > 1 else ["linux", *parts]
        if system != "linux" or not architecture or len(variant) > 1:
            raise InvalidRequest(f"a platform is written like linux/amd64, not {text!r}")
        return cls(system, _ARCHITECTURES.get(architecture, architecture), *variant)

    def __str__(self) -> str:
        return "/".join(filter(None, self))


class Runs(BaseModel):
    """What an image runs on."""

    os: str = ""
    architecture: str = ""
    variant: str = ""

    def suits(self, wanted: Platform) -> bool:
        plain = _PLAIN_VARIANTS.get(wanted.architecture, "")
        return (
            self.os in ("", wanted.os)
            and _ARCHITECTURES.get(self.architecture, self.architecture) in ("", wanted.architecture)
            and (wanted.variant or plain) in ("", self.variant or plain)
        )

    def __str__(self) -> str:
        return str(Platform(self.os, self.architecture, self.variant))


class _CamelCase(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class Descriptor(_CamelCase):
    media_type: str = ""
    digest: SourceDigest
    size: int = Field(ge=0)
    platform: Runs | None = None
    annotations: dict[str, str] | None = None


class Manifest(_CamelCase):
    """Of one image, or else an index of several."""

    schema_version: int = 2
    media_type: str | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None
    manifests: list[Descriptor] | None = None


class PascalCase(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal, populate_by_name=True)


class Settings(PascalCase):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    shell: list[str] | None = None

    @classmethod
    def of(cls, config: ImageConfig) -> Self:
        env = [f"{name}={value}" for name, value in config.env.items()]
        lists = {"entrypoint": config.entrypoint or None, "cmd": config.cmd or None, "shell": config.shell or None}
        return cls(env=env, user=config.user, working_dir=config.workdir, **lists)

    def ours(self) -> ImageConfig:
        texts = [self.user, self.working_dir, *(self.env or ()), *(self.entrypoint or ()), *(self.cmd or ())]
        if any("\0" in text for text in texts if text):
            raise InvalidRequest("the image's config holds a NUL character")
        pairs = (item.partition("=") for item in self.env or ())
        return ImageConfig(
            env={name: value for name, equals, value in pairs if name and equals},
            user=self.user or None,
            workdir=self.working_dir or None,
            entrypoint=self.entrypoint or [],
            cmd=self.cmd or [],
            shell=self.shell or [],
        )


class RootFs(BaseModel):
    type: str = "layers"
    diff_ids: Annotated[list[SourceDigest], Field(max_length=4 * MAX_LAYERS)] | None = None


class Config(Runs):
    created: str | None = None
    config: Settings | None = None
    rootfs: RootFs

    def check(self, platform: Platform, layers: int) -> list[str]:
        """The diff ids, if the image runs on `platform` and has one for each layer."""
        diff_ids = self.rootfs.diff_ids or []
        if not self.model_copy(update={"variant": platform.variant}).suits(platform):
            raise InvalidRequest(f"the image is for {self}, not {platform}; give that platform to import it anyway")
        if len(diff_ids) != layers:
            raise InvalidRequest(f"the image has {layers} layers, but its config lists {len(diff_ids)}")
        if len(set(diff_ids)) > MAX_LAYERS:
            raise InvalidRequest(f"the image has {len(set(diff_ids))} layers; the limit is {MAX_LAYERS}")
        return diff_ids

    def ours(self) -> ImageConfig:
        return (self.config or Settings()).ours()


class Store(Protocol):
    """A registry's repository, or an OCI layout."""

    async def document(self, descriptor: Descriptor, *, manifest: bool) -> bytes: ...

    def blob(self, descriptor: Descriptor) -> AsyncGenerator[bytes, None]: ...


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def verified(data: bytes, digest: str) -> bytes:
    if digest_of(data) != digest:
        raise InvalidRequest(f"the document {digest} is damaged: its digest is {digest_of(data)}")
    return data


def parse(kind: type[D], data: bytes, what: str) -> D:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise InvalidRequest(f"{what} is malformed: {where[:200]}{first['msg']}") from None


def dump(document: BaseModel) -> bytes:
    return document.model_dump_json(by_alias=True, exclude_none=True).encode()


def choose(entries: Sequence[Descriptor], platform: Platform) -> Descriptor:
    """The first entry of an index that names the platform, or else the first that names none."""
    for entry in sorted(entries, key=lambda entry: entry.platform is None):
        if entry.platform is None or entry.platform.suits(platform):
            return entry
    others = dict.fromkeys(
        str(entry.platform) for entry in entries if entry.platform and entry.platform.os != "unknown"
    )
    raise NotFound(f"there is no image for {platform}, only for {', '.join(others)[:500] or 'nothing'}")


async def read_image(store: Store, manifest: Manifest, platform: Platform) -> Source:
    async def load(kind: type[D], descriptor: Descriptor) -> D:
        what = f"the {kind.__name__.lower()} {descriptor.digest}"
        if descriptor.size > MAX_DOCUMENT:
            raise InvalidRequest(f"{what} has {descriptor.size:,} bytes; the limit is {MAX_DOCUMENT:,}")
        data = await store.document(descriptor, manifest=kind is Manifest)
        return parse(kind, verified(data, descriptor.digest), what)

    for _ in range(_MAX_NESTING):
        if manifest.manifests is not None:
            manifest = await load(Manifest, choose(manifest.manifests, platform))
    if manifest.schema_version != 2:
        raise InvalidRequest("the image has a manifest of schema 1; pull and push it again with Docker")
    if manifest.config is None:
        raise InvalidRequest(f"the manifest names no config, or indexes nest more than {_MAX_NESTING} deep")
    layers = manifest.layers or []
    for layer in layers:
        if "tar" not in (layer.media_type or LAYER) or layer.media_type.endswith("+encrypted"):
            raise InvalidRequest(f"this is no plain container image: it has a layer of type {layer.media_type[:200]}")
    config = await load(Config, manifest.config)
    pairs = zip(config.check(platform, len(layers)), layers, strict=True)
    blobs = [Blob(diff_id, layer.size, functools.partial(store.blob, layer)) for diff_id, layer in pairs]
    return Source(config.ours(), blobs)
