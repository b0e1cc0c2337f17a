"""Checkpoints: the state of one shard, from which the fold goes on without the events before it.

A checkpoint is taken in *parts* while the shard keeps working, so each part says how much of the log its batches show.
To restore one, restore every part, and apply the shard's events after the checkpoint's `position`.
"""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, cast

from dsec_schemas import events
from dsec_schemas.images import Root
from dsec_schemas.sandboxes import Spec
from dsec_schemas.state import Batch, Sandbox, State
from dsec_schemas.wire import Message, Model

PART_SIZE, RECORD_SIZE = 200_000, 100_000
"""Roughly, in bytes of JSON."""

_FIELDS = [field for field in dataclasses.fields(Sandbox) if field.name not in ("id", "batch")]
_plain = operator.attrgetter(*(field.name for field in _FIELDS if field.name != "problem"))


class Part(Message):
    """Some batches of one project. Many share a spec, but for the key, and a root."""

    project: str
    at: float = 0
    seen: events.Seen = (0, 0)
    specs: list[Spec] = []
    roots: list[Root | None] = []
    records: list[tuple[int, int, str | None, events.Record]] = []
    """Each after its places in `specs` and `roots`, and its key."""
    rejected: list[events.Rejected] = []

    def _whole(self) -> Iterator[tuple[Spec, Root | None, events.Record]]:
        for spec, root, key, record in self.records:
            keyed = self.specs[spec].model_copy(update={"key": key}) if key else self.specs[spec]
            yield keyed, self.roots[root], record

    def restore(self, state: State) -> None:
        for spec, root, record in self._whole():
            state.restore(self.project, spec, root, record, self.seen)
        for rejection in self.rejected:
            state.apply(rejection)

    def summaries(self) -> Iterator[events.Summary]:
        for spec, root, record in self._whole():
            yield events.Summary(
                at=self.at,
                project=self.project,
                batch=record["id"],
                spec=spec,
                root=root,
                record=record,
                seen=self.seen,
            )


class Checkpoint(Model):
    id: str
    position: int
    """Every part shows the shard's events up to this one."""
    through: int
    """No part shows a later one than this."""
    epoch: int
    at: float
    """When it was whole."""
    parts: int
    landmark: bool
    """It stays until the log is trimmed past it. Any other stays only while it is the newest."""


class Index(Message):
    """A shard's checkpoints, oldest first. One that is not listed here does not count."""

    checkpoints: list[Checkpoint] = []


def _records(batch: Batch) -> Iterator[tuple[events.Record, int]]:
    """Each with its rough size."""
    groups: dict[object, tuple[list[int], events.Alike]] = {}
    size = 0
    for number, sandbox in enumerate(batch.sandboxes):
        if not (group := groups.get(key := (_plain(sandbox), id(sandbox.problem)))):
            own: dict[str, Any] = {
                field.name: value for field in _FIELDS if (value := getattr(sandbox, field.name)) != field.default
            }
            group = groups[key] = [], cast(events.Alike, own)
            size += 200 + 4 * (len(sandbox.refusal or "") + (len(sandbox.problem.message) if sandbox.problem else 0))
        group[0].append(number)
        size += 6
        if size > RECORD_SIZE or number + 1 == len(batch.sandboxes):
            record = events.Record(
                id=batch.id,
                created_at=batch.created_at,
                deadline=batch.deadline,
                over_quota=batch.over_quota,
                requests=list(batch.requests),
                groups=list(groups.values()),
            )
            yield record, size + 200 + sum(map(len, batch.requests))
            groups, size = {}, 0


def parts(batches: Iterable[Batch]) -> Iterator[Part]:
    """They share nothing that changes with the batches. The caller fills in `at` and `seen`."""
    for project, own in itertools.groupby(batches, lambda batch: batch.project):
        part, size = Part(project=project), 0
        specs: dict[str, int] = {}
        roots: dict[str, int] = {}
        for batch in own:
            spec, root = batch.spec.model_dump_json(exclude={"key"}), batch.root.model_dump_json() if batch.root else ""
            for record, weight in _records(batch):
                if size > PART_SIZE:
                    yield part
                    part, size, specs, roots = Part(project=project), 0, {}, {}
                if spec not in specs:
                    specs[spec], size = len(specs), size + len(spec)
                    part.specs.append(batch.spec.model_copy(update={"key": None}))
                if root not in roots:
                    roots[root], size = len(roots), size + len(root)
                    part.roots.append(batch.root)
                part.records.append((specs[spec], roots[root], batch.spec.key, record))
                size += weight + len(batch.spec.key or "")
        yield part


def rejections(rejected: Iterable[events.Rejected]) -> Iterator[Part]:
    for project, own in itertools.groupby(rejected, lambda event: event.project):
        while some := list(itertools.islice(own, 50)):
            yield Part(project=project, rejected=some)
