"""Every feature, small and large, through every interface of dsec and of Docker."""

import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure
from benchmarks.interfaces import HOME, LARGE, SMALL, Interface, bus, sdk
from benchmarks.interfaces.command_lines import DockerCli, DsecCli
from benchmarks.interfaces.engine import DockerPy
from benchmarks.interfaces.gateway import Gateway
from benchmarks.systems import expect

T = TypeVar("T")
MIB = 2**20


def _checksum(directory: object, name: str) -> str:
    """A command that runs alike on the host and in a sandbox."""
    return f"set -o pipefail; cd '{directory}' && find {name} -type f | LC_ALL=C sort | xargs cksum | cksum"


def _local_checksum(path: Path) -> bytes:
    return subprocess.check_output(["bash", "-c", _checksum(path.parent, path.name)])


class Cargo:
    """A file or a tree on the host."""

    def __init__(self, title: str, path: Path, files: list[str]) -> None:
        self.title, self.path, self.checksum = title, path, _local_checksum(path)
        self.large = path.name.startswith(LARGE)
        self.inside = {os.path.normpath(f"{HOME}/{path.name}/{file}") for file in files}

    @classmethod
    def file(cls, path: Path, size: int) -> "Cargo":
        with path.open("wb") as file:
            file.writelines(os.urandom(min(MIB, size - start)) for start in range(0, size, MIB))
        return cls(f"a file of {f'{size // MIB:,} MiB' if size > 1 else '1 byte'}", path, ["."])

    @classmethod
    def tree(cls, path: Path, count: int) -> "Cargo":
        """Of 100 bytes each, and 100 to a directory."""
        for file in (files := [f"{number // 100}/{number}" for number in range(count)]):
            (path / file).parent.mkdir(parents=True, exist_ok=True)
            (path / file).write_bytes(os.urandom(100))
        return cls(f"a tree of {count:,} file{'s' * (count > 1)}", path, files)


class Trial:
    """One interface's turn. `state` asks the system itself whether a sandbox is running or paused."""

    def __init__(self, bench: Bench, interface: Interface, state: Callable[[str], str]) -> None:
        self._bench, self._it, self._state = bench, interface, state
        self._rounds = bench.size(7, 1)
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)

    def _time(self, measure: str, work: Callable[..., T], *arguments: object) -> T:
        self._bench.guard.check()
        start = time.perf_counter()
        result = work(*arguments)
        self._seconds[measure].append(time.perf_counter() - start)
        return result

    @contextlib.contextmanager
    def _sandbox(self, image: str | None = None) -> Iterator[str]:
        yield (sandbox := self._it.create(image))
        self._it.stop(sandbox)

    def _expect_state(self, sandbox: str, state: str) -> None:
        """A listing may learn of it a moment after the call has returned."""
        deadline = time.monotonic() + 5
        while (found := self._state(sandbox)) != state and time.monotonic() < deadline:
            time.sleep(0.01)
        expect(found, state)

    def lives(self) -> None:
        it = self._it
        made = [self._time("Create", it.create) for _ in range(self._rounds)]
        for sandbox in made:
            expect(sorted(self._time(f"List {len(made)}", it.ids)), sorted(made))
            self._time("Pause", it.pause, sandbox)
            self._expect_state(sandbox, "paused")
            self._time("Resume", it.resume, sandbox)
            self._expect_state(sandbox, "running")
        for sandbox in made:
            self._time("Stop", it.stop, sandbox)
            self._expect_state(sandbox, "ended")

    def commands(self) -> None:
        count = self._bench.size(1_000_000, 100_000)
        lines = b"".join(b"%d\n" % number for number in range(1, count + 1))
        with self._sandbox() as sandbox:
            for _ in range(self._rounds):
                expect(self._time("A command with no output", self._it.run, sandbox, "true"), b"")
            for _ in range(self._rounds):
                expect(self._time(f"A command with {count:,} lines", self._it.run, sandbox, f"seq {count}"), lines)

    def copies(self, cargo: Cargo, snapshot: bool) -> None:
        """Always to a name that does not exist yet."""
        it, name, is_tree = self._it, cargo.path.name, cargo.path.is_dir()
        if is_tree and "tree" in it.lacks:
            return
        image = None
        with self._sandbox() as sandbox:
            for turn in range(1 if cargo.large else self._rounds):
                if turn:
                    it.run(sandbox, f"rm -r {HOME}/{name}")
                self._time(f"Copy in {cargo.title}", it.put, sandbox, cargo.path)
                expect(it.run(sandbox, _checksum(HOME, name)), cargo.checksum)
                (back := cargo.path.with_name("back")).mkdir()
                self._time(f"Copy out {cargo.title}", it.get, sandbox, back / name)
                expect(_local_checksum(back / name), cargo.checksum)
                shutil.rmtree(back)
                if is_tree != cargo.large:  # the fewest files and the most are enough
                    continue
                if "diff" not in it.lacks:
                    expect(cargo.inside - set(self._time(f"Diff, with {cargo.title}", it.diff, sandbox)), set())
                if snapshot and "snapshot" not in it.lacks:
                    it.run(sandbox, f"echo {(tag := f'bench-{os.urandom(4).hex()}')} >/tag")  # no two are alike
                    image = self._time(f"Snapshot, with {cargo.title}", it.snapshot, sandbox, tag)
            if image:
                with self._sandbox(image) as copy:
                    expect(it.run(copy, _checksum(HOME, name)), cargo.checksum)

    def figures(self, cargoes: list[Cargo], *, large_snapshot: bool = False) -> Iterator[Figure]:
        self._bench.settle(3)
        self.lives()
        self.commands()
        for cargo in cargoes:
            self.copies(cargo, snapshot=large_snapshot or not cargo.large)
        for measure, seconds in self._seconds.items():
            basis = f"median of {len(seconds)}" if len(seconds) > 1 else "once"
            yield Figure(measure, self._it.name, statistics.median(seconds) * 1000, "ms", basis)


@contextlib.contextmanager
def _cargoes(bench: Bench) -> Iterator[list[Cargo]]:
    with tempfile.TemporaryDirectory(dir=bench.work) as directory:
        cargoes = [
            Cargo.file(Path(directory, f"{SMALL}-file"), 1),
            Cargo.tree(Path(directory, f"{SMALL}-tree"), 1),
            Cargo.file(Path(directory, f"{LARGE}-file"), bench.size(1024, 32) * MIB),
            Cargo.tree(Path(directory, f"{LARGE}-tree"), bench.size(100_000, 2000)),
        ]
        os.sync()
        yield cargoes


def dsec(bench: Bench) -> Iterator[Figure]:
    with _cargoes(bench) as cargoes, bench.dsec() as system:
        trial = functools.partial(Trial, bench, state=lambda sandbox: system.client.info(sandbox).state)
        yield from trial(sdk.Sdk(system.client)).figures(cargoes, large_snapshot=True)
        for opened in (sdk.asynchronous(system), bus.plain(system)):
            with opened as interface:
                yield from trial(interface).figures(cargoes)
        for interface in (Gateway(system), DsecCli(system.cli)):
            yield from trial(interface).figures(cargoes)


def docker(bench: Bench) -> Iterator[Figure]:
    with _cargoes(bench) as cargoes, bench.docker() as system:

        def state(container: str) -> str:
            found = system.api.containers(all=True, filters={"id": container})
            return str(found[0]["State"]) if found else "ended"

        yield from Trial(bench, DockerPy(system), state).figures(cargoes, large_snapshot=True)
        yield from Trial(bench, DockerCli(system.cli), state).figures(cargoes)
