"""What a child does once it is confined: run a command, make a file call, or connect to a port.

It has the rights of the sandbox's user and no more, so the kernel resolves every path within the sandbox.
"""

from __future__ import annotations

import _socket
import errno
import os
import select
import stat

from dsec_nodeagent.launcher.details import Describer, set_attributes
from dsec_nodeagent.launcher.listener import Listener
from dsec_nodeagent.launcher.watcher import Watcher
from dsec_schemas import tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

BLOCK = 1 << 20


def describe(error: BaseException) -> str:
    if not isinstance(error, OSError) or not error.strerror:
        return repr(error)
    where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
    return (where + error.strerror).encode(errors="replace").decode()


def carry_out(request: dict[str, Any]) -> None:
    kind, cwd = request["kind"], request["cwd"]
    if kind == "connect":
        return _connect(request["port"])
    if kind == "listen":
        return Listener(request["port"]).serve()
    name, home = _become(request["user"], cwd if kind == "prepare" else None)
    if kind != "command":
        return _file_call(kind, os.fsencode(_resolve(request["path"], cwd, home)), request | {"home": home})
    try:
        os.chdir(_resolve(cwd, "/", home))
    except OSError as error:
        raise OSError(errno.ENOTDIR, f"cannot enter the directory {describe(error)}") from None
    return _execute(request["argv"], {"HOME": home, "USER": name} | request["env"])


def _resolve(path: str, cwd: str, home: str) -> str:
    """`~` is the user's home."""
    if path == "~" or path.startswith("~/"):
        cwd, path = home, path[1:].lstrip("/") or "."
    return os.path.join("/", cwd, path)


def _table(path: str) -> list[list[str]]:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            text = os.fsdecode(file.read(BLOCK) or b"")
    except OSError:
        return []
    return [fields for line in text.splitlines() if len(fields := line.split(":")) > 3 and fields[2].isdecimal()]


def _become(who: str | None, make: str | None) -> tuple[str, str]:
    """Switch to `user[:group]`, by name or number, after making a directory for them. Returns name and home."""
    uid, gid, name, home = 0, 0, "root", "/root"
    groups: list[int] = []
    if who:
        user, _, group = who.partition(":")
        entry = next((row for row in _table("/etc/passwd") if len(row) > 5 and user in (row[0], row[2])), None)
        known = _table("/etc/group")
        if entry and entry[3].isdecimal():
            uid, gid, name, home = int(entry[2]), int(entry[3]), entry[0], entry[5]
            groups = [int(row[2]) for row in known if name in row[3].split(",") and not group]
        elif user.isdecimal():
            uid, name, home = int(user), user, "/"
        elif user != "root":
            raise OSError(errno.EINVAL, f"the sandbox has no user {user!r}")
        group = next((row[2] for row in known if row[0] == group), group or str(gid))
        if not group.isdecimal():
            raise OSError(errno.EINVAL, f"the sandbox has no group {group!r}")
        gid = int(group)
    try:
        if make and not os.path.isdir(make):
            os.makedirs(make)
            os.chown(make, uid, gid)
        if who:
            if os.isatty(0):
                os.fchown(0, uid, -1)
            os.setgroups([gid, *groups])
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
    except (OSError, OverflowError) as error:
        raise OSError(errno.EINVAL, f"cannot start as user {who or name!r}: {describe(error)}") from None
    return name, home


def _execute(argv: list[str], env: dict[str, str]) -> None:
    program = argv[0]
    failure = OSError(errno.ENOENT, "command not found", program)
    for directory in [""] if "/" in program else env["PATH"].split(":") if program else []:
        try:
            os.execve(os.path.join(directory, program), argv, env)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            failure = error
    raise failure


def _send(blocks: Iterable[bytes]) -> None:
    with open(1, "wb", buffering=1 << 16, closefd=False) as output:
        for block in blocks:
            output.write(block)


def _open_regular(path: bytes, flags: int, mode: int = 0o666) -> int:
    """A pipe would block for ever, and a device may never end."""
    fd = os.open(path, flags | os.O_NONBLOCK, mode)
    kind = os.fstat(fd).st_mode
    if stat.S_ISDIR(kind):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(kind):
        raise OSError(errno.EINVAL, "not a regular file", path)
    return fd


def _make_parents(path: bytes) -> None:
    if not os.path.exists(parent := os.path.dirname(path)):
        os.makedirs(parent, exist_ok=True)


def _file_call(kind: str, path: bytes, request: dict[str, Any]) -> None:
    mode = request["mode"]
    match kind:
        case "read":
            source = _open_regular(path, os.O_RDONLY)
            _send(iter(lambda: os.read(source, BLOCK), b""))
        case "write":
            _make_parents(path)
            with open(_open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as target:
                if mode is not None:
                    os.fchmod(target.fileno(), mode)
                while block := os.read(0, BLOCK):
                    target.write(block)
        case "stat":
            _send([tree.header(os.path.basename(path), os.lstat(path))])
        case "realpath":
            _send([os.path.realpath(path)])
        case "list":
            _send(_entries(path))
        case "mkdir":
            os.makedirs(path, 0o777 if mode is None else mode, exist_ok=True)
        case "rename":
            destination = os.fsencode(_resolve(request["to"], request["cwd"], request["home"]))
            _make_parents(destination)
            os.rename(path, destination)
        case "remove":
            _remove(path, request["recursive"])
        case "upload":
            with open(0, "rb", buffering=1 << 16) as stream:
                tree.unpack(stream.read, path)
        case "download":
            _send(tree.pack(path))
        case "describe":
            _send(_describer().describe(path, request["depth"] or 0))
        case "set_attributes":
            set_attributes(path, request["attributes"] or {})
        case "watch":
            Watcher(path, request["recursive"], _describer()).serve()


def _describer() -> Describer:
    return Describer(_table("/etc/passwd"), _table("/etc/group"))


def _entries(path: bytes) -> Iterable[bytes]:
    for name in sorted(os.listdir(path)):
        try:
            yield tree.header(name, os.lstat(os.path.join(path, name)))
        except FileNotFoundError:
            continue


def _remove(path: bytes, recursive: bool) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        return os.unlink(path)
    pending = [path]
    while recursive and pending:
        directories = []
        for entry in os.scandir(pending[-1]):
            if entry.is_dir(follow_symlinks=False):
                directories.append(entry.path)
            else:
                os.unlink(entry.path)
        if directories:
            pending += directories
        else:
            os.rmdir(pending.pop())
    return None if recursive else os.rmdir(path)


def _connect(port: int) -> None:
    """Carry the input to a port on the sandbox's loopback, and its answers to the output."""
    peer = _socket.socket(_socket.AF_INET)
    if refused := peer.connect_ex(("127.0.0.1", port)):
        peer = _socket.socket(_socket.AF_INET6)
        if peer.connect_ex(("::1", port)):
            raise OSError(refused, os.strerror(refused), f"port {port}")
    peer.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    peer.setblocking(False)
    fd, unsent, reading = peer.fileno(), memoryview(b""), True
    while True:
        readable, writable, _ = select.select([fd, 0] if reading and not unsent else [fd], [fd] if unsent else [], [])
        if fd in readable:
            if not (block := peer.recv(BLOCK)):
                return
            _send([block])
        if writable:
            unsent = unsent[peer.send(unsent) :]
        if 0 in readable and not (unsent := memoryview(os.read(0, BLOCK))):
            reading = False
            peer.shutdown(_socket.SHUT_WR)
