"""Timing work, alone and in parallel."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from dsec.loadgen import report


def percentile(samples: Sequence[float], percent: float) -> float:
    return report.percentile(sorted(samples), percent)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def repeat(work: Callable[[], object], count: int, threads: int) -> None:
    """Call `work` `count` times in all. The first failure, or Ctrl-C, stops every thread."""
    turns = iter(range(count))
    over = threading.Event()

    def worker() -> None:
        try:
            while not over.is_set() and next(turns, None) is not None:
                work()
        except BaseException:
            over.set()
            raise

    with ThreadPoolExecutor(threads) as pool:
        try:
            for future in [pool.submit(worker) for _ in range(threads)]:
                future.result()
        finally:
            over.set()
