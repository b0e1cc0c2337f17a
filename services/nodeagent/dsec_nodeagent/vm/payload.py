"""The payload: one read-only file system with all that a VM runs of ours, copied from this host.

A guest boots into it and finds Python and the agent there. It is also the root of QEMU's container. Host and
guest thus always run the same version of the code.
"""

import functools
import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import dsec_common
import dsec_nodeagent
import dsec_schemas
from dsec_common.virtualization import QEMU, SEARCH_PATH
from dsec_nodeagent.vm import cache, kernel
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.fields import MIB

LABEL = "dsec-agent"
_FIRMWARE = ("bios-256k.bin", "vgabios-stdvga.bin", "kvmvapic.bin", "linuxboot_dma.bin")
_PACKAGES = [Path(package.__path__[0]) for package in (dsec_common, dsec_nodeagent, dsec_schemas)]
_UNUSED = ("test", "tests", "idlelib", "tkinter", "turtledemo", "ensurepip", "lib2to3", "config-*", "*-packages")

_PROBE = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
import dsec_nodeagent.vm.guest.agent
tops = [module for name, module in sys.modules.items() if "." not in name and getattr(module, "__file__", None)]
print(json.dumps([module.__path__[0] if hasattr(module, "__path__") else module.__file__ for module in tops]))
"""

_ENTER = """
export PATH=/usr/bin
/busybox mount -t tmpfs run /run
echo +cpu +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
echo -1000 >/proc/self/oom_score_adj
"""
_INIT = """#!/busybox sh
set -e
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sys /sys
/busybox mount -t devtmpfs dev /dev
/busybox mount -t cgroup2 -o favordynmods cgroup /sys/fs/cgroup
{enter}
{python} -IB -X utf8 -m dsec_nodeagent.vm.guest image
"""
_START = """#!/bin/sh
# The agent, for a guest that has booted from its own disk. Run it as root.
set -e
cd "$(dirname "$0")"
[ "$1" = inside ] || exec ./busybox unshare -m --propagation private /bin/sh ./start inside
for name in proc sys dev; do ./busybox mount -o rbind /$name $name; done
./busybox pivot_root . mnt
/busybox umount -l /mnt
{enter}
exec {python} -IB -X utf8 -m dsec_nodeagent.vm.guest disk
"""


def build(kernel_package: Path | None) -> Path:
    """A directory with `vmlinuz`, `initrd` and `root`, an ext4 image. Blocks."""
    linux = kernel.fetch(kernel_package)
    return cache.entry("payload", (linux.name, list(_inputs())), functools.partial(_build, linux))


def _program(name: str) -> Path:
    if not (path := shutil.which(name, path=f"{SEARCH_PATH}:/usr/libexec/catatonit")):
        raise InfrastructureError(f"{name} is not installed; `dsec doctor` says how to get it")
    return Path(path)


def _inputs() -> Iterator[object]:
    """Our code by content. The rest by what changes when it is upgraded."""
    for package in _PACKAGES:
        yield [(str(path.relative_to(package)), path.read_bytes()) for path in sorted(package.rglob("*.py"))]
    for path in (Path(sys.executable), *map(_program, (QEMU, "busybox", "catatonit"))):
        yield path.resolve(), path.stat().st_size, path.stat().st_mtime_ns
    yield os.confstr("CS_GNU_LIBC_VERSION")
    yield sorted(path.name for path in Path(sysconfig.get_path("platlib")).glob("*.dist-info"))


def _build(linux: Path, target: Path) -> None:
    shutil.copy(linux / "vmlinuz", target)
    (target / "initrd").write_bytes(kernel.initramfs(linux))
    with tempfile.TemporaryDirectory(dir=target) as name:
        root = Path(name)
        for part in ("proc", "sys", "dev", "run", "mnt", "firmware"):
            (root / part).mkdir()
        python = _add_python(root)
        _add_qemu(root)
        _copy(root, Path(kernel.busybox()), "/busybox")
        _copy(root, _program("catatonit"), "/usr/bin/catatonit")
        _copy(root, _program("cp"), "/usr/bin/cp")
        _add_libraries(root)
        for script, text in (("init", _INIT), ("start", _START)):
            (root / script).write_text(text.format(enter=_ENTER, python=python))
            (root / script).chmod(0o755)
        cache.run("chmod", "-R", "a+rX,go-w", root)
        sizes = [path.stat().st_size + 8192 for path in root.rglob("*")]
        with open(target / "root", "wb") as image:
            image.truncate((sum(sizes) // (2 * MIB) + 8) * 2 * MIB)  # a pmem device's size is a multiple of 2 MiB
        options = ["-b", "4096", "-N", str(len(sizes) + 64), "-m", "0", "-O", "^has_journal,^metadata_csum"]
        cache.run("mke2fs", "-qF", "-t", "ext4", "-L", LABEL, *options, "-d", root, target / "root")
    for path in target.iterdir():
        path.chmod(0o444)


def _copy(root: Path, source: Path, place: str | Path | None = None) -> None:
    """To the same path below `root`, unless `place` gives another. Links are followed."""
    target = root / Path(place or source).relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(*_UNUSED), ignore_dangling_symlinks=True)
    else:
        shutil.copy2(source, target)


def _add_python(root: Path) -> Path:
    python, library = Path(sys.executable).resolve(), Path(os.__file__).parent
    _copy(root, python)
    _copy(root, library)
    site = Path(cache.run(python, "-Ic", "import site; print(site.getsitepackages()[0], end='')").decode())
    found = json.loads(cache.run(sys.executable, "-ISB", "-c", _PROBE, json.dumps(sys.path)))
    for path in {Path(name) for name in found if "-packages/" in name or not Path(name).is_relative_to(library)}:
        _copy(root, path, site / path.name)
    # The guest cannot store what it compiles, and under emulation compiling is most of a start.
    cache.run(
        sys.executable,
        "-m",
        "compileall",
        "-qq",
        "-s",
        root,
        "-p",
        "/",
        *(root / path.relative_to("/") for path in (site, library)),
    )
    return python


def _add_qemu(root: Path) -> None:
    qemu = _program(QEMU)
    _copy(root, qemu, f"/usr/bin/{QEMU}")
    for module in Path("/usr/lib").glob("*/qemu/accel-tcg-x86_64.so"):
        _copy(root, module)
    places = [Path(line) for line in cache.run(qemu, "-L", "help").decode().splitlines()]
    for name in _FIRMWARE:
        if not (path := next((place / name for place in places if (place / name).exists()), None)):
            raise InfrastructureError(f"QEMU's firmware {name} is missing: apt install seabios qemu-system-data")
        _copy(root, path, f"/firmware/{name}")


def _add_libraries(root: Path) -> None:
    """What the programs link to, and what ctypes looks for by asking ldconfig."""
    ldconfig = next(path for path in map(Path, ("/sbin/ldconfig.real", "/sbin/ldconfig")) if path.exists())
    known = cache.run(ldconfig, "-p").decode()
    loaded = re.findall(r"(?:libseccomp|libgcc_s)\.so\.\d+ \(libc6,x86-64.*=> (\S+)", known)
    linked = [*root.rglob("*.so"), Path(sys.executable).resolve(), _program(QEMU), _program("cp"), *loaded]
    listing = cache.run("sh", "-c", 'ldd "$@"; true', "sh", *linked).decode()
    for library in {*loaded, *re.findall(r"(/\S+) \(0x", listing)}:
        _copy(root, Path(library), os.path.normpath(library))
    _copy(root, ldconfig, "/sbin/ldconfig")
    _copy(root, Path("/etc/ld.so.cache"))
