"""The program itself. Its job is JSON on stdin."""

import contextlib
import errno
import json
import os
import sys

from dsec_common import linux
from dsec_nodeagent.changes import PLATFORM, REFUSED, Refused
from dsec_nodeagent.changes.compare import OPEN, pattern, walk


def _mount(name: str, layers: list[str]) -> int:
    os.makedirs(f"{name}/0")
    for number, layer in enumerate(layers, 1):  # short names, since the options must fit in a page
        os.symlink(layer, f"{name}/{number}")
    lower = ":".join(map(str, range(len(layers), -1, -1)))
    with contextlib.chdir(name):
        options = f"lowerdir={lower},redirect_dir=follow,metacopy=off,index=off,xino=on"
        linux.mount("overlay", ".", "overlay", linux.MS_RDONLY | linux.MS_NODEV | linux.MS_NOSUID, options)
    return os.open(name, OPEN)


def _compare() -> None:
    action, scratch, old, new, target = json.load(sys.stdin)
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    linux.mount("scratch", scratch, "tmpfs")
    os.chdir(scratch)
    hints = [os.open(layer, OPEN) for layer in set(old) ^ set(new)]
    changes = walk(_mount("old", old), _mount("new", new), hints, "", pattern([*PLATFORM, *action.get("exclude", [])]))
    with open(1, "wb", buffering=1 << 20) as output:
        if action["kind"] == "pack":
            from dsec_nodeagent.changes.pack import pack

            pack(changes, output)
        elif action["kind"] == "sieve":
            from dsec_nodeagent.changes.sieve import Sieve

            output.write(json.dumps(Sieve(action, target).run(changes)).encode())
        else:
            output.writelines(os.fsencode(f"{c.letter}{c.path}\0") for c in changes if c.letter != "P")


def main() -> None:
    try:
        _compare()
    except (Refused, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOSPC:
            raise
        print(error, file=sys.stderr)
        sys.exit(REFUSED)
