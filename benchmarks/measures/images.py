"""Large images on a server, and a node that has none of them: importing, cold bursts, workspaces and warm tasks.

The server has a registry, from which Docker pulls and dsec imports, and an S3 server, which is dsec's store.
Every figure is taken over both links.
"""

import asyncio
import contextlib
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import docker as docker_py

from benchmarks.harness import task_images
from benchmarks.harness.bench import Bench
from benchmarks.harness.dockerd import private_docker
from benchmarks.harness.image_rig import Node, Rig, disk_writes, image_rig
from benchmarks.harness.network import Link
from benchmarks.harness.report import BASELINE, Figure
from benchmarks.harness.task_images import Image, Task
from benchmarks.harness.timing import timed
from benchmarks.systems import expect
from dsec import AsyncClient, AsyncSandbox

PER_IMAGE, WORKSPACES, WARM_ROUNDS = 3, 8, 9
READ_ALL = "tar -C / --warning=none -c usr etc var | wc -c"


def _figures(rig: Rig, link: Link, system: str, **values: float) -> Iterator[Figure]:
    first = f"{rig.images[0].name}, {rig.images[0].tar.stat().st_size / 1e9:.1f} GB"
    burst = f"{len(rig.images)} images, {PER_IMAGE} tasks on each"
    rows = {
        "pull": ("Importing an image, or pulling it", "s", first),
        "whole": ("Cold read of a whole image", "s", first),
        "burst": ("Cold burst to tasks finished", "s", burst),
        "written": ("Written to the node's disk in that burst", "MB", burst),
    }
    for key, value in values.items():
        yield Figure(f"{rows[key][0]}, {link.name}", system, value, *rows[key][1:])


def docker(bench: Bench) -> Iterator[Figure]:
    def run(api: Any, image: Image, command: str) -> bytes:
        config = api.create_host_config(network_mode="none")
        container = api.create_container(f"{registry}/{image.name}", ["bash", "-c", command], host_config=config)
        api.start(container)
        expect(api.wait(container)["StatusCode"], 0)
        output: bytes = api.logs(container, stderr=False)
        return output

    def pull(api: Any, image: Image) -> None:
        expect([line for line in api.pull(f"{registry}/{image.name}", stream=True, decode=True) if "error" in line], [])

    def pull_and_run(api: Any, image: Image) -> None:
        pull(api, image)
        with ThreadPoolExecutor(PER_IMAGE) as pool:
            for output in pool.map(lambda _: run(api, image, image.task.command), range(PER_IMAGE)):
                expect(output, image.task.output)

    @contextlib.contextmanager
    def empty_daemon() -> Iterator[Any]:
        try:
            with (
                private_docker(rig.work / "docker", [registry]) as url,
                docker_py.APIClient(url, max_pool_size=32, timeout=900) as api,
            ):
                rig.calm()
                yield api
        finally:
            shutil.rmtree(rig.work / "docker")

    with image_rig(bench, store=False) as rig:
        for link in rig.links:
            registry = rig.registry(link)
            with empty_daemon() as api:
                pulled = timed(lambda: pull(api, rig.images[0]))
                read = timed(lambda: run(api, rig.images[0], READ_ALL))
            yield from _figures(rig, link, BASELINE, pull=pulled, whole=pulled + read)
            with empty_daemon() as api, ThreadPoolExecutor(len(rig.images)) as pool:
                before = disk_writes(rig.work)
                seconds = timed(lambda: list(pool.map(lambda image: pull_and_run(api, image), rig.images)))
                written = disk_writes(rig.work) - before
            yield from _figures(rig, link, BASELINE, burst=seconds, written=written / 1e6)


async def _do(sandbox: AsyncSandbox, task: Task) -> None:
    result = await sandbox.run(task.command)
    expect(result.stdout_bytes if result.ok else result, task.output)


async def _burst(client: AsyncClient, jobs: Sequence[tuple[str, Sequence[str], Task]]) -> None:
    """The sandboxes stay, as Docker's containers do, so that what they wrote counts."""

    async def one(image: str, layers: Sequence[str], task: Task) -> None:
        await _do(await client.create(image, layers=layers), task)

    await asyncio.gather(*(one(*job) for job in jobs))


async def _read_all(client: AsyncClient, image: Image) -> None:
    result = await (await client.create(image.name)).run(READ_ALL)
    expect(int(result.stdout) > 0.98 * image.tar.stat().st_size, True)


def _cold(rig: Rig, link: Link, node: Node) -> Iterator[Figure]:
    def add(image: Image) -> float:
        return node.timed(lambda client: client.images.add(f"docker://{rig.registry(link)}/{image.name}", image.name))

    with node.cold():
        yield from _figures(rig, link, "dsec", pull=add(rig.images[0]))
        for image in rig.images[1:]:
            add(image)
    jobs = [(image.name, (), image.task) for image in rig.images] * PER_IMAGE
    for system in ("dsec", "dsec, after another node ran them"):
        with node.cold():
            before = disk_writes(rig.work)
            seconds = node.timed(lambda client: _burst(client, jobs))
            yield from _figures(rig, link, system, burst=seconds, written=(disk_writes(rig.work) - before) / 1e6)
            time.sleep(3)  # for the node to report what it read
    with node.cold():
        yield from _figures(rig, link, "dsec", whole=node.timed(lambda client: _read_all(client, rig.images[0])))


def _workspace(rig: Rig, link: Link, node: Node) -> Iterator[Figure]:
    """The archive reaches the sandboxes as a file in a layer, so the node fetches it once and nothing uploads it."""
    archive, task = task_images.workspace_archive(rig.images[0], rig.workspace), rig.workspace.task
    unpack = task._replace(command=f"mkdir /repo && tar -C /repo -xzf /opt/{archive.name} && {task.command}")
    with node.cold():
        node.timed(lambda client: client.images.add(archive, "workspace", at="/repo"))
        node.timed(lambda client: client.images.add(archive.parent, "archive", at="/opt"))
    seconds = []
    for job in (("python", ["archive"], unpack), ("python", ["workspace"], task)):
        with node.cold():
            node.timed(lambda client: _burst(client, [("python", [], task_images.SMALL[0].task)]))
            seconds.append(node.timed(lambda client: _burst(client, [job] * WORKSPACES)))  # noqa: B023
    measure = f"A cold workspace to tests finished, {link.name}"
    basis = f"{WORKSPACES} sandboxes, {archive.stat().st_size / 1e6:.0f} MB as tar.gz"
    yield Figure(measure, "dsec, unpacking tar.gz", seconds[0], "s", basis)
    yield Figure(measure, "dsec, as a layer", seconds[1], "s", f"{seconds[0] / seconds[1]:.1f}x faster")


async def _warm(client: AsyncClient, rig: Rig, image: Image, figures: list[Figure]) -> None:
    """Taken in turns, and timed inside, so that only the task counts."""
    script = f"TIMEFORMAT=%R; time {{\n{image.task.command}\n}}"
    mounts = ["--bind", str(task_images.unpacked(image, rig.work)), "/", "--proc", "/proc", "--dev", "/dev"]
    rig.calm()
    ours, plain = [], []
    async with client.create(image.name) as sandbox:
        for _ in range(1 + rig.bench.size(WARM_ROUNDS, 1)):
            result = await sandbox.run(script)
            done = subprocess.run(["bwrap", *mounts, "bash", "-c", script], env=task_images.ENV, capture_output=True)
            expect((result.stdout_bytes, done.stdout), (image.task.output,) * 2)
            ours.append(float(result.stderr.split()[-1]))
            plain.append(float(done.stderr.split()[-1]))
    measure, (slow, fast) = f"A warm task, {image.name}", (statistics.median(times[1:]) for times in (ours, plain))
    figures.append(Figure(measure, "a plain directory", fast * 1000, "ms", f"median of {len(plain) - 1}"))
    figures.append(Figure(measure, "dsec", slow * 1000, "ms", f"{slow / fast - 1:+.1%}"))


def dsec(bench: Bench) -> Iterator[Figure]:
    with image_rig(bench, store=True) as rig:
        for link in rig.links:
            node = Node(rig, link)
            yield from _cold(rig, link, node)
            yield from _workspace(rig, link, node)
        figures: list[Figure] = []
        with node.cold():
            for image in rig.images:
                node.timed(lambda client: _warm(client, rig, image, figures))  # noqa: B023
        yield from figures
