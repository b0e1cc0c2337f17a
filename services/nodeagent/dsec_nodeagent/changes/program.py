"""The program itself: a launcher that forks for each comparison, so that none waits for Python to start."""

import _socket
import collections
import encodings.utf_8_sig  # noqa: F401 - a child has none of the host's files, so it can import nothing
import errno
import gc
import json
import marshal
import os
from typing import Any

from dsec_common import linux
from dsec_nodeagent.changes import PLATFORM, REFUSED, Refused
from dsec_nodeagent.changes.compare import OPEN, pattern, walk
from dsec_nodeagent.changes.pack import pack
from dsec_nodeagent.changes.preview import Previewer
from dsec_nodeagent.changes.sieve import Sieve
from dsec_nodeagent.launcher import build, kernel
from dsec_nodeagent.launcher.serve import MAX_MESSAGE


def _isolate(template: int, paths: set[str]) -> dict[str, str]:
    """Move to a mount namespace that has only `paths`. Returns their names there, which are short."""
    mounts = {path: kernel.clone_mount(path) for path in paths}
    linux.setns(template, linux.CLONE_NEWNS)
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("scratch", "/stage", "tmpfs")
    os.chdir("/stage")
    for fd in mounts.values():
        os.mkdir(str(fd))
        kernel.attach_mount(fd, str(fd))
    return {path: str(fd) for path, fd in mounts.items()}


def _stack(name: str, layers: list[str]) -> int:
    os.mkdir(name)
    options = f"lowerdir={':'.join([*reversed(layers), name])},redirect_dir=follow,metacopy=off,index=off,xino=on"
    linux.mount("overlay", name, "overlay", linux.MS_RDONLY | linux.MS_NODEV | linux.MS_NOSUID, options)
    return os.open(name, OPEN)


def _compare(
    template: int, output_fd: int, action: dict[str, Any], old: list[str], new: list[str], target: str
) -> None:
    names = _isolate(template, {*old, *new, target} - {""})
    hints = [os.open(names[layer], OPEN) for layer in set(old) ^ set(new)]
    before, after = (_stack(name, [names[path] for path in paths]) for name, paths in (("old", old), ("new", new)))
    changes = walk(before, after, hints, "", pattern([*PLATFORM, *action.get("exclude", [])]))
    with open(output_fd, "wb", buffering=1 << 20) as output:
        if action["kind"] == "pack":
            pack(changes, output)
        elif action["kind"] == "sieve":
            previewer = Previewer(action["keep"], action["secrets"])
            sieved = Sieve(action, "/stage/old", f"/stage/{names[target]}").run(previewer.watch(changes))
            output.write(json.dumps(sieved | {"preview": previewer.result()}).encode())
        elif action["kind"] == "preview":
            previewer = Previewer([action["cwd"]], action["secrets"])
            collections.deque(previewer.watch(changes), 0)
            output.write(json.dumps(previewer.result()).encode())
        else:
            output.writelines(os.fsencode(f"{c.letter}{c.path}\0") for c in changes if c.letter != "P")


def _child(template: int, job: int, output: int, verdict: int) -> None:
    """The verdict comes before its exit, which waits for the kernel to take the mounts apart."""
    code, message = 0, ""
    try:
        os.close(0)
        gc.enable()
        _compare(template, output, *marshal.loads(os.pread(job, os.fstat(job).st_size, 0)))
    except Exception as error:
        refused = isinstance(error, Refused) or (isinstance(error, OSError) and error.errno == errno.ENOSPC)
        code, message = (REFUSED, str(error)) if refused else (1, f"{type(error).__name__}: {error}")
    os.write(verdict, marshal.dumps((code, message[-500:])))


def main() -> None:
    keeper, home = _socket.socket(fileno=0), os.pidfd_open(os.getppid())
    scratch, init, _ = marshal.loads(keeper.recv(MAX_MESSAGE))
    template = build.template(scratch, init)
    build.go_home(home)
    pattern(list(PLATFORM))  # compiled once, for most children
    gc.freeze()
    gc.disable()
    while fds := kernel.receive(keeper, MAX_MESSAGE)[1]:
        try:
            if not (pid := kernel.fork()):
                try:
                    _child(template, *fds)
                finally:
                    os._exit(0)
            keeper.send(marshal.dumps((None, pid)))
        except OSError as error:
            keeper.send(marshal.dumps((str(error), None)))
        kernel.close_from(template + 1)
