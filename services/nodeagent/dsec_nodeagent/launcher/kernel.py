"""The system calls that only the launcher makes. Their numbers are the same on every architecture."""

import _signal  # type: ignore[import-not-found]  # `signal` would bring in `enum`
import _socket
import ctypes
import os
import struct

from dsec_common import linux
from dsec_common.linux import check, libc

ID_RANGE = 524_288
"""Host ids for each sandbox. The last is not mapped: it owns the namespaces and runs init."""

MAX_FDS = 128

_OPEN_TREE, _MOVE_MOUNT, _CLONE3, _CLOSE_RANGE, _MOUNT_SETATTR = 428, 429, 435, 436, 442
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MOUNT_ATTR_IDMAP = 1, 4, 0x100000
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION = 0x20080522

_stack = ctypes.create_string_buffer(16384)


def fork(flags: int = 0, cgroup: int = 0) -> int:
    """Fork a child of our parent. Returns 0 in the child."""
    arguments = struct.pack("11Q", flags | linux.CLONE_PARENT, *[0] * 9, cgroup)
    return check(libc.syscall(_CLONE3, arguments, len(arguments)), "clone")


class NewNamespaces:
    """A context that gives the pid and pidfd of a short-lived process in new namespaces.

    It shares our memory and only runs libc's `pause`, so it costs no copy of the heap.
    """

    def __init__(self, flags: int) -> None:
        self._flags = flags

    def __enter__(self) -> tuple[int, int]:
        top = ctypes.c_void_p((ctypes.addressof(_stack) + len(_stack)) & ~15)
        pidfd = ctypes.c_int(-1)
        flags = self._flags | linux.CLONE_VM | linux.CLONE_PIDFD | _signal.SIGCHLD
        pid = check(libc.clone(libc.pause, top, flags, None, ctypes.byref(pidfd)), "create namespaces")
        self._pidfd = pidfd.value
        return pid, self._pidfd

    def __exit__(self, *_: object) -> None:
        _signal.pidfd_send_signal(self._pidfd, _signal.SIGKILL)
        os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED)
        os.close(self._pidfd)


def clone_mount(path: str, user_namespace: int | None = None) -> int:
    """A descriptor for a detached copy of the mount at `path`, whose ids are those inside the namespace, if given."""
    fd = check(
        libc.syscall(_OPEN_TREE, _AT_FDCWD, os.fsencode(path), _OPEN_TREE_CLONE | os.O_CLOEXEC),
        f"open {path}",
    )
    if user_namespace is None:
        return fd
    attributes = struct.pack("4Q", _MOUNT_ATTR_IDMAP, 0, 0, user_namespace)
    check(libc.syscall(_MOUNT_SETATTR, fd, b"", _AT_EMPTY_PATH, attributes, len(attributes)), f"id-map {path}")
    return fd


def attach_mount(fd: int, target: str) -> None:
    check(
        libc.syscall(_MOVE_MOUNT, fd, b"", _AT_FDCWD, os.fsencode(target), _MOVE_MOUNT_F_EMPTY_PATH),
        f"mount on {target}",
    )


def mount_on_itself(path: str) -> None:
    """Unlike `mount`, this works on a link too."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_SYMLINK_NOFOLLOW
    fd = check(libc.syscall(_OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags), f"open {path}")
    attach_mount(fd, path)
    os.close(fd)


def close_from(first: int) -> None:
    check(libc.syscall(_CLOSE_RANGE, first, 0x7FFFFFFF, 0), "close descriptors")


def set_capabilities(mask: int) -> None:
    check(
        libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), struct.pack("6I", mask, mask, 0, 0, 0, 0)),
        "drop capabilities",
    )


class Filter:
    """A seccomp program."""

    def __init__(self, bpf: bytes) -> None:
        self._instructions = ctypes.create_string_buffer(bpf)
        self._program = struct.pack("HP", len(bpf) // 8, ctypes.addressof(self._instructions))

    def load(self) -> None:
        """With SYS_ADMIN in hand this needs no `no_new_privs`, so su and sudo keep working."""
        check(libc.prctl(linux.PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, self._program, 0, 0), "load the seccomp filter")


def receive(channel: _socket.socket, size: int) -> tuple[bytes, list[int]]:
    message, ancillary, _, _ = channel.recvmsg(size, _socket.CMSG_SPACE(4 * MAX_FDS), _socket.MSG_CMSG_CLOEXEC)
    return message, memoryview(ancillary[0][2]).cast("i").tolist() if ancillary else []


def write_file(path: str, text: str) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)
