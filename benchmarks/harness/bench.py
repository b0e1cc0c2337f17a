"""One run: its sizes, its guard, and the systems. A system runs only while it is being measured."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import docker

import dsec
from benchmarks.harness import host
from benchmarks.harness.dockerd import private_docker
from benchmarks.harness.guard import Guard
from benchmarks.systems import System, cycle, expect
from benchmarks.systems.bubblewrap import Bubblewrap
from benchmarks.systems.engine import IMAGE, Docker
from benchmarks.systems.sdk import CLI, Dsec

SYSTEMS = ("dsec", "docker", "bubblewrap")


@dataclass
class Bench:
    work: Path
    """Holds the cluster's home and Docker's images."""
    quick: bool
    systems: tuple[str, ...] = SYSTEMS
    count: int | None = None

    def __post_init__(self) -> None:
        self.guard = Guard(self.work)

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def load(self, full: int, quick: int) -> int:
        """dsec's number of cycles or of live sandboxes, which the user may set."""
        return self.count or self.size(full, quick)

    def settle(self, limit: float = 10) -> float | None:
        return host.settle(min(limit, 1) if self.quick else limit)

    def warm_up(self, system: System) -> None:
        for _ in range(3):
            cycle(system)
        self.settle()

    @contextlib.contextmanager
    def dsec(self, *up_arguments: str) -> Iterator[Dsec]:
        """Its images stay from one measure to the next, but not its history of sandboxes."""
        env = {**os.environ, "DSEC_HOME": str(self.work / "home")}
        for stream in self.work.glob("home/nats/jetstream/*/streams/DSEC_*"):
            shutil.rmtree(stream)
        try:
            subprocess.run([*CLI, "up", "--detach", *up_arguments], env=env, check=True, stdout=subprocess.DEVNULL)
            env |= json.loads(subprocess.check_output([*CLI, "env", "--json"], env=env))
            with dsec.Client(env["DSEC_URL"], env["DSEC_TOKEN"]) as client:
                system = Dsec(client, env)
                self.warm_up(system)
                yield system
        finally:
            subprocess.run([*CLI, "down"], env=env, check=True, stdout=subprocess.DEVNULL)

    @contextlib.contextmanager
    def docker(self) -> Iterator[Docker]:
        with private_docker(self.work / "docker") as url, docker.APIClient(url, max_pool_size=32, timeout=600) as api:
            if not api.images(IMAGE):
                api.import_image_from_file(str(self.image_tar), IMAGE)
                os.sync()
            try:
                system = Docker(api, url=url)
                self.warm_up(system)
                yield system
            finally:
                for container in api.containers(all=True):
                    api.remove_container(container, force=True)

    @functools.cached_property
    def bubblewrap(self) -> Bubblewrap:
        root = self.work / "root"
        if not root.exists():
            (draft := root.with_suffix(".new")).mkdir(exist_ok=True)
            subprocess.run(["tar", "-C", draft, "-xf", self.image_tar], check=True)
            draft.rename(root)
            os.sync()
        return Bubblewrap(root)

    @functools.cached_property
    def image_tar(self) -> Path:
        """The `python` image as a sandbox sees it, so that the other systems run the very same files."""
        path = self.work / "python.tar"
        if not path.exists():
            draft = path.with_suffix(".new")
            with self.dsec() as system, system.client.create("python") as sandbox, draft.open("wb") as file:
                process = sandbox.spawn("tar -C / --one-file-system --warning=none --numeric-owner -c .")
                file.writelines(chunk.data for chunk in process.stream() if chunk.stream == "stdout")
                expect(process.exit_code, 0)
            draft.rename(path)
        return path

    def prepare(self) -> None:
        """Build and import the image everywhere, so that no measure pays for it."""
        for name, start in (("dsec", self.dsec), ("docker", self.docker)):
            if name in self.systems:
                with start():
                    pass
        if "bubblewrap" in self.systems:
            self.bubblewrap.cycle()
