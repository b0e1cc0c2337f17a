"""The dashboard over many sandboxes. They are records on simulated nodes; the services and the browser are real."""

import contextlib
import functools
import itertools
import json
import time
import urllib.request
from collections.abc import Iterator

from playwright.sync_api import Browser

from benchmarks.harness.bench import Bench
from benchmarks.harness.browser import chromium
from benchmarks.harness.report import Figure
from benchmarks.harness.timing import percentile, timed
from benchmarks.systems import cycle, expect
from benchmarks.systems.sdk import Dsec
from dsec.loadgen import Simulation
from dsec_lifecycle.overview import REUSE, SLICE

STEP, JOB, NODE = 1000, 20_000, 5000
"""Sandboxes in a request, in a job and on a node."""


def _ask(system: Dsec, path: str) -> dict[str, object]:
    headers = {"Authorization": f"Bearer {system.env['DSEC_TOKEN']}"}
    request = urllib.request.Request(f"{system.env['DSEC_HTTP_URL']}/dashboard/api/{path}", headers=headers)
    with urllib.request.urlopen(request) as reply:
        return dict(json.load(reply))


def _load(browser: Browser, system: Dsec, place: str, shown: list[str]) -> float:
    """From a blank tab until everything in `shown` is there."""
    with browser.new_page() as page:
        page.add_init_script(f"sessionStorage.setItem('token', {json.dumps(system.env['DSEC_TOKEN'])})")
        began = time.perf_counter()
        page.goto(f"{system.env['DSEC_HTTP_URL']}/dashboard/#/{place}")
        page.wait_for_function("shown => shown.every(one => document.querySelector(one))", arg=shown)
        return time.perf_counter() - began


def _measure(browser: Browser, system: Dsec, count: int, sandbox: str, samples: int) -> Iterator[Figure]:
    paths = {
        "overview": "overview",
        "list": "sandboxes",
        "search": f"sandboxes?search={sandbox}",
        "diagnosis": "diagnosis?job=job-0",
        "timeline": f"sandboxes/{sandbox}/timeline",
    }
    pages = {
        "overview": ("", [".chart"]),
        "job": ("jobs/job-0", [".chart", "tbody tr", ".findings, .fine"]),
        "sandbox": (f"sandboxes/{sandbox}", [".timeline"]),
    }
    works = {f"API, {name}": functools.partial(timed, functools.partial(_ask, system, paths[name])) for name in paths}
    works |= {f"page, {name}": functools.partial(_load, browser, system, *pages[name]) for name in pages}
    for name, work in works.items():
        seconds = []
        for _ in range(samples):
            time.sleep(count / SLICE * REUSE if "overview" in name else 0)  # until the last counts are stale
            seconds.append(work())
        yield Figure(
            f"Dashboard {name}, {count:,} sandboxes", "dsec", percentile(seconds, 50) * 1000, "ms", f"p50; n={samples}"
        )


def _beside(browser: Browser, system: Dsec, count: int) -> Figure:
    """Real sandboxes, with the dashboard closed and open by turns."""
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for watched in (False, True) * 2:
        with browser.new_page() as page:
            if watched:
                page.goto(f"{system.env['DSEC_HTTP_URL']}/dashboard/#token={system.env['DSEC_TOKEN']}")
                page.wait_for_selector(".chart")
            end = time.monotonic() + 5
            while time.monotonic() < end:
                seconds[watched].append(timed(lambda: cycle(system)))
    closed, opened = (sum(part) / len(part) * 1000 for part in seconds.values())
    basis = f"mean {opened:.1f} ms, against {closed:.1f} ms; {count:,} sandboxes"
    return Figure("Cost of an open dashboard on create, run and stop", "dsec", (opened / closed - 1) * 100, "%", basis)


def dsec(bench: Bench) -> Iterator[Figure]:
    target = bench.load(100_000, 1000)
    stages = [*itertools.takewhile(lambda size: size < target, (STEP * 10**power for power in range(9))), target]
    with contextlib.ExitStack() as stack:
        system = stack.enter_context(bench.dsec())
        stack.enter_context(Simulation(target // NODE + 1, home=bench.work / "home"))
        browser, count = stack.enter_context(chromium()), 0
        for stage in stages:
            while count < stage:
                bench.guard.check()
                made = system.client.create_many(
                    min(STEP, stage - count), backend="simulated", job=f"job-{count // JOB}"
                )
                count += len(made)
            expect(_ask(system, "sandboxes?tags=running")["total"], count)
            yield from _measure(browser, system, count, made[-1].id, bench.size(5, 3))
        yield _beside(browser, system, count)
