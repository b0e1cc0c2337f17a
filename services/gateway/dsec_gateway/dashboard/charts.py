"""An overview's sparse tables as the charts' series: one value for each bin, or None where nothing is known."""

from collections.abc import Callable, Mapping
from typing import Any

from dsec_schemas.overview import BINS, Overview, Sample, add, percentile


def start_times(overview: Overview) -> dict[str, float | None]:
    """From request to start, over the whole window."""
    buckets: dict[int, int] = {}
    for part in overview.latency.values():
        add(buckets, part)
    return {"count": sum(buckets.values()), "p50": percentile(buckets, 50), "p99": percentile(buckets, 99)}


def _levels(now: int, bins: range, rises: Mapping[int, int], *falls: Mapping[int, int]) -> list[int]:
    """At the end of each bin, worked back from the present. A node's clock may be ahead, or behind."""

    def change(number: int) -> int:
        return rises.get(number, 0) - sum(fall.get(number, 0) for fall in falls)

    levels, level = [now], now - sum(map(change, {n for table in (rises, *falls) for n in table if n > bins[-1]}))
    for number in reversed(bins[1:]):
        level -= change(number)
        levels.append(max(0, level))
    return levels[::-1]


def series(overview: Overview) -> dict[str, Any]:
    step, last = overview.step, int(overview.at // overview.step)
    bins = range(last - BINS + 1, last + 1)
    started = {number: sum(buckets.values()) for number, buckets in overview.latency.items()}

    def now(*tags: str) -> int:
        return sum(overview.tags.get(tag, 0) for tag in tags)

    def rates(*tables: Mapping[int, int]) -> list[float]:
        seconds = {last: max(1, overview.at - last * step)}  # the last bin is not over
        return [sum(table.get(number, 0) for table in tables) / seconds.get(number, step) for number in bins]

    def sampled(value: Callable[[Sample], float | None]) -> list[float | None]:
        return [value(overview.samples[number]) if number in overview.samples else None for number in bins]

    return {
        "times": [number * step for number in bins],
        "asked": rates(overview.asked),
        "started": rates(started),
        "ended": rates(overview.ended, overview.given_up),
        "queued": _levels(now("queued", "starting"), bins, overview.asked, started, overview.given_up),
        "live": _levels(now("running", "paused", "stopping"), bins, started, overview.ended),
        "p50": [percentile(overview.latency.get(number, {}), 50) for number in bins],
        "p99": [percentile(overview.latency.get(number, {}), 99) for number in bins],
        "memory": sampled(lambda sample: sample.memory if sample.budget else None),
        "hits": sampled(lambda sample: sample.hits / step),
        "misses": sampled(lambda sample: sample.misses / step),
    }
