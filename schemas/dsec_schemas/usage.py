"""What sandboxes, jobs and nodes really use."""

import operator
from collections.abc import Callable
from typing import Self

from dsec_schemas.fields import Name
from dsec_schemas.wire import Message, Model

BUSIEST, MAX_JOBS = 20, 1000
"""A `Top` names this many sandboxes and jobs, the largest, so that it fits in one message."""


class Usage(Message):
    """The answer to a sandbox's `usage`, which neither resumes it nor counts as activity."""

    sandboxes: int = 0
    cpu_seconds: float = 0
    memory: int = 0
    """Bytes, with the page cache that it was the first to read."""
    disk: int = 0
    pids: int = 0
    cpu_pressure: float = 0
    """The percentage of the last ten seconds in which a process waited. Of a job: its worst sandbox's."""
    memory_pressure: float = 0
    io_pressure: float = 0

    def __add__(self, other: Self) -> Self:
        ours, theirs = self.__dict__, other.__dict__
        return self.model_copy(update={name: how(ours[name], theirs[name]) for name, how in _COMBINE.items()})


_COMBINE: dict[str, Callable[[float, float], float]] = {
    name: max if name.endswith("pressure") else operator.add for name in Usage.model_fields if name != "v"
}


class Survey(Message):
    """`lifecycle.top`. Lifecycle asks each keeper the same, with the project filled in."""

    job: Name | None = None
    project: str | None = None


class NodeUsage(Model):
    usage: Usage
    """Its memory leaves out the page cache. Its disk is that of the sandboxes that were asked about."""
    memory_budget: int
    room: int
    nearest_limit: str


class Top(Message):
    nodes: dict[str, NodeUsage] = {}
    jobs: dict[str, Usage] = {}
    """Sandboxes without a job are under the empty name."""
    busiest: dict[str, Usage] = {}
    """The sandboxes that hold the most memory."""

    def add(self, job: str, usage: Usage) -> None:
        self.jobs[job] = self.jobs[job] + usage if job in self.jobs else usage

    def trim(self) -> None:
        self.busiest, self.jobs = _largest(self.busiest, BUSIEST), _largest(self.jobs, MAX_JOBS)


def _largest(rows: dict[str, Usage], count: int) -> dict[str, Usage]:
    return dict(sorted(rows.items(), key=lambda item: -item[1].memory)[:count])
