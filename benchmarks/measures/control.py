"""The control plane: real NATS, lifecycle, placement and imagefs, with simulated nodes that start nothing."""

import asyncio
import contextlib
import json
import os
import select
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import uvloop

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure, latency
from benchmarks.systems import expect
from benchmarks.systems.sdk import Dsec
from dsec import AsyncClient
from dsec.loadgen import Simulation

BURST, SINGLES, AT_ONCE = 32_000, 10_000, 256
SERVICES = ("lifecycle", "placement", "nats", "imagefs")
RAMP = (100, 500, 1000, 5000)


@dataclass
class Rig:
    bench: Bench
    system: Dsec
    simulation: Simulation
    setting: str = ""
    """What sets it apart from one of each service, one server and the full number of nodes."""

    def figure(self, measure: str, value: float, unit: str, basis: str) -> Figure:
        name = f"{measure}, {self.setting}" if self.setting else measure
        return Figure(name, "dsec", value, unit, f"{basis}; {self.simulation.nodes} simulated nodes")

    def pids(self) -> dict[str, list[int]]:
        running = json.loads(self.system.cli("status", "--json"))["services"]
        services = {name: [item["pid"] for item in running if item["name"] == name] for name in SERVICES}
        return services | {"simulated nodes": [self.simulation.process.pid], "client": [os.getpid()]}

    async def create(self, count: int, batch: int) -> None:
        """In requests of `batch`, of which `AT_ONCE` are open."""
        sizes = (min(batch, count - first) for first in range(0, count, batch))

        async def worker() -> None:
            for size in sizes:
                started = 0
                async for _ in client.create_each(size, backend="simulated", job="control"):
                    self.bench.guard.check()
                    started += 1
                expect(started, size)

        async with self.system.async_client() as client:
            await asyncio.gather(*(worker() for _ in range(AT_ONCE)))

    def rate(self, name: str, count: int, batch: int) -> Iterator[Figure]:
        pids = self.pids()
        before, began = {pid: _cpu(pid) for some in pids.values() for pid in some}, time.perf_counter()
        uvloop.run(self.create(count, batch))
        seconds = time.perf_counter() - began
        each = {pid: (_cpu(pid) - then) / count * 1e6 for pid, then in before.items()}
        used = {process: sum(each[pid] for pid in some) for process, some in pids.items()}
        yield self.figure(f"Creations, {name}", count / seconds, "creations/s", f"n={count:,}")
        shares = ", ".join(f"{process} {micros:.0f}" for process, micros in used.items())
        yield self.figure(f"CPU per creation, {name}", sum(used.values()), "µs", shares)
        if len(pids["lifecycle"]) > 1:
            parts = [100 * each[pid] / (used["lifecycle"] or 1) for pid in pids["lifecycle"]]
            shares = ", ".join(f"{part:.0f}%" for part in parts)
            yield self.figure("Busiest replica's share of lifecycle's CPU", max(parts), "%", shares)

    def singles(self, burst: int) -> Iterator[Figure]:
        for step in RAMP:
            if step <= burst // 4:
                uvloop.run(self.create(step, step))
        yield from self.rate("as single requests", max(1, min(SINGLES, burst // 4)), 1)

    async def beside_a_burst(self, count: int) -> list[float]:
        """Seconds that another project's single creates take while it lasts."""
        self.system.client.projects.create("bystander")
        token = self.system.client.tokens.create("run", project="bystander").token
        async with AsyncClient(self.system.env["DSEC_URL"], token) as other:
            await (await other.create(backend="simulated")).stop()
            burst, times = asyncio.create_task(self.create(count, count)), list[float]()
            while not burst.done():
                began = time.perf_counter()
                sandbox = await other.create(backend="simulated")
                times.append(time.perf_counter() - began)
                await sandbox.stop()
                await asyncio.wait([burst], timeout=0.05)
            await burst
        return times

    def held(self) -> list[int]:
        """By each node, as its next heartbeat says."""
        time.sleep(1.5)
        nodes = self.system.client.top(job="none").nodes
        return [node.usage.sandboxes for name, node in nodes.items() if name.startswith("sim-")]

    def restart(self) -> float:
        """From killing lifecycle until a create has been served."""
        (pid,) = self.pids()["lifecycle"]
        with open(os.pidfd_open(pid), "rb") as process:
            expect(self.pids()["lifecycle"], [pid])
            began = time.perf_counter()
            signal.pidfd_send_signal(process.fileno(), signal.SIGKILL)
            select.select([process], [], [])
        self.system.client.create(backend="simulated")
        return time.perf_counter() - began


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _cpu(pid: int) -> float:
    return sum(map(int, _stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def _resident(pid: int) -> int:
    return int(_stat(pid)[21]) * os.sysconf("SC_PAGESIZE")


@contextlib.contextmanager
def _rig(bench: Bench, records: int, setting: str = "", *up_arguments: str, nodes: int = 0) -> Iterator[Rig]:
    """A cluster with an empty log."""
    nodes = nodes or bench.size(160, 16)
    capacity = max(6400, 2 * records // nodes)
    with (
        bench.dsec(*up_arguments) as system,
        Simulation(nodes, capacity=capacity, home=bench.work / "home") as simulation,
    ):
        yield Rig(bench, system, simulation, setting)


def dsec(bench: Bench) -> Iterator[Figure]:
    records = bench.load(760_000, 2000)
    burst = min(BURST, records)
    with _rig(bench, records) as rig:
        yield from rig.singles(burst)
    with _rig(bench, burst, "10 nodes", nodes=10) as rig:
        yield from rig.singles(burst)
    for replicas in (2,) if bench.quick else (2, 4):
        with _rig(bench, burst, f"{replicas} replicas", "--replicas", str(replicas)) as rig:
            yield from rig.singles(burst)
    if not bench.quick:  # its servers have an image catalog of their own, so it builds `python` again
        with _rig(bench, burst, "three servers", "--servers", "3") as rig:
            yield from rig.singles(burst)
            yield from rig.rate("in a batch", burst, burst)

    with _rig(bench, records) as rig:
        yield from latency("Another project's create during a burst", "dsec", uvloop.run(rig.beside_a_burst(burst)))
        expect(sum(held := rig.held()), burst)
        excess = (max(held) * len(held) / burst - 1) * 100
        yield rig.figure("Busiest node above the mean after a burst", excess, "%", f"n={burst:,}, none lost")

    with _rig(bench, records) as rig:
        empty = _resident(*rig.pids()["lifecycle"])
        yield from rig.rate("in a batch", burst, burst)
        if (last := min(burst, records - burst)) > 0:
            for done in range(burst, records - last, burst):
                uvloop.run(rig.create(min(burst, records - last - done), burst))
            yield from rig.rate(f"in a batch, with {records - last:,} live", last, burst)
        expect(sum(rig.held()), records)
        basis, grown = f"{records:,} live records", _resident(*rig.pids()["lifecycle"]) - empty
        yield rig.figure("Lifecycle's memory per record", grown / records, "B", basis)
        yield rig.figure("Lifecycle's restart, to a served create", rig.restart(), "s", basis)
