"""Lifecycle's replicas: who is alive, who owns which shards, and requests to all of them.

Each says what it has, and each works out the same division from that. It gives up what is not its share, and claims
those of its share that no living replica has. None of this need be exact: in the log, the later claim wins.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from nats.aio.msg import Msg

from dsec_common import bus
from dsec_common.changes import Changes
from dsec_common.service import background
from dsec_lifecycle.journal import Journal
from dsec_schemas import subjects, wire
from dsec_schemas.fields import new_id
from dsec_schemas.inbox import NobodyListens
from dsec_schemas.sandboxes import SHARDS

T = TypeVar("T")
M = TypeVar("M", bound=wire.Model)
Handler = Callable[[str, bytes], Awaitable[wire.Model]]
TICK = 0.25
SUSPECT, SILENT = 3, 20
"""After so many ticks of silence a replica is asked whether it is connected, and after so many it counts as dead."""
PATIENCE, PAUSE = 5.0, 0.05


class Presence(wire.Message):
    replica: str
    shards: list[int]


class Covered(wire.Message):
    """Before a replica's answer: the shards that it speaks for."""

    shards: list[int]


@dataclass
class Peer:
    shards: list[int]
    silence: int = 0


def divide(holdings: Mapping[str, Collection[int]]) -> dict[str, list[int]]:
    """Even shares, in which each replica keeps what it can of what it has."""
    names = sorted(holdings)
    sizes = {name: SHARDS // len(names) + (number < SHARDS % len(names)) for number, name in enumerate(names)}
    free, shares = set(range(SHARDS)), {}
    for name in names:
        shares[name] = sorted(free.intersection(holdings[name]))[: sizes[name]]
        free.difference_update(shares[name])
    rest = iter(sorted(free))
    return {name: share + [next(rest) for _ in range(sizes[name] - len(share))] for name, share in shares.items()}


class Peers:
    def __init__(self, journal: Journal, replicated: bool) -> None:
        self._journal, self._bus, self._replicated = journal, journal.bus, replicated
        self.id = new_id()
        self._others: dict[str, Peer] = {}
        self._changes, self._changed = Changes(), False
        self.verbs: dict[str, Handler] = {"here": self._here}

    async def open(self) -> None:
        """Returns once every shard is claimed, or after a while if there are other replicas."""
        gained = Changes()
        self._journal.heirs.append(lambda _: gained.announce())
        if self._replicated:
            await bus.serve(self._bus, subjects.peer("*", self.id, "*"), self._answer)
            await self._bus.subscribe(subjects.PRESENCE, cb=self._hear)
            background(self._keep_watch(), vital=True)
            await asyncio.sleep(2 * TICK)
        background(self._keep_share(), vital=True)
        while not await gained.until(lambda: self._journal.owned.keys() >= self._share(), 2) and not self._replicated:
            pass

    def owner(self, shard: int) -> str | None:
        """Among the others."""
        return next((name for name, peer in self._others.items() if shard in peer.shards), None)

    def speaks_for(self, shard: int) -> bool:
        """Its owner does, unless that is silent. Else all do: every request may be carried out twice."""
        return (
            shard in self._journal.claimed or not (owner := self.owner(shard)) or self._others[owner].silence >= SUSPECT
        )

    def _share(self) -> set[int]:
        holdings = {name: peer.shards for name, peer in self._others.items()}
        return set(divide(holdings | {self.id: list(self._journal.claimed)})[self.id])

    def _stir(self) -> None:
        self._changed = True
        self._changes.announce()

    async def _keep_share(self) -> None:
        while True:
            self._changed, share, claimed = False, self._share(), set(self._journal.claimed)
            if surplus := claimed - share:
                self._journal.give_up(surplus, "they are another replica's share")
            for shard in share - claimed:
                if not self.owner(shard) and self._bus.is_connected:
                    self._journal.adopt(shard)
            if claimed != self._journal.claimed.keys():
                await self._say()
            await self._changes.until(lambda: self._changed, TICK)

    async def _say(self) -> None:
        if self._replicated and self._bus.is_connected:
            presence = Presence(replica=self.id, shards=sorted(self._journal.claimed))
            await self._bus.publish(subjects.PRESENCE, wire.encode(presence))

    async def _hear(self, message: Msg) -> None:
        presence = wire.decode(Presence, message.data)
        if presence.replica != self.id:
            before, self._others[presence.replica] = self._others.get(presence.replica), Peer(presence.shards)
            if not before or before.shards != presence.shards:
                self._stir()

    async def _keep_watch(self) -> None:
        """Silence counts in ticks, so that our own stall or outage takes nobody's shards."""
        while True:
            await self._say()
            await asyncio.sleep(TICK)
            for name, peer in list(self._others.items()):
                peer.silence = peer.silence + 1 if self._bus.is_connected else 0
                if peer.silence >= SILENT:
                    self._bury(name, peer)
                elif peer.silence >= SUSPECT:
                    background(self._probe(name, peer))

    async def _probe(self, name: str, peer: Peer) -> None:
        with contextlib.suppress(bus.Unanswered):
            try:
                await bus.send(self._bus, subjects.peer(subjects.SYSTEM, name, "here"), b"", TICK)
            except NobodyListens:
                self._bury(name, peer)

    def _bury(self, name: str, peer: Peer) -> None:
        if self._others.get(name) is peer:
            del self._others[name]
            self._stir()

    async def _here(self, _project: str, _data: bytes) -> wire.Empty:
        return wire.Empty()

    async def _local(self, verb: str, project: str, data: bytes) -> tuple[list[int], wire.Model]:
        owned = dict(self._journal.owned)
        try:
            reply = await self.verbs[verb](project, data)
        finally:  # an error too is worth nothing then
            if owned != self._journal.owned:
                raise bus.Away("shards have changed hands")
        return list(owned), reply

    async def _answer(self, message: Msg) -> bus.Reply:
        verb, project = message.subject.rpartition(".")[2], subjects.project_of(message.subject)
        shards, reply = await self._local(verb, project, message.data)
        return Covered(shards=shards), wire.encode(reply)

    async def ask(self, replica: str, verb: str, project: str, data: bytes, reply: type[M]) -> tuple[list[int], M]:
        try:
            answer = await bus.send(self._bus, subjects.peer(project, replica, verb), data, PATIENCE, project)
        except bus.Unanswered as error:
            raise bus.Away(str(error)) from None
        covered, body = wire.decode_reply(Covered, answer)
        return covered.shards, wire.decode(reply, body)

    def _owners(self) -> list[str]:
        """The others that have shards, if it is worth asking them."""
        owners = {name: peer for name, peer in self._others.items() if peer.shards}
        self._require_all(peer.shards for peer in owners.values() if peer.silence < SUSPECT)
        return list(owners)

    def _require_all(self, others: Iterable[list[int]]) -> None:
        if sorted(itertools.chain(self._journal.owned, *others)) != list(range(SHARDS)):
            raise bus.Away("shards are changing hands")

    async def ask_others(self, verb: str, project: str, data: bytes, reply: type[M]) -> list[M]:
        """Raises `Away` unless the answers are for exactly the shards that this replica does not own."""
        answers = await asyncio.gather(*(self.ask(name, verb, project, data, reply) for name in self._owners()))
        self._require_all(shards for shards, _ in answers)
        return [answer for _, answer in answers]

    async def gather(self, verb: str, project: str, data: bytes, reply: type[M]) -> list[M]:
        """The answers of all replicas, which cover each shard once."""

        async def attempt() -> list[M]:
            others = [] if self._journal.owns(None) else await self.ask_others(verb, project, data, reply)
            _, mine = await self._local(verb, project, data)
            assert isinstance(mine, reply)
            return [mine, *others]

        return await patiently(attempt)


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Outlasts shards changing hands."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return await attempt()
        except bus.Away:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(PAUSE)
