"""Why a job is slow: where a sample of its episodes spent their time, and what holds it up now."""

import asyncio
import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dsec.overview import AsyncOnlooker
from dsec_gateway.dashboard.charts import start_times
from dsec_gateway.dashboard.steps import kind_of
from dsec_schemas.overview import Member, Overview
from dsec_schemas.trajectories import Step
from dsec_schemas.usage import Usage

SAMPLE, SLOWEST = 12, 5
PRESSURE = 20
"""Percent of the time spent waiting."""
SLOW_START, SLOW_STORE = 1.0, 5.0
"""Seconds."""

_PARTS = {
    "start": "waiting to start",
    "grading": "grading",
    "commands": "running commands and file calls",
    "recorded": "in the calls that you record, such as the model's",
    "between": "between calls: waiting for your agent loop or its model, or paused",
}
_PRESSURES = {
    "cpu_pressure": ("a CPU", "Its `cpu` is too low, or the node is busy."),
    "memory_pressure": ("memory", "Raise its `memory`."),
    "io_pressure": ("a disk or a layer", "It reads or writes a lot, or its layers are cold."),
}


class Finding(NamedTuple):
    text: str
    tag: str | None = None
    """Of the sandboxes that it is about."""


def _covered(steps: Iterable[Step]) -> float:
    """Time in which several ran counts once."""
    total = reached = 0.0
    for start, end in sorted((step.started_at, step.ended_at or step.started_at) for step in steps):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _name(step: Step) -> str:
    return "grade" if kind_of(step) == "grade" else step.call


def time_spent(member: Member, steps: Sequence[Step], whole: bool) -> dict[str, float]:
    """Seconds, by part. A step is not logged until it ends, so what follows a live sandbox's last one is left out."""
    assert member.started_at and steps
    waited_for = [step for step in steps if step.concurrent]
    end = (member.ended_at if whole else None) or max(step.ended_at or 0 for step in steps)
    grading = _covered(step for step in waited_for if kind_of(step) == "grade")
    working = _covered(step for step in waited_for if kind_of(step) != "record")
    busy = _covered(waited_for)
    parts = member.started_at - member.created_at, grading, working - grading, busy - working
    return dict(zip(_PARTS, (max(0, part) for part in (*parts, end - member.started_at - busy)), strict=True))


def findings(overview: Overview, usage: Usage | None) -> Iterator[Finding]:
    for reason, count in list(overview.waiting.items())[:3]:
        yield Finding(f"{count:,} waiting for {reason}.", "starting" if reason == "a node to start it" else "queued")
    start = start_times(overview)
    if (slowest := start["p99"]) and slowest > SLOW_START:
        yield Finding(f"A start took {start['p50']:.2g} s at the median, and {slowest:.3g} s at p99.")
    for name, (what, advice) in _PRESSURES.items():
        if usage and (percent := getattr(usage, name)) >= PRESSURE:
            yield Finding(f"The worst sandbox waited for {what} {percent:.0f}% of the last 10 s. {advice}")
    if (waited := sum(sample.waited for sample in overview.samples.values())) > SLOW_STORE:
        yield Finding(
            f"Reads of cold layers waited {waited:,.0f} s for the store, on all nodes together. "
            "`dsec image prefetch` fetches an image ahead."
        )
    if limited := overview.tags.get("limit"):
        yield Finding(f"{limited:,} ran into a timeout, or out of memory or disk.", "limit")
    if paused := overview.tags.get("paused"):
        yield Finding(f"{paused:,} paused. The next call has to bring their memory back.", "paused")


async def examine(look: AsyncOnlooker, job: str, window: int) -> dict[str, Any]:
    overview, usage, *pages = await asyncio.gather(
        look.overview(job=job, window=window),
        look.usage(job),
        look.members(job=job, tags=["episode", "stopped"]),
        look.members(job=job, tags=["episode", "running"], order="oldest"),
    )
    members = [member for page in pages for member in page.items if member.started_at]
    members = members[:: len(members) // SAMPLE or 1][:SAMPLE]
    spent, commands = [], []
    for member in members:  # one at a time, for lifecycle's sake
        stored, following = await (await look.at(member.id)).steps()
        if steps := [step for step, _ in stored]:
            spent.append(time_spent(member, steps, following is None))
            commands += [(_covered([step]), member.id, _name(step)) for step in steps if step.concurrent]
    return {
        "findings": [finding._asdict() for finding in findings(overview, usage)],
        "usage": usage and usage.model_dump(),
        "sampled": len(spent),
        "time": [
            {"part": part, "text": text, "seconds": sum(one[part] for one in spent) / len(spent)}
            for part, text in _PARTS.items()
            if spent
        ],
        "slowest": heapq.nlargest(SLOWEST, commands),
    }
