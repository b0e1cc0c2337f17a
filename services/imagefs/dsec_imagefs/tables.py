"""A catalog as tables of plain rows, which is what a checkpoint stores."""

import itertools
from collections.abc import Iterator
from typing import Any

from dsec_imagefs import events
from dsec_imagefs.catalog import Catalog, Hold, Image, Moment, Profile, Writer
from dsec_schemas.images import ImageConfig
from dsec_schemas.wire import Message, Problem

ROWS = 500
"""So many are encoded or decoded in one go."""


class Slice(Message):
    """Some rows of one table."""

    layers: dict[str, events.Layer] = {}
    hooks: dict[int, str] = {}
    profiles: dict[str, tuple[tuple[str, ...], str]] = {}
    """The runs, and the chunks in hex."""
    damaged: list[str] = []
    nodes: list[str] = []
    outcomes: list[tuple[tuple[str, str], Problem | None]] = []
    writers: dict[str, Writer] = {}
    retired: list[tuple[int, events.Layer]] = []

    project: str | None = None
    """Whose the tables below are."""
    images: dict[str, tuple[list[str], ImageConfig, float, tuple[str, ...]]] = {}
    """The layers, the config, when it was made, and its names."""
    tags: dict[str, str] = {}
    owned: dict[str, Moment] = {}
    sources: dict[str, str] = {}
    holds: dict[str, tuple[tuple[str, ...], float]] = {}
    claims: dict[str, events.Claimed] = {}
    failures: dict[str, events.Released] = {}

    def restore(self, catalog: Catalog) -> None:
        catalog.layers.update(self.layers)
        catalog.hooks.update(self.hooks)
        catalog.profiles.update((key, Profile(set(runs), int(bits, 16))) for key, (runs, bits) in self.profiles.items())
        catalog.damaged.update(self.damaged)
        catalog.nodes.update(self.nodes)
        catalog.outcomes.update(self.outcomes)
        catalog.writers.update(self.writers)
        catalog.retired += self.retired
        if self.project is None:
            return
        project = catalog.projects[self.project]
        for digest, (layers, config, created, names) in self.images.items():
            project.images[digest] = Image(digest, layers, config, created, set(), set(names))
        for tag, digest in self.tags.items():
            project.tags[tag] = project.images[digest]
            project.tags[tag].tags.add(tag)
        project.layers.update(self.owned)
        project.sources.update(self.sources)
        project.holds.update((key, Hold(set(layers), until)) for key, (layers, until) in self.holds.items())
        project.claims.update(self.claims)
        project.failures.update(self.failures)


class Tables:
    """A copy that later events leave alone. It shares with the catalog only what the fold never changes in place."""

    def __init__(self, catalog: Catalog) -> None:
        self.sequence, self.unread = catalog.sequence, catalog.unread
        self._tables: dict[str | None, dict[str, Any]] = {}
        self._tables[None] = {
            "layers": catalog.layers.copy(),
            "hooks": catalog.hooks.copy(),
            "profiles": {key: (tuple(one.runs), f"{one.chunks:x}") for key, one in catalog.profiles.items()},
            "damaged": list(catalog.damaged),
            "nodes": list(catalog.nodes),
            "outcomes": list(catalog.outcomes.items()),
            "writers": catalog.writers.copy(),
            "retired": catalog.retired.copy(),
        }
        for name, own in catalog.projects.items():
            self._tables[name] = {
                "images": {
                    key: (one.layers, one.config, one.created, tuple(one.names)) for key, one in own.images.items()
                },
                "tags": {tag: image.digest for tag, image in own.tags.items()},
                "owned": own.layers.copy(),
                "sources": own.sources.copy(),
                "holds": {key: (tuple(one.layers), one.until) for key, one in own.holds.items()},
                "claims": own.claims.copy(),
                "failures": own.failures.copy(),
            }

    def slices(self) -> Iterator[Slice]:
        for project, tables in self._tables.items():
            for name, table in tables.items():
                rows = iter(table.items() if isinstance(table, dict) else table)
                while some := type(table)(itertools.islice(rows, ROWS)):
                    yield Slice.model_construct(project=project, **{name: some})
