"""The root file systems of a lane. This runs in the launcher that builds blanks, as the host's root.

The interpreter keeps the container's own root, *sealed* read-only. Calls get another overlay of the same
layers, mounted over it, which keeps what they write in memory.
"""

import os
import struct

from dsec_common import linux
from dsec_common.linux import MS_BIND, MS_NOATIME, MS_NODEV, MS_NOSUID, MS_REC

DIRECTORY = "/call"
"""Where a call starts, with its files."""
SCRATCH = "/stage/scratch"
WRITABLE = ("upper", "shm")
"""The directories in `SCRATCH` that receive all that a call writes."""

_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1


def renew(init: int, first_id: int, layers: int, size: int, first: bool) -> None:
    """Lay a new root over the container's. The `first` time, seal that; later, take the last one away."""
    stage = os.open(f"/proc/{init}/root/stage", os.O_PATH)
    namespace = os.open(f"/proc/{init}/ns/mnt", os.O_RDONLY)
    _enter(namespace, stage)
    if first:
        _seal(first_id)
    else:
        linux.umount("/", linux.MNT_DETACH)
        linux.umount("scratch", linux.MNT_DETACH)
        _enter(namespace, stage)
    flags = MS_NOSUID | MS_NODEV | MS_NOATIME
    linux.mount("scratch", "scratch", "tmpfs", flags, f"mode=700,size={size}")
    for name, mode in (("upper", 0o755), ("shm", 0o1777), ("work", 0o700)):
        _make(f"scratch/{name}", mode, first_id)
    lower = ":".join(["calls", "top", *map(str, range(layers, 0, -1))])
    options = "upperdir=scratch/upper,workdir=scratch/work,redirect_dir=on,metacopy=off,index=off,xino=on"
    linux.mount("overlay", "root", "overlay", flags, f"lowerdir={lower},{options}")
    for path in ("/dev", "/proc", "/sys"):
        linux.mount(path, f"root{path}", flags=MS_BIND | MS_REC)
    linux.mount("scratch/shm", "root/dev/shm", flags=MS_BIND)
    linux.mount("root", "/", flags=linux.MS_MOVE)


def _enter(namespace: int, directory: int) -> None:
    """Land on the namespace's topmost root."""
    linux.setns(namespace, linux.CLONE_NEWNS)
    os.fchdir(directory)


def _make(path: str, mode: int, owner: int) -> None:
    os.mkdir(path)
    os.chown(path, owner, owner)
    os.chmod(path, mode)


def _seal(first_id: int) -> None:
    """A call still reaches this root through /proc/self/exe, and shares its /dev and /proc with later calls."""
    linux.mount("", "/proc", flags=linux.MS_REMOUNT | MS_NOSUID | MS_NODEV | linux.MS_NOEXEC, options="hidepid=2")
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    result = linux.libc.syscall(_MOUNT_SETATTR, _AT_FDCWD, b"/", _AT_RECURSIVE, attributes, len(attributes))
    linux.check(result, "make the interpreter's files read-only")
    for name in ("scratch", "calls", f"calls{DIRECTORY}"):
        _make(name, 0o755, first_id)
