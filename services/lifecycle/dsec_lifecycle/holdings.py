"""What the projects hold over all shards, which is what quotas count.

A replica that owns every shard knows. Any other assigns under a quota only in a *turn*: it asks the others what they
hold, and from its asking to the turn's end it tells none of them the same. So of two turns, one counts all that the
other assigned. When two ask at once, the one that began later gives way and asks again. Nothing is stored, so a replica
that dies leaves nothing to recover.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping

from dsec_common.bus import Away
from dsec_common.changes import Changes
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.peers import PATIENCE, Peers
from dsec_lifecycle.shard import Shard
from dsec_schemas import subjects, wire
from dsec_schemas.projects import Held, Table
from dsec_schemas.quotas import UNBOUNDED, Budget, Room, Tally
from dsec_schemas.sandboxes import Spec

UNKNOWN = Room(0, "lifecycle's other replicas")


class Turn(wire.Message):
    ticket: tuple[int, str]
    """The lower goes first. The clocks need not agree."""


class Tallies(wire.Message):
    scopes: dict[str, Tally]


class _Blind(Budget):
    def room(self, scope: str, spec: Spec) -> Room:
        return UNKNOWN if self.bounded(scope) else UNBOUNDED


def _total(parts: Iterable[Mapping[str, Tally]]) -> dict[str, Tally]:
    total = defaultdict[str, Tally](Tally)
    for part in parts:
        for scope, tally in part.items():
            if tally.sandboxes:
                total[scope].merge(tally)
    return dict(total)


class Holdings:
    def __init__(self, journal: Journal, peers: Peers, table: Table) -> None:
        self._journal, self._peers, self._table, self._own = journal, peers, table, journal.state.held
        self._ticket: tuple[int, str] | None = None
        self._gave_way = False
        self._elsewhere: list[Tallies] | None = None
        """Known during a turn, and only while this replica has the shards that it had then."""
        self._shards: dict[int, Shard] = {}
        self._ended = Changes()
        peers.verbs.update(held=self._tell, turn=self._give_way)

    def budget(self) -> Budget:
        """It gives `UNKNOWN` where it would need a turn."""
        if self._journal.owns(None):
            return Budget(self._table, self._own)
        if self._elsewhere is None or self._shards != self._journal.owned:
            return _Blind(self._table, {})
        return Budget(self._table, _total([self._own, *(part.scopes for part in self._elsewhere)]))

    @contextlib.asynccontextmanager
    async def turn(self, scopes: Iterable[str]) -> AsyncIterator[None]:
        """Tries for one if any of these scopes needs it."""
        if not self._journal.owns(None) and any(map(Budget(self._table, {}).bounded, set(scopes))):
            self._ticket = ticket = time.time_ns(), self._peers.id
            with contextlib.suppress(Away):
                while self._elsewhere is None:
                    self._gave_way, self._shards = False, dict(self._journal.owned)
                    request = wire.encode(Turn(ticket=ticket))
                    parts = await self._peers.ask_others("turn", subjects.SYSTEM, request, Tallies)
                    self._elsewhere = None if self._gave_way else parts
        try:
            yield
        finally:
            self._ticket = self._elsewhere = None
            self._ended.announce()

    async def _give_way(self, _: str, data: bytes) -> Tallies:
        theirs = wire.decode(Turn, data).ticket
        await self._journal.catch_up()
        if not await self._ended.until(
            lambda: not self._ticket or (theirs < self._ticket and self._elsewhere is None), PATIENCE
        ):
            raise Away("this replica's own turn goes on")
        self._gave_way, tallies = True, Tallies(scopes=_total([self._own]))
        await self._journal.flush()
        return tallies

    async def _tell(self, _project: str, _data: bytes) -> Tallies:
        return Tallies(scopes=_total([self._own]))

    async def _all(self) -> dict[str, Tally]:
        return _total(part.scopes for part in await self._peers.gather("held", subjects.SYSTEM, b"", Tallies))

    async def over(self, scope: str) -> Mapping[str, Tally]:
        """Enough to judge a request of this scope by, with no promise that it stays so."""
        return (
            self._own if self._journal.owns(None) or not Budget(self._table, {}).bounded(scope) else await self._all()
        )

    async def report(self, _: object) -> Held:
        return Held(projects={scope: tally.amounts() for scope, tally in (await self._all()).items()})
