"""The event log, from a cluster or from an exported file, and the state that it folds to.

A *record* is an event as JSON, with its `sequence` added and the values of its variables hidden. A trimmed log begins
with records of sequence 0: one `trimmed`, and a `summary` in place of each batch's expired events.
"""

import math
import re
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict, get_args

from pydantic_core import to_json

from dsec import text_files
from dsec.connection import Connection
from dsec_schemas import events, wire
from dsec_schemas.errors import InvalidRequest, NotFound
from dsec_schemas.sandboxes import MAX_BATCH, Get
from dsec_schemas.state import State

Record = dict[str, Any]

SKEW = 60
"""Seconds by which the times in a log may be out of order, since each writer has its own clock."""

KINDS: dict[str, type[events.Readable]] = {
    kind.model_fields["type"].default: kind for kind in get_args(events.Readable)
}


class Filters(TypedDict, total=False):
    sandbox: str | None
    job: str | None
    node: str | None
    types: Sequence[str]
    since: float | None
    """Unix time."""
    until: float | None


def expired(trimmed: Record) -> NotFound:
    since = datetime.fromtimestamp(trimmed["at"]).isoformat(" ", "milliseconds")
    return NotFound(f"that is before what the log keeps, which begins at {since}, after event {trimmed['through']}")


class Selection:
    """Which records are wanted. It learns from them which belong to a job, so it must see them all, in order."""

    def __init__(
        self,
        sandbox: str | None = None,
        job: str | None = None,
        node: str | None = None,
        types: Sequence[str] = (),
        since: float | None = None,
        until: float | None = None,
    ) -> None:
        self.types = {name.strip().lower() for name in ([types] if isinstance(types, str) else types)}
        if unknown := self.types - KINDS.keys():
            raise InvalidRequest(f"no event has the type {min(unknown)!r}; the types are {', '.join(KINDS)}")
        for name in (sandbox, job, node):
            if name is not None:
                wire.build(Get, id=name)
        self.sandbox, self.job, self.node = sandbox, job, node
        self.since, self.until = since or 0, math.inf if until is None else until
        self._batches: set[str] = set()

    def wants(self, record: Record) -> bool:
        if record["type"] == "trimmed":
            if self.until < record["at"]:
                raise expired(record)
            return self.since <= record["at"] and (not self.types or "trimmed" in self.types)
        if self.job and record.get("spec", {}).get("job") == self.job:
            self._batches.add(record["batch"])
        return (
            self.since <= record["at"] <= self.until
            and (not self.types or record["type"] in self.types)
            and self.node in (None, record["node"])
            and (not self.job or record["batch"] in self._batches)
            and (not self.sandbox or events.concerns(record, self.sandbox))
        )

    def request(self, after: int, follow: bool) -> events.ReadEvents:
        """Has the cluster leave out what it can."""
        if self.job:
            return wire.build(events.ReadEvents, sandbox=self.sandbox, follow=follow)
        only = min(self.types) if len(self.types) == 1 else None
        hints = {"sandbox": self.sandbox, "type": only, "node": self.node, "since": max(0, self.since - SKEW)}
        return wire.build(events.ReadEvents, after=after, follow=follow, **{k: v for k, v in hints.items() if v})


async def read(
    connection: Connection, selection: Selection, *, after: int | None = 0, follow: bool = False
) -> AsyncGenerator[Record, None]:
    """The project's records after a sequence number, or from now if that is None."""
    if after is None:
        after = (await connection.lifecycle("events", events.ReadEvents(after=-1), events.EventPage)).next
    request = selection.request(after, follow)
    while True:
        page = await connection.lifecycle("events", request, events.EventPage)
        for record in page.items:
            if record["type"] == "trimmed" and 0 < after < record["through"]:
                raise expired(record)
            if selection.wants(record) and (record["sequence"] > after or not after):
                yield record
        if page.items and min(record["at"] for record in page.items) > selection.until + SKEW:
            return
        if not (page.more or (follow and time.time() < selection.until)):
            return
        request.after, request.cursor = page.next, page.cursor


def read_file(path: Path, selection: Selection, *, after: int = 0) -> Iterator[Record]:
    """The records that `dsec events` wrote. A repeated one is dropped, so exports that overlap may be joined."""
    last, seen = 0, set()
    for number, line in text_files.lines(path):
        record = text_files.json_object(path, number, line)
        try:
            if type(sequence := record.get("sequence")) is not int or not isinstance(record.get("at"), int | float):
                raise InvalidRequest("it needs a `sequence` and an `at`, both numbers")
            record = event_of(record).model_dump(mode="json", exclude_none=True) | {"sequence": sequence}
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}, line {number}, is not an event from `dsec events`: {error}") from None
        if record["type"] in ("trimmed", "summary"):
            if not last and selection.wants(record) and not after:  # in a later export, they repeat the earlier one
                yield record
        elif sequence > last:
            seen.add(last := sequence)
            if selection.wants(record) and sequence > after:
                yield record
        elif sequence not in seen:
            raise InvalidRequest(f"{path}, line {number}: event {sequence} follows event {last}; sort by `sequence`")


def event_of(record: Record) -> events.Readable:
    if not (kind := KINDS.get(str(record.get("type")))):
        raise InvalidRequest(f"no event has the type {str(record.get('type'))[:40]!r}")
    if record.get("v", 1) != 1:
        raise InvalidRequest(f"it has the format version {str(record['v'])[:20]}, and this dsec reads version 1")
    event = wire.decode(kind, to_json({name: value for name, value in record.items() if name != "sequence"}))
    if not (re.match("[0-9a-f]{2}", event.batch) and 0 <= event.at < 8e9 and getattr(event, "count", 0) <= MAX_BATCH):
        raise InvalidRequest("its `batch`, `at` or `count` is out of range")
    return event


class Rebuilt:
    """The services' own fold, over records."""

    def __init__(self) -> None:
        self.state = State()
        self.last: Record | None = None
        self.events = 0
        self.orphans: set[str] = set()
        """Sandboxes that have events but no admission: the log was filtered, or its start has expired."""

    def apply(self, record: Record) -> events.Readable:
        self.state.apply(event := event_of(record), record["sequence"])
        if event.type == "trimmed":
            self.last = record | {"sequence": event.through}
        elif event.type != "summary":
            self.last = record
            self.events += 1
        if isinstance(event, events.About):
            if not (batch := self.state.batches.get(event.batch)):
                self.orphans.update(event.ids)
            elif batch.project != event.project:
                raise InvalidRequest(f"event {record['sequence']} names another project than its sandboxes' admission")
        return event
