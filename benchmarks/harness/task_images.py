"""Real images of over 1 GB, each with a real task. They are bootstrapped once, and kept in the user's cache.

As with images in the wild, the files that all have in common are one shared base layer. The rest of each is
two layers, so Docker can download and unpack side by side. All are gzip at Docker's level.
"""

import functools
import gzip
import hashlib
import json
import platform
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.registry import Pusher, describe
from dsec.sources.oci import Platform
from dsec_imagefs import python_image

ENV = {"PATH": python_image.CONFIG.env["PATH"], "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
_PACKAGES = "./usr/lib/python3/dist-packages/"


class Task(NamedTuple):
    command: str
    output: bytes


@dataclass(frozen=True)
class Image:
    name: str
    packages: str | None
    """None is the built-in image."""
    task: Task

    @functools.cached_property
    def tar(self) -> Path:
        return python_image.tar(self.name, self.packages) if self.packages else python_image.tar()


_CXX = """cd /tmp && cat > a.cc <<'END' && g++ -O2 a.cc -o a && ./a
#include <algorithm>
#include <iostream>
#include <map>
#include <vector>
int main() {
    std::vector<int> v{3, 1, 2}; std::sort(v.begin(), v.end());
    std::map<int, int> m; for (int x : v) m[x] = x * x;
    std::cout << m[3] << "\\n";
}
END"""
_FIT = """python3 - <<'END'
import pandas
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
iris = load_iris()
frame = pandas.DataFrame(iris.data)
print(RandomForestClassifier(random_state=0).fit(frame, iris.target).score(frame, iris.target))
END"""
_CARGO = """cd /tmp && rm -rf app && cargo new -q --vcs none app && cd app && cargo run -q --offline"""

LARGE = (
    Image(
        "science",
        "python3-pandas,python3-sklearn,python3-scipy,python3-matplotlib,python3-sympy,python3-numba,python3-pytest,git",
        Task(_FIT, b"1.0\n"),
    ),
    Image("compiler", "build-essential,clang,llvm,cmake,gdb,git,libboost-dev,gfortran,clang-tools", Task(_CXX, b"9\n")),
    Image("rust", "rustc,cargo,golang-go,git", Task(_CARGO, b"Hello, world!\n")),
)
SMALL = (Image("python", None, Task("python3 -c 'import pytest; print(1)'", b"1\n")),)


class Workspace(NamedTuple):
    """A project with its dependencies beside it, taken from the first image, and a run of some of its tests."""

    directories: tuple[str, ...]
    task: Task


_PYTEST = "cd /repo && python3 -m pytest -q -p no:cacheprovider {} > /dev/null && echo passed"
LARGE_WORKSPACE = Workspace(
    ("sympy", "mpmath", "pandas", "scipy", "sklearn", "matplotlib", "numba"),
    Task(_PYTEST.format("sympy/core/tests/test_symbol.py"), b"passed\n"),
)
SMALL_WORKSPACE = Workspace(("pip",), Task("cd /repo && python3 -m pip --version | cut -c-3", b"pip\n"))


def _cached(name: str, images: Sequence[Image], recipe: object, make: Callable[[Path], None]) -> Path:
    sources = [(image.tar.name, image.tar.stat().st_mtime) for image in images]
    path = images[0].tar.with_name(f"{name}-{hashlib.sha256(repr((sources, recipe)).encode()).hexdigest()[:12]}")
    if not path.exists():
        shutil.rmtree(draft := path.with_suffix(".new"), ignore_errors=True)
        draft.mkdir()
        make(draft)
        draft.rename(path)
    return path


def _write(source: Path, members: Sequence[tarfile.TarInfo], target: Path) -> str:
    """Returns the plain tar's digest."""
    plain = target.with_suffix("")
    with tarfile.open(source) as archive, tarfile.open(plain, "w") as layer:
        for member in members:
            layer.addfile(member, archive.extractfile(member) if member.isreg() else None)
    with plain.open("rb") as file, gzip.open(target, "wb", 6) as packed:
        shutil.copyfileobj(file, packed, 2**20)
    digest: str = describe("", plain)["digest"]
    plain.unlink()
    return digest


def _members(image: Image) -> list[tarfile.TarInfo]:
    with tarfile.open(image.tar) as archive:
        return archive.getmembers()


def _split(images: Sequence[Image], directory: Path) -> None:
    def identity(member: tarfile.TarInfo) -> tuple[Any, ...]:
        return (member.name,) if member.isdir() else (member.name, member.size, member.mtime, member.linkname)

    listings = [_members(image) for image in images]
    linked = {name for own in listings for item in own if item.islnk() for name in (item.name, item.linkname)}
    common = set.intersection(*({identity(item) for item in own if item.name not in linked} for own in listings))
    plan = {"base": (images[0].tar, [member for member in listings[0] if identity(member) in common])}
    for image, members in zip(images, listings, strict=True):
        halves: tuple[list[tarfile.TarInfo], ...] = ([], [])
        left = sum(member.size for member in members if identity(member) not in common) // 2
        for member in members:
            if member.isdir():
                for half in halves:
                    half.append(member)
            elif identity(member) not in common:
                halves[left < 0 and member.name not in linked].append(member)
                left -= member.size
        plan |= {f"{image.name}-{number}": (image.tar, half) for number, half in enumerate(halves)}
    with ThreadPoolExecutor(2) as pool:
        digests = pool.map(lambda name: _write(*plan[name], directory / f"{name}.tar.gz"), plan)
        (directory / "digests.json").write_text(json.dumps(dict(zip(plan, digests, strict=True))))


def layers(images: Sequence[Image]) -> Path:
    return _cached("layers", images, 1, functools.partial(_split, images))


def push(images: Sequence[Image], address: str) -> None:
    directory = layers(images)
    digests = json.loads((directory / "digests.json").read_text())
    for image in images:
        names = ["base", f"{image.name}-0", f"{image.name}-1"]
        config = {
            "os": "linux",
            "architecture": Platform.parse(platform.machine()).architecture,
            "config": {"Env": [f"{name}={value}" for name, value in ENV.items()]},
            "rootfs": {"type": "layers", "diff_ids": [digests[name] for name in names]},
        }
        Pusher(address, image.name).image("latest", config, [directory / f"{name}.tar.gz" for name in names])


def workspace_archive(image: Image, workspace: Workspace) -> Path:
    def make(directory: Path) -> None:
        members = [member for member in _members(image) if member.name.startswith(_PACKAGES)]
        for member in members:
            member.name, member.pax_headers = member.name.removeprefix(_PACKAGES), {}
        wanted = [member for member in members if member.name.split("/")[0] in workspace.directories]
        _write(image.tar, [member for member in wanted if not member.islnk()], directory / "workspace.tar.gz")

    return _cached("workspace", [image], workspace.directories, make) / "workspace.tar.gz"


def unpacked(image: Image, directory: Path) -> Path:
    if not (root := directory / f"root-{image.name}").exists():
        (draft := root.with_suffix(".new")).mkdir(exist_ok=True)
        subprocess.run(["tar", "-C", draft, "--numeric-owner", "-xf", image.tar], check=True)
        draft.rename(root)
    return root
