"""What was measured. Every latency counts from the time at which the request was due, not from when it was sent."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from dsec.loadgen.shapes import Load
from dsec_schemas.errors import Error
from dsec_schemas.wire import Message, Model

POINTS = 200
"""Steps in a timeline."""


def percentile(ordered: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is always a time that was measured."""
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)]


class Latency(Model):
    """Seconds."""

    count: int
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self | None:
        if not (ordered := sorted(samples)):
            return None
        p50, p90, p99 = (percentile(ordered, percent) for percent in (50, 90, 99))
        return cls(count=len(ordered), p50=p50, p90=p90, p99=p99, max=ordered[-1])


class Point(Model):
    """Totals at one moment."""

    at: float
    offered: int
    started: int
    stopped: int
    latency: Latency | None
    """Of those that started since the point before."""


class Failures(Model):
    count: int
    example: str


class Report(Message):
    shape: str
    nodes: Literal["real", "simulated"]
    node_count: int
    job: str
    """The name of its sandboxes' job, or what those names start with."""
    requests: int
    offered: int
    started: int
    failures: dict[str, Failures]
    """By the step and the error's class, as in "create: NotFound"."""
    seconds: float
    """Until the last one had started."""
    rate: float
    """Starts a second."""
    create: Latency | None
    command: Latency | None
    """From its own start."""
    stop: Latency | None
    """From its own start, and only of those whose life ended during the load."""
    lag: float
    """The most that a request was sent after its time, because of the ramp or because the generator was busy."""
    stopped_early: str | None = None
    timeline: list[Point]

    @property
    def ok(self) -> bool:
        return self.started == self.offered and not self.failures and not self.stopped_early

    @property
    def title(self) -> str:
        return f"{self.shape} load on {self.node_count:,} {self.nodes} node{'s' * (self.node_count != 1)}"


@dataclass
class Tally:
    """Samples, as they come. Times are seconds from the start."""

    started: list[float] = field(default_factory=list)
    create: list[float] = field(default_factory=list)
    """The latency of each of `started`."""
    command: list[float] = field(default_factory=list)
    stopped: list[float] = field(default_factory=list)
    stop: list[float] = field(default_factory=list)
    failures: dict[str, Failures] = field(default_factory=dict)
    failed: Counter[str] = field(default_factory=Counter)
    lag: float = 0

    def fail(self, step: str, error: Error | str) -> None:
        kind = f"{step}: {type(error).__name__}" if isinstance(error, Error) else step
        self.failures.setdefault(kind, Failures(count=0, example=str(error))).count += 1
        self.failed[step] += 1

    def timeline(self, load: Load, seconds: float) -> list[Point]:
        due = [arrival.at for arrival in load.arrivals]
        offered = [0, *itertools.accumulate(arrival.size for arrival in load.arrivals)]
        points, before = [], 0
        for number in range(POINTS + 1):
            at = seconds * (number / POINTS)
            started = bisect.bisect_right(self.started, at)
            points.append(
                Point(
                    at=at,
                    offered=offered[bisect.bisect_right(due, at)],
                    started=started,
                    stopped=bisect.bisect_right(self.stopped, at),
                    latency=Latency.of(self.create[before:started]),
                )
            )
            before = started
        return points
