"""Which layers, images and tags exist: a pure fold over events, the same on every node.

The log's order settles every race. A layer that a sweep names survives if it was tagged, held or let go
after the sweeper looked, and what a sweep drops stays in the store while an older conversion may reuse it.
"""

import base64
import hashlib
import json
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from dsec_imagefs import events
from dsec_imagefs.events import Layer
from dsec_schemas.errors import InfrastructureError, NotFound
from dsec_schemas.images import CLAIM_SILENCE, SOURCES, ImageConfig, ImageInfo, full_tag
from dsec_schemas.subjects import SYSTEM
from dsec_schemas.wire import Problem

IMPORT_HOLD = 6 * 3600
WRITER_SILENCE = 600
PROFILED_RUNS = 3
_REMEMBERED = 20_000


class Moment(NamedTuple):
    sequence: int
    at: float


class Writer(NamedTuple):
    """A running conversion."""

    node: str
    began: int
    seen: float


@dataclass(slots=True)
class Image:
    digest: str
    layers: list[str]
    config: ImageConfig
    created: float
    tags: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    """Every name that it has had. After a tag has moved on, `name@digest` works until gc."""


@dataclass(slots=True)
class Hold:
    layers: set[str] = field(default_factory=set)
    until: float = 0


@dataclass(slots=True)
class Profile:
    runs: set[str] = field(default_factory=set)
    chunks: int = 0
    """One bit for each chunk."""


@dataclass(slots=True)
class Project:
    tags: dict[str, Image] = field(default_factory=dict)
    images: dict[str, Image] = field(default_factory=dict)
    layers: dict[str, Moment] = field(default_factory=dict)
    """When each was last taken or let go."""
    sources: dict[str, str] = field(default_factory=dict)
    holds: dict[str, Hold] = field(default_factory=dict)
    claims: dict[str, events.Claimed] = field(default_factory=dict)
    failures: dict[str, events.Released] = field(default_factory=dict)

    def claimant(self, name: str, now: float) -> str | None:
        claim = self.claims.get(name)
        return claim.node if claim and now <= claim.at + CLAIM_SILENCE else None

    def unneeded(self, now: float) -> set[str]:
        tagged = (layer for image in self.tags.values() for layer in image.layers)
        held = (layer for hold in self.holds.values() if hold.until > now for layer in hold.layers)
        return set(self.layers).difference(tagged, held)


def image_digest(layers: list[str], config: ImageConfig) -> str:
    text = json.dumps([layers, config.model_dump(exclude_defaults=True)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _name(tag: str) -> str:
    return tag if tag.startswith(SOURCES) else tag.partition(":")[0]


class Catalog:
    def __init__(self, sequence: int = 0, unread: int = 0) -> None:
        self.sequence = sequence
        self.unread = unread
        """The sequence number of the last event that was skipped as damaged."""
        self.projects: defaultdict[str, Project] = defaultdict(Project)
        self.layers: dict[str, Layer] = {}
        self.hooks: dict[int, str] = {}
        self.profiles: dict[str, Profile] = {}
        self.damaged: set[str] = set()
        self.nodes: set[str] = set()
        self.outcomes: OrderedDict[tuple[str, str], Problem | None] = OrderedDict()
        """Why each recent event was rejected, if it was, by project and id."""
        self.writers: dict[str, Writer] = {}
        self.retired: list[tuple[int, Layer]] = []

    def become(self, other: "Catalog") -> None:
        """Take over its state. Whoever holds this catalog, or one of its projects, sees the new."""
        for name in self.projects.keys() | other.projects.keys():
            for table in fields(Project):
                setattr(self.projects[name], table.name, getattr(other.projects[name], table.name))
        vars(self).update(vars(other), projects=self.projects)

    @property
    def rows(self) -> int:
        """About how many entries it has."""
        own = (len(getattr(project, table.name)) for project in self.projects.values() for table in fields(Project))
        return len(self.layers) + len(self.hooks) + len(self.profiles) + len(self.outcomes) + sum(own)

    def lookup(self, project: str, reference: str) -> Image | None:
        """Among the project's own images, then the built-in ones."""
        name, pinned, digest = reference.partition("@")
        for owner in (self.projects[project], self.projects[SYSTEM]):
            if pinned and not reference.startswith(SOURCES):
                image = owner.images.get(digest.removeprefix("sha256:"))
                if image and (not name or _name(name) in image.names):
                    return image
            elif image := owner.tags.get(full_tag(reference)):
                return image
        return None

    def missing(self, project: str, reference: str) -> NotFound:
        name = _name(reference.partition("@")[0])
        others = sorted(tag for tag in self.projects[project].tags if _name(tag) == name)
        hint = f"there is {', '.join(others[:5])}" if others else "`dsec image ls` lists what there is"
        if reference.startswith(SOURCES):
            hint = "a client imports it, with `dsec image import` or `images.add`"
        return NotFound(f"no image {reference!r}; {hint}")

    def info(self, name: str, image: Image) -> ImageInfo:
        layers = [self.layers[digest] for digest in dict.fromkeys(image.layers)]
        return ImageInfo(
            name=name,
            digest=image.digest,
            layers=image.layers,
            config=image.config,
            size=sum(layer.size for layer in layers),
            created=image.created,
            notes=list(dict.fromkeys(note for layer in layers for note in layer.notes)),
        )

    def owns(self, project: str, layer: str) -> bool:
        return layer in self.projects[project].layers or layer in self.projects[SYSTEM].layers

    def sound(self, digest: str | None) -> Layer | None:
        """The layer, if it exists and nothing that it needs is known to be damaged."""
        layer = self.layers.get(digest or "")
        return layer if layer and self.damaged.isdisjoint(layer.keys) else None

    def garbage(self, keys: Iterable[str]) -> list[str]:
        """Of these objects, listed before this state was reached, those that nothing will ever read."""
        layers = [*self.layers.values(), *(layer for _, layer in self.retired)]
        needed = {key for layer in layers for key in layer.keys}
        return [key for key in keys if key not in needed and key.partition(".")[0] not in self.writers]

    def apply(self, sequence: int, project: str, event: events.AnyEvent) -> None:
        self.sequence = sequence
        if self.outcomes.get((project, event.id), True) is None:
            return  # it has taken effect before
        self.outcomes[project, event.id] = None
        try:
            self._apply(project, event, Moment(sequence, event.at))
        except (NotFound, InfrastructureError) as error:
            self.outcomes[project, event.id] = Problem.of(error)
        if len(self.outcomes) > _REMEMBERED:
            self.outcomes.popitem(last=False)

    def _apply(self, name: str, event: events.AnyEvent, now: Moment) -> None:
        project = self.projects[name]
        match event:
            case events.Writing():
                if event.id == event.writer:
                    self.writers[event.writer] = Writer(event.node, now.sequence, now.at)
                elif writer := self.writers.get(event.writer):
                    self.writers[event.writer] = writer._replace(seen=now.at)
                else:
                    raise _given_up()
            case events.Written():
                self._written(project, event, now)
            case events.Held():
                self._require(name, event.layers)
                self._hold(project, event.holder, event.layers, now.at + event.seconds, now)
                if event.source:
                    project.sources[event.source] = event.layers[0]
            case events.Tagged():
                self._require(name, event.layers)
                self._tag(project, event, now)
            case events.Untagged():
                if not (image := self._untag(project, event.name, now)):
                    raise self.missing(name, event.name)
                if not any(_name(tag) == _name(event.name) for tag in image.tags):
                    image.names.discard(_name(event.name))
            case events.Swept():
                self._sweep(project, event, now)
            case events.Damaged():
                self.damaged.add(event.key)
            case events.Touched() if event.layer in self.layers:
                profile = self.profiles.setdefault(event.layer, Profile())
                if event.run in profile.runs or len(profile.runs) < PROFILED_RUNS:
                    profile.runs.add(event.run)
                    profile.chunks |= int.from_bytes(zlib.decompress(base64.b64decode(event.bitmap)), "little")
            case events.Claimed():
                claim = project.claims.get(event.name, event)
                if claim.node == event.node or claim.at + CLAIM_SILENCE < now.at:
                    project.claims[event.name] = event
                    project.failures.pop(event.name, None)
            case events.Released():
                project.claims.pop(event.name, None)
                if event.problem:
                    project.failures[event.name] = event
            case events.Joined():
                self.nodes.add(event.node)
                self.writers = {key: writer for key, writer in self.writers.items() if writer.node != event.node}

    def _require(self, project: str, layers: list[str]) -> None:
        for layer in layers:
            if not self.owns(project, layer):
                raise NotFound(f"no layer {layer}; gc may have removed it, so add the image again")

    def _written(self, project: Project, event: events.Written, now: Moment) -> None:
        if self.writers.pop(event.writer, None) is None:
            raise _given_up()
        if not (layer := event.layer):
            return
        if not self.sound(layer.digest):
            if old := self.layers.get(layer.digest):
                self.retired.append((now.sequence, old))
            self.layers[layer.digest] = layer
            self.hooks.update(dict.fromkeys(layer.hooks, layer.digest))
        project.layers[layer.digest] = now
        self._hold(project, event.holder, [layer.digest], now.at + IMPORT_HOLD, now)
        if event.source:
            project.sources[event.source] = layer.digest

    def _hold(self, project: Project, holder: str, layers: list[str], until: float, now: Moment) -> None:
        hold = project.holds.setdefault(holder, Hold())
        hold.layers.update(layers)
        hold.until = max(hold.until, until)
        _touch(project, layers, now)

    def _tag(self, project: Project, event: events.Tagged, now: Moment) -> None:
        self._untag(project, event.name, now)
        digest = image_digest(event.layers, event.config)
        image = project.images.setdefault(digest, Image(digest, event.layers, event.config, now.at))
        image.tags.add(event.name)
        image.names.add(_name(event.name))
        project.tags[event.name] = image
        project.holds.pop(event.holder, None)
        _touch(project, event.layers, now)

    def _untag(self, project: Project, tag: str, now: Moment) -> Image | None:
        if image := project.tags.pop(tag, None):
            image.tags.remove(tag)
            _touch(project, image.layers, now)
        return image

    def _sweep(self, project: Project, event: events.Swept, now: Moment) -> None:
        unneeded = project.unneeded(now.at).intersection(event.layers)
        dropped = {layer for layer in unneeded if project.layers[layer].sequence <= event.seen}
        for digest in sorted(dropped):
            del project.layers[digest]
            if not any(digest in other.layers for other in self.projects.values()):
                layer = self.layers.pop(digest)
                self.retired.append((now.sequence, layer))
                self.profiles.pop(digest, None)
                for hook in layer.hooks:
                    if self.hooks.get(hook) == digest:
                        del self.hooks[hook]
        project.images = {key: image for key, image in project.images.items() if dropped.isdisjoint(image.layers)}
        project.sources = {key: layer for key, layer in project.sources.items() if layer not in dropped}
        project.holds = {key: hold for key, hold in project.holds.items() if hold.until > now.at}
        self.writers = {key: writer for key, writer in self.writers.items() if writer.seen + WRITER_SILENCE > now.at}
        oldest = min((writer.began for writer in self.writers.values()), default=now.sequence)
        self.retired = [(sequence, layer) for sequence, layer in self.retired if sequence > oldest]


def _touch(project: Project, layers: list[str], now: Moment) -> None:
    project.layers.update((layer, now) for layer in layers if layer in project.layers)


def _given_up() -> InfrastructureError:
    return InfrastructureError("the conversion was silent for so long that gc gave it up; add the image again")
