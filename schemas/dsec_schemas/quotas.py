"""How many more sandboxes the quotas allow, with no clock and no I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dsec_schemas.projects import Amounts, Quota, Table
from dsec_schemas.sandboxes import Spec


def _millis(cores: float) -> int:
    return round(cores * 1000)


@dataclass(slots=True)
class Tally:
    """What sandboxes hold. Whole numbers, so that the sum is exact in any order."""

    sandboxes: int = 0
    millicores: int = 0
    memory: int = 0

    def add(self, spec: Spec, count: int) -> None:
        self.sandboxes += count
        self.millicores += count * _millis(spec.cpu)
        self.memory += count * spec.memory

    def merge(self, other: "Tally") -> None:
        self.sandboxes += other.sandboxes
        self.millicores += other.millicores
        self.memory += other.memory

    def amounts(self) -> Amounts:
        return Amounts(sandboxes=self.sandboxes, cpu=self.millicores / 1000, memory=self.memory)


class Room(NamedTuple):
    fits: float
    """How many more such sandboxes."""
    bound: str = ""
    """The quota that allows no more."""


UNBOUNDED = Room(math.inf)


class Budget:
    """The quotas against what each scope holds at one moment, and against what has been taken since."""

    def __init__(self, table: Table, held: Mapping[str, Tally]) -> None:
        self._table, self._held = table, held
        self._families: dict[str, Tally] = {}

    def _bounds(self, scope: str) -> list[tuple[str, Quota, Tally]]:
        bounds = [
            (name, quota)
            for name, quota in self._table.bounds(scope)
            if not (quota.sandboxes is None and quota.cpu is None and quota.memory is None)
        ]
        if bounds and not self._families:
            for holder, tally in self._held.items():
                for name in self._table.lineage(holder):
                    self._families.setdefault(name, Tally()).merge(tally)
        return [(name, quota, self._families.setdefault(name, Tally())) for name, quota in bounds]

    def bounded(self, scope: str) -> bool:
        return bool(self._bounds(scope))

    def room(self, scope: str, spec: Spec) -> Room:
        """One grader may pass a full quota. Else agents that fill it would each wait for another to end."""
        room, spare = UNBOUNDED, spec.is_grader
        for name, quota, used in self._bounds(scope):
            for limit, held, each, scale, unit in (
                (quota.sandboxes, used.sandboxes, 1, 1, "sandboxes"),
                (quota.cpu, used.millicores, _millis(spec.cpu), 1000, "cores"),
                (quota.memory, used.memory, spec.memory, 1, "bytes of memory"),
            ):
                if limit is not None and (fits := max(0, (round(limit * scale) - held) // each + spare)) < room.fits:
                    figures = f"{held / scale:,.15g} of {limit:,.15g} {unit} in use"
                    need = f", and it needs {each / scale:,.15g}" * (unit != "sandboxes")
                    room = Room(fits, f"the quota of project {name!r} ({figures}{need})")
        return room

    def take(self, scope: str, spec: Spec, count: int) -> None:
        for _, _, used in self._bounds(scope):
            used.add(spec, count)
