"""What a node needs from its host, and how to get what is missing."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dsec_cluster import ClusterError, cgroups, programs, server_program
from dsec_common import virtualization

KERNEL = (5, 19)
MODULES = ("faststream", "h11", "isal", "orjson", "pydantic_settings", "pyfuse3", "pyseccomp", "zstandard")
PROGRAMS = {
    "mke2fs": "e2fsprogs",
    "catatonit": "catatonit",
}
"""Each with its Debian package."""
CAPABILITIES = {"CAP_SETUID": 7, "CAP_NET_ADMIN": 12, "CAP_SYS_ADMIN": 21}


class Finding(NamedTuple):
    need: str
    met: bool
    remedy: str
    vital: bool = True


def _has_file_system(name: str) -> bool:
    """In the kernel, or in a module that it loads at the first mount."""
    if name in Path("/proc/filesystems").read_text().split():
        return True
    modprobe = shutil.which("modprobe", path=programs.SEARCH_PATH)
    return bool(modprobe and not subprocess.run([modprobe, "--dry-run", "--quiet", name]).returncode)


def _cgroups() -> Iterator[Finding]:
    try:
        own = cgroups.own()
    except ClusterError as error:
        yield Finding("the unified cgroup hierarchy", False, str(error))
        return
    unified = own[cgroups.UNIFIED]
    writable = not any(os.statvfs(path).f_flag & os.ST_RDONLY for path in own.values())
    yield Finding("writable cgroups", writable, "in a container, start it with --privileged")
    # systemd hands a delegated scope every controller, whatever this process's own cgroup has.
    offering = Path("/sys/fs/cgroup") if len(own) == 1 and Path("/run/systemd/system").is_dir() else unified
    offered = [*own, *(offering / "cgroup.controllers").read_text().split()]
    for name in cgroups.CONTROLLERS:
        remedy = f"boot with cgroup_enable={name}, or delegate the controller to {unified}"
        yield Finding(f"the {name} cgroup controller", name in offered, remedy)


def _program(program: str, package: str) -> Finding:
    return Finding(program, bool(shutil.which(program, path=programs.SEARCH_PATH)), f"apt install {package}")


def examine(node: bool = True, server: bool = True, several: bool = False) -> Iterator[Finding]:
    missing = ", ".join(name for name in MODULES if not importlib.util.find_spec(name))
    remedy = f"{sys.executable} lacks {missing}; in the source tree run `make setup` or `pip install '.[node]'`"
    yield Finding("the [node] extra", not missing, remedy)
    calls = all(hasattr(os, name) for name in ("pidfd_open", "memfd_create"))
    remedy = f"{sys.executable} was built without them, as conda's are; make the environment with the system's python3"
    yield Finding("a Python with pidfds and memfds", calls, remedy)
    if server:
        yield _for_several(vital=True) if several else _program("nats-server", "nats-server")
    if node:
        yield from _for_node()


def _for_several(vital: bool) -> Finding:
    found = bool(server_program.recent(programs.SEARCH_PATH))
    return Finding(server_program.NEED, found, server_program.remedy(), vital)


def _for_node() -> Iterator[Finding]:
    release = os.uname().release
    version = tuple(int(part) for part in re.findall(r"\d+", release)[:2])
    yield Finding("Linux {}.{} or newer".format(*KERNEL), version >= KERNEL, f"this is {release}; upgrade the kernel")
    if os.geteuid():
        yield Finding("root, through sudo", bool(shutil.which("sudo")), "install sudo, or run `dsec up` as root")
    else:
        held = int(Path("/proc/self/status").read_text().split("CapEff:")[1].split()[0], 16)
        for name, bit in CAPABILITIES.items():
            yield Finding(name, bool(held >> bit & 1), "in a container, start it with --privileged")
    for program, package in PROGRAMS.items():
        yield _program(program, package)
    remedy = "apt install mmdebstrap; it builds the `python` image"
    yield Finding("mmdebstrap", bool(shutil.which("mmdebstrap")), remedy, vital=False)
    for program, package in virtualization.PROGRAMS.items():
        found = bool(shutil.which(program, path=virtualization.SEARCH_PATH))
        yield Finding(program, found, f"apt install {package}; VMs need it, and an x86-64 host", vital=False)
    for name in ("erofs", "overlay", "fuse", "ext4"):
        remedy = f"install the kernel's {name} module (on Ubuntu, in linux-modules-extra-{release})"
        yield Finding(f"the {name} file system", _has_file_system(name), remedy)
    for device, module in (("/dev/fuse", "fuse"), ("/dev/loop-control", "loop")):
        yield Finding(device, os.path.exists(device), f"modprobe {module}")
    yield Finding("/dev/net/tun", os.path.exists("/dev/net/tun"), "modprobe tun; network rules need it", vital=False)
    limit = Path("/proc/sys/user/max_user_namespaces")
    allowed = limit.exists() and int(limit.read_text()) > 0
    yield Finding("user namespaces", allowed, "sysctl user.max_user_namespaces=65536")
    yield from _cgroups()


def require(node: bool, server: bool, several: bool = False) -> None:
    findings = examine(node, server, several)
    if lacks := [f"{item.need}: {item.remedy}" for item in findings if item.vital and not item.met]:
        what = "a node" if node else "the services"
        raise ClusterError("\n  ".join([f"this host cannot run {what}. It lacks:", *lacks]))


def report(store: str | None) -> bool:
    """Print every finding, and say whether a node can run."""
    healthy = True
    for item in (*examine(), _for_several(vital=False)):
        mark = "ok" if item.met else "MISSING" if item.vital else "warning"
        print(f"{mark:8}{item.need}" + ("" if item.met else f": {item.remedy}"), flush=True)
        healthy &= item.met or not item.vital
    if store:
        healthy &= not subprocess.run([*programs.python("dsec_imagefs.check"), store]).returncode
    return healthy
