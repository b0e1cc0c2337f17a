"""A process's figures. Counting is one addition, and `prometheus_client` is loaded only to answer a scrape.

Define a figure once, at the top of the module that counts it. A label's values must be few, and none a user's text.
"""

import bisect
import itertools
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

Kind = Literal["counter", "gauge", "histogram"]
Sample = tuple[str, dict[str, str], float]
"""What follows the family's name, the labels, and the value."""


class Family(NamedTuple):
    name: str
    kind: Kind
    help: str
    samples: list[Sample]

    def labelled(self, **labels: str) -> "Family":
        return self._replace(samples=[(suffix, own | labels, value) for suffix, own, value in self.samples])


_own: dict[str, Callable[[], Family]] = {}
_others: list[Callable[[], Awaitable[Iterable[Family]]]] = []
checks: dict[str, Callable[[], object]] = {}
"""The process is healthy while each of these gives something true."""


class Counter:
    """`dsec_<name>_total`, with a value for each of `labels` in every `add`."""

    def __init__(self, name: str, help: str, *labels: str) -> None:
        self.values: dict[tuple[str, ...], float] = {} if labels else {(): 0}
        _own[name] = lambda: Family(
            f"dsec_{name}",
            "counter",
            help,
            [("_total", dict(zip(labels, key, strict=True)), value) for key, value in self.values.items()],
        )

    def add(self, amount: float = 1, *labels: str) -> None:
        self.values[labels] = self.values.get(labels, 0) + amount


class Histogram:
    """`dsec_<name>`, of seconds."""

    def __init__(self, name: str, help: str) -> None:
        self._counts, self._sum = [0] * (len(SECONDS) + 1), 0.0
        _own[name] = lambda: Family(f"dsec_{name}", "histogram", help, list(self._samples()))

    def observe(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(SECONDS, seconds)] += times
        self._sum += seconds * times

    def _samples(self) -> Iterator[Sample]:
        bounds = [*(str(float(bound)) for bound in SECONDS), "+Inf"]
        for bound, count in zip(bounds, itertools.accumulate(self._counts), strict=True):
            yield "_bucket", {"le": bound}, count
        yield "_count", {}, sum(self._counts)
        yield "_sum", {}, self._sum


def gauge(name: str, help: str, read: Callable[[], float]) -> None:
    """`dsec_<name>`, read at each scrape."""
    _own[name] = lambda: Family(f"dsec_{name}", "gauge", help, [("", {}, read())])


def gauges(name: str, help: str, label: str, read: Callable[[], Mapping[str, float]]) -> None:
    """The same, for each value of a label."""
    _own[name] = lambda: Family(f"dsec_{name}", "gauge", help, [("", {label: k}, v) for k, v in read().items()])


def include(gather: Callable[[], Awaitable[Iterable[Family]]]) -> None:
    """Add to each scrape what takes a while to learn, such as the figures of a process that has no port."""
    _others.append(gather)


def _process() -> Iterator[Family]:
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")
    yield Family("process_cpu_seconds", "counter", "CPU time used.", [("_total", {}, time.process_time())])
    yield Family("process_resident_memory_bytes", "gauge", "Resident memory.", [("", {}, resident)])
    yield Family("process_open_fds", "gauge", "Open descriptors.", [("", {}, len(os.listdir("/proc/self/fd")))])


def snapshot() -> list[Family]:
    """This process's own."""
    return [*_process(), *(read() for read in _own.values())]


async def render() -> bytes:
    """All of it, in Prometheus's text format."""
    from prometheus_client import CollectorRegistry, Metric, generate_latest
    from prometheus_client.registry import Collector

    merged: dict[str, Metric] = {}
    for family in itertools.chain(snapshot(), *[await gather() for gather in _others]):
        metric = merged.setdefault(family.name, Metric(family.name, family.help, family.kind))
        for suffix, labels, value in family.samples:
            metric.add_sample(family.name + suffix, labels, value)

    class Gathered(Collector):
        def collect(self) -> Iterable[Metric]:
            return merged.values()

    registry = CollectorRegistry()
    registry.register(Gathered())
    return generate_latest(registry)
