"""A project or a job at a glance, in an answer whose size does not grow with the number of sandboxes.

Each scope is counted by itself. So all that is counted is a sparse table, and tables add up.
Time is cut into *bins*: bin `n` begins `n * step` seconds after 1970.

A sandbox has *tags*: its state or else its ending; `grader` or `episode`; `passed` or `not_passed` once it has been
graded; each kind of violation, and `violations` for any; and `suspect` if it passed with a violation.
"""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field

from dsec_schemas.fields import Name
from dsec_schemas.wire import Message, Model

K = TypeVar("K")

BINS, LONGEST_WINDOW = 60, 3600
MAX_JOBS, MAX_REASONS, MAX_NODES, MEMBERS = 200, 12, 500, 50
PER_DOUBLING = 8
"""Latency bucket `n` holds times near `2 ** (n / 8)` ms, so a percentile is right to within 5%."""

Job = Name | Literal[""]
"""The empty name stands for the sandboxes without a job."""


def bucket_of(seconds: float) -> int:
    return round(math.log2(seconds * 1000) * PER_DOUBLING) if seconds > 0.001 else 0


def percentile(buckets: Mapping[int, int], percent: float) -> float | None:
    """In seconds, by nearest rank."""
    left = math.ceil(sum(buckets.values()) * percent / 100)
    for bucket in sorted(buckets):
        if (left := left - buckets[bucket]) <= 0:
            return 2 ** (bucket / PER_DOUBLING) / 1000
    return None


def add(total: dict[K, int], part: Mapping[K, int]) -> None:
    for key, count in part.items():
        total[key] = total.get(key, 0) + count


def _commonest(counts: Mapping[str, int], most: int) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: -item[1])[:most])


class CacheReads(Message):
    """On `subjects.cache_reads`: the chunks that a node's sandboxes have read since its last such message."""

    hits: int = 0
    misses: int = 0
    waited: float = 0
    """Seconds, summed over the misses."""


class Sample(Model):
    """All nodes in one bin. Projects share them, so this is everybody's."""

    memory: int = 0
    budget: int = 0
    hits: int = 0
    misses: int = 0
    waited: float = 0


class NodeLoad(Model):
    sandboxes: int
    room: int
    nearest_limit: str
    memory: int
    budget: int
    cpu_pressure: float


class JobCounts(Model):
    tags: dict[str, int] = {}
    last: float
    """When its last sandbox was asked for."""

    @property
    def live(self) -> bool:
        return any(tag in self.tags for tag in ("queued", "starting", "running", "paused"))


class AskOverview(Message):
    """`lifecycle.overview`."""

    job: Job | None = None
    window: int = Field(300, ge=300, le=LONGEST_WINDOW, multiple_of=300)
    """Seconds of history."""


class Overview(Message):
    at: float
    step: int
    tags: dict[str, int] = {}
    jobs: dict[str, JobCounts] = {}
    """Those with live sandboxes first, then the newest."""
    more_jobs: bool = False
    waiting: dict[str, int] = {}
    """What the sandboxes that have yet to start are waiting for."""
    causes: dict[str, int] = {}
    """Why sandboxes failed or were lost."""
    asked: dict[int, int] = {}
    """By bin, as are the next three."""
    latency: dict[int, dict[int, int]] = {}
    """From request to start, in buckets."""
    ended: dict[int, int] = {}
    given_up: dict[int, int] = {}
    """Ended without having started."""
    samples: dict[int, Sample] = {}
    nodes: dict[str, NodeLoad] = {}

    def trim(self) -> Self:
        jobs = sorted(self.jobs.items(), key=lambda item: (not item[1].live, -item[1].last))
        self.jobs, self.more_jobs = dict(jobs[:MAX_JOBS]), self.more_jobs or len(jobs) > MAX_JOBS
        self.waiting, self.causes = _commonest(self.waiting, MAX_REASONS), _commonest(self.causes, MAX_REASONS)
        return self

    @classmethod
    def merge(cls, parts: Sequence["Overview"]) -> "Overview":
        newest = max(parts, key=lambda part: part.at)
        whole = Overview(at=newest.at, step=newest.step, samples=newest.samples, nodes=newest.nodes)
        for part in parts:
            for name in ("tags", "waiting", "causes", "asked", "ended", "given_up"):
                add(getattr(whole, name), getattr(part, name))
            for number, buckets in part.latency.items():
                add(whole.latency.setdefault(number, {}), buckets)
            for name, theirs in part.jobs.items():
                job = whole.jobs.get(name) or whole.jobs.setdefault(name, JobCounts(last=theirs.last))
                job.last = max(job.last, theirs.last)
                add(job.tags, theirs.tags)
            whole.more_jobs |= part.more_jobs
        return whole.trim()


Order = Literal["newest", "oldest", "slowest_start", "longest_life"]
Place = tuple[float, str]


def place(rank: float, sandbox_id: str) -> Place:
    """Of equal rank, a request's second sandbox comes before its tenth."""
    return rank, sandbox_id.rjust(24)


class AskMembers(Message):
    """`lifecycle.members`: one page of sandboxes, ended ones included."""

    job: Job | None = None
    tags: Annotated[list[Name], Field(max_length=16)] = []
    """They have all of these."""
    search: Annotated[str, Field(max_length=512)] = ""
    """Part of the id, the key, the parent's id, the image, a layer or a `label=value`, in any letter case."""
    order: Order = "newest"
    after: Place | None = None
    at: float = Field(default_factory=time.time)
    """What has not ended is timed up to this. Keep it from page to page, and the order stands still."""


class Member(Model):
    id: str
    rank: float
    tags: list[str]
    job: str | None = None
    key: str | None = None
    image: str
    node: str | None = None
    created_at: float
    started_at: float | None = None
    ended_at: float | None = None


class Members(Message):
    items: list[Member]
    total: int
    """How many match, on all pages."""
    remaining: int
    """How many of them come after `after`."""

    @property
    def next(self) -> Place | None:
        return place(self.items[-1].rank, self.items[-1].id) if self.remaining > len(self.items) else None

    @classmethod
    def merge(cls, parts: Sequence["Members"]) -> "Members":
        items = sorted((item for part in parts for item in part.items), key=lambda item: place(item.rank, item.id))
        total, remaining = sum(part.total for part in parts), sum(part.remaining for part in parts)
        return Members(items=items[:MEMBERS], total=total, remaining=remaining)
