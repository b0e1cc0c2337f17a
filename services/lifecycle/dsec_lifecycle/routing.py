"""Getting each request to the replica that can answer it. A replica that owns every shard passes nothing on."""

import asyncio
import functools
import time
import zlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from dsec_common import bus, consumer
from dsec_lifecycle.admission import Admission, address
from dsec_lifecycle.history import History, read_blob, read_steps
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.overview import Overviews
from dsec_lifecycle.peers import PAUSE, Peers, patiently
from dsec_lifecycle.queries import UNREAD, Located, Queries, merge_listings
from dsec_lifecycle.survey import survey
from dsec_lifecycle.upkeep import Upkeep
from dsec_schemas import streams, subjects, wire
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.events import ReadEvents
from dsec_schemas.images import Mount
from dsec_schemas.overview import Members, Overview
from dsec_schemas.sandboxes import LONG_POLL, SHARDS, Cancel, Get, Info, Listing, Outcomes, Wait, shard_for, shard_named
from dsec_schemas.trajectories import ReadSteps
from dsec_schemas.usage import Survey

M = TypeVar("M", bound=wire.Model)


class Router:
    def __init__(
        self,
        journal: Journal,
        peers: Peers,
        admission: Admission,
        queries: Queries,
        overviews: Overviews,
        upkeep: Upkeep,
    ) -> None:
        self._journal, self._bus, self._peers, self._queries = journal, journal.bus, peers, queries
        self._admit = consumer.acknowledging(admission.admit)
        history = History(journal)
        self._of_shard: dict[str, tuple[Callable[[str, bytes, int], Awaitable[wire.Model]], type[wire.Model]]] = {
            "wait": (queries.wait, Outcomes),
            "cancel": (queries.cancel, wire.Empty),
            "get": (queries.get, Info),
            "stop": (queries.stop, wire.Empty),
        }
        peers.verbs.update(locate=queries.locate, list=queries.listing, layers=queries.layers)
        peers.verbs.update(overview=overviews.count, members=overviews.members)
        self._verbs: dict[str, Callable[[str, bytes], Awaitable[bus.Reply]]] = {
            "wait": self._wait,
            "cancel": self._cancel,
            "get": functools.partial(self._about_sandbox, "get"),
            "stop": functools.partial(self._about_sandbox, "stop"),
            "list": self._merging("list", Listing, merge_listings),
            "layers": self._merging("layers", Mount, _merge_layers),
            "overview": self._merging("overview", Overview, Overview.merge),
            "members": self._merging("members", Members, Members.merge),
            "top": lambda project, data: survey(
                journal.bus, upkeep.beats, Survey(job=wire.decode(Survey, data).job, project=project)
            ),
            "trajectory": lambda project, data: read_steps(journal, project, wire.decode(ReadSteps, data)),
            "blob": lambda project, data: read_blob(journal, project, wire.decode(ReadSteps, data)),
            "events": lambda project, data: history.read(project, wire.decode(ReadEvents, data)),
        }
        self._listening: dict[int, list[Subscription]] = {}
        self._moved = asyncio.Event()
        journal.heirs.append(lambda _: self._moved.set())
        journal.mourners.append(self._moved.set)

    async def open(self) -> None:
        await self.serve(subjects.lifecycle("*", "*"), self._handle)
        await consumer.share(self._bus, streams.REQUESTS, "lifecycle", self._route)

    async def serve(self, subject: str, handler: Callable[[Msg], Awaitable[bus.Reply]]) -> None:
        """Every replica hears it, and one answers. In a queue group, a stalled one would keep taking requests."""
        answer = bus.answering(self._bus, handler)

        async def receive(message: Msg) -> None:
            if self._peers.speaks_for(zlib.crc32(message.reply.encode()) % SHARDS):
                await answer(message)

        await self._bus.subscribe(subject, cb=receive)

    async def run(self) -> None:
        """Listen on the subjects of the shards that this replica owns."""
        while True:
            await self._moved.wait()
            self._moved.clear()
            for shard in range(SHARDS):
                if not self._journal.owns(shard):
                    for subscription in self._listening.pop(shard, ()):
                        await subscription.unsubscribe()
                elif shard not in self._listening:
                    self._listening[shard] = [
                        await bus.serve(self._bus, subjects.shard("*", shard, "*"), self._handle_direct),
                        await self._bus.subscribe(subjects.admit("*", shard), cb=self._take_over),
                    ]

    async def _route(self, message: Msg) -> None:
        """The owner acknowledges it to JetStream, which sends it again if that does not happen."""
        if self._journal.owns(None) or self._journal.owns(shard := address(message)[1]):
            await self._admit(message)
        elif self._peers.owner(shard) and len(message.data) <= wire.MAX_MESSAGE:
            both = b"%b\n%b" % (message.reply.encode(), message.data)  # the server takes no such reply subject from us
            await self._bus.publish(subjects.admit(subjects.project_of(message.subject), shard), both)
        else:
            await consumer.postpone(message)

    async def _take_over(self, message: Msg) -> None:
        reply, _, message.data = message.data.partition(b"\n")
        message.reply = reply.decode()
        await self._admit(message)

    async def _handle(self, message: Msg) -> bus.Reply:
        verb = message.subject.rpartition(".")[2]
        if verb not in self._verbs:
            raise InvalidRequest(f"lifecycle has no request {verb!r}; it has {', '.join(self._verbs)}")
        return await self._verbs[verb](subjects.project_of(message.subject), message.data)

    async def _handle_direct(self, message: Msg) -> bus.Reply:
        _, project, _, shard, verb = message.subject.split(".")
        if verb not in self._of_shard:
            raise InvalidRequest(f"a shard has no request {verb!r}; it has {', '.join(self._of_shard)}")
        return await self._here(verb, project, message.data, int(shard))

    async def _here(self, verb: str, project: str, data: bytes, shard: int) -> wire.Model:
        owned = self._journal.require(shard)
        try:
            return await self._of_shard[verb][0](project, data, shard)
        finally:  # an error too is worth nothing then
            if owned.closed:
                raise bus.Away(f"shard {shard} has changed hands")

    async def _at_owner(self, verb: str, project: str, data: bytes, shard: int) -> wire.Model:
        async def attempt() -> wire.Model:
            if self._journal.owns(shard):
                return await self._here(verb, project, data, shard)
            try:
                answer = await bus.send(self._bus, subjects.shard(project, shard, verb), data, LONG_POLL + 1, project)
            except bus.Unanswered as error:
                raise bus.Away(str(error)) from None
            return wire.decode_reply(self._of_shard[verb][1], answer)[0]

        return await patiently(attempt)

    async def _about_sandbox(self, verb: str, project: str, data: bytes) -> wire.Model:
        return await self._at_owner(verb, project, data, shard_named(wire.decode(Get, data).id) or 0)

    async def _locate(self, project: str, request: str) -> int | None:
        """Only its key, if it has one, would say which shard a request is in."""
        found = await self._peers.gather("locate", project, wire.encode(Wait(request=request)), Located)
        return next((one.shard for one in found if one.shard is not None), None)

    async def _wait(self, project: str, data: bytes) -> wire.Model:
        request, began = wire.decode(Wait, data).request, time.monotonic()
        if self._journal.owns(None):
            return await self._queries.wait(project, data, None)
        while (shard := await self._locate(project, request)) is None:
            if (waited := time.monotonic() - began) > 1:
                return UNREAD
            await asyncio.sleep(min(PAUSE, waited))
        return await self._at_owner("wait", project, data, shard)

    async def _cancel(self, project: str, data: bytes) -> wire.Model:
        shard = await self._locate(project, request := wire.decode(Cancel, data).request)
        return await self._at_owner("cancel", project, data, shard_for(project, request) if shard is None else shard)

    def _merging(
        self, verb: str, reply: type[M], merge: Callable[[list[M]], M]
    ) -> Callable[[str, bytes], Awaitable[M]]:
        async def handle(project: str, data: bytes) -> M:
            parts = await self._peers.gather(verb, project, data, reply)
            return merge(parts) if len(parts) > 1 else parts[0]

        return handle


def _merge_layers(parts: list[Mount]) -> Mount:
    return Mount(layers=list({layer for part in parts for layer in part.layers}))
