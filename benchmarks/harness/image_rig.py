"""The set-up for measuring large images: a server with a registry and a store, and a node that starts cold."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import uvloop

from benchmarks.harness import network, s3_server, task_images
from benchmarks.harness.bench import Bench
from benchmarks.harness.network import Link
from benchmarks.harness.registry import private_registry
from benchmarks.systems.sdk import CLI
from dsec import AsyncClient
from dsec.sources.registry import INSECURE


def disk_writes(directory: Path) -> int:
    """Bytes written so far to the device that holds `directory`, by anyone, once nothing is dirty."""
    os.sync()
    os.sync()  # the first may only have moved a loop device's pages into its file
    source = subprocess.check_output(["findmnt", "-nvo", "SOURCE", "-T", directory], text=True).split()[-1]
    return int(Path("/sys/class/block", Path(source).resolve().name, "stat").read_text().split()[6]) * 512


@dataclass
class Rig:
    bench: Bench
    work: Path
    images: Sequence[task_images.Image]
    workspace: task_images.Workspace
    links: Sequence[Link]
    _registry: str
    _store: str

    def registry(self, link: Link) -> str:
        return self._registry.replace("127.0.0.1", link.server)

    def store(self, link: Link) -> str:
        return self._store.replace("127.0.0.1", link.server)

    def calm(self) -> None:
        self.bench.guard.check()
        os.sync()
        self.bench.settle(2)


@contextlib.contextmanager
def image_rig(bench: Bench, *, store: bool) -> Iterator[Rig]:
    """Inside, this thread is on the node."""
    images = task_images.SMALL if bench.quick else task_images.LARGE
    workspace = task_images.SMALL_WORKSPACE if bench.quick else task_images.LARGE_WORKSPACE
    links = [network.SLOW] if bench.quick else [network.FAST, network.SLOW]
    task_images.layers(images)  # while there is a way to Debian's mirror
    if not (weed := s3_server.find_weed()):
        raise RuntimeError("this measure needs SeaweedFS: put `weed` or `micromamba` on PATH")
    with contextlib.ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="images-", dir=bench.work)))
        hosts = stack.enter_context(network.two_hosts())
        with network.on(hosts.server):
            registry = stack.enter_context(private_registry(bench.work / "registry", "0.0.0.0"))
            (work / "s3").mkdir()
            url = stack.enter_context(s3_server.running(weed, work / "s3", "0.0.0.0")) if store else ""
            task_images.push(images, registry)
        rig = Rig(bench, work, images, workspace, links, registry, url)
        variables = {INSECURE: " ".join(map(rig.registry, links)), "no_proxy": "192.0.2.0/24", **s3_server.KEYS}
        with network.on(hosts.node), mock.patch.dict(os.environ, variables):
            yield rig


class Node:
    """A cluster of its own, with its store across `link`."""

    def __init__(self, rig: Rig, link: Link) -> None:
        self._rig, self._store = rig, rig.store(link)
        self._home = rig.work / f"home-{link.server}"
        self._env = {**os.environ, "DSEC_HOME": str(self._home)}

    def _cli(self, *arguments: str) -> bytes:
        return subprocess.check_output([*CLI, *arguments], env=self._env)

    @contextlib.contextmanager
    def cold(self) -> Iterator[None]:
        """Run it, with no cache and no mount."""
        try:
            self._cli("up", "--detach", "--store", self._store)
            self._env |= json.loads(self._cli("env", "--json"))
            self._rig.calm()
            yield
        finally:
            self._cli("down")
            shutil.rmtree(self._home / "cache", ignore_errors=True)

    def timed(self, work: Callable[[AsyncClient], Awaitable[object]]) -> float:
        """The client is an async one in this thread: the sync client's own thread is not on the node."""

        async def run() -> float:
            async with AsyncClient(self._env["DSEC_URL"], self._env["DSEC_TOKEN"]) as client:
                start = time.perf_counter()
                await work(client)
                return time.perf_counter() - start

        return uvloop.run(run())
