"""What sandboxes, jobs and nodes really use."""

from typing import Self

from dsec_schemas.fields import Name
from dsec_schemas.wire import Message, Model

BUSIEST = 20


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
        combine = {name: max if name.endswith("pressure") else sum for name in Usage.model_fields if name != "v"}
        return self.model_copy(
            update={name: how((getattr(self, name), getattr(other, name))) for name, how in combine.items()}
        )


class Survey(Message):
    """`lifecycle.top`. Lifecycle asks each keeper the same, with the project filled in."""

    job: Name | None = None
    project: str | None = None


class NodeUsage(Model):
    usage: Usage
    """Its memory leaves out the page cache."""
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
        self.busiest = dict(sorted(self.busiest.items(), key=lambda item: -item[1].memory)[:BUSIEST])
