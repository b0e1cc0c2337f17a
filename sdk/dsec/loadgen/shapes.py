"""Loads as data: when each request arrives, and what it asks for."""

import math
import random
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from dsec_schemas.errors import InvalidRequest
from dsec_schemas.sandboxes import LONGEST, MAX_BATCH

MAX_SANDBOXES = 5_000_000

_P99 = NormalDist().inv_cdf(0.99)
JOB_MEDIAN, JOB_SPREAD, JOB_LARGEST = 2528, math.log(16388 / 2528) / _P99, 32_000
LIFE_MEDIAN, LIFE_SPREAD = 17 * 60, math.log(180 / 17) / _P99
"""Log-normal curves through the paper's medians and 99th percentiles."""


class Arrival(NamedTuple):
    """One create request."""

    at: float
    """Seconds from the start."""
    size: int = 1
    life: float | None = None
    """Seconds from a sandbox's start to its stop. None: until the load ends."""
    spread: float = 0
    """If not 0, lives are log-normal, with `life` as the median and this as the sigma."""
    image: str | None = None
    job: str | None = None


@dataclass(frozen=True)
class Load:
    shape: str
    arrivals: list[Arrival]
    """In order of time."""

    @property
    def sandboxes(self) -> int:
        return sum(arrival.size for arrival in self.arrivals)


def require(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise InvalidRequest(f"{name} must be from {least:,} to {most:,}, not {value:,}")


def _total(rate: float, seconds: float) -> int:
    require("the rate", rate, 0.001, MAX_SANDBOXES)
    require("the duration", seconds, 0.001, LONGEST)
    require("rate times duration", round(rate * seconds), 1, MAX_SANDBOXES)
    return round(rate * seconds)


def _even(count: int, batch: int, rate: float, life: float | None) -> list[Arrival]:
    require("the count", count, 1, MAX_SANDBOXES)
    require("the batch", batch, 1, MAX_BATCH)
    require("the life", life or 0, 0, LONGEST)
    return [Arrival(first / rate, min(batch, count - first), life) for first in range(0, count, batch)]


def burst(count: int, *, batch: int = MAX_BATCH, life: float | None = None) -> Load:
    """All at once, in requests of `batch`."""
    return Load("burst", _even(count, batch, math.inf, life))


def steady(rate: float, seconds: float, *, batch: int = 1, life: float | None = None) -> Load:
    """`rate` sandboxes a second, evenly spaced."""
    return Load("steady", _even(_total(rate, seconds), batch, rate, life))


def paper(rate: float, seconds: float, *, scale: float = 1, speed: float = 1, seed: int = 0) -> Load:
    """Jobs of the paper's sizes times `scale`, whose sandboxes live the paper's lives divided by `speed`.

    Each job is one burst, and the next one comes when the mean has fallen to `rate` sandboxes a second.
    """
    require("the scale", scale, 0.0001, 1)
    require("the speed", speed, 0.001, 1_000_000)
    chance, total, asked = random.Random(seed), _total(rate, seconds), 0
    arrivals: list[Arrival] = []
    while asked < total:
        whole = min(JOB_MEDIAN * chance.lognormvariate(0, JOB_SPREAD), JOB_LARGEST)
        size = min(max(1, round(whole * scale)), total - asked)
        arrivals.append(Arrival(asked / rate, size, LIFE_MEDIAN / speed, LIFE_SPREAD, job=str(len(arrivals))))
        asked += size
    return Load("paper", arrivals)
