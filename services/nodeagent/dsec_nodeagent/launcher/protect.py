"""Paths that root inside cannot write, move, or reach another way.

The path itself is a read-only mount. Every directory and link on the way to it is *pinned*: the kernel will not
rename or remove what is a mount point anywhere in the namespace, so each becomes one in a copy of the root that the
sandbox cannot reach. In the sandbox's own view they stay ordinary, and `rename` across them still works.
"""

import os

from dsec_common import linux
from dsec_nodeagent.launcher import kernel

MAX_LINKS = 40


def trail(path: str, root: str = "") -> list[str]:
    """Every entry that looking up `path` passes, by its real path below `root`. The last is what it names."""
    passed, here, pending, links = [], "", path.split("/")[::-1], 0
    while pending:
        name = pending.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            passed.append(entry := f"{here}/{name}")
            if not os.path.islink(root + entry):
                here = entry
            elif (links := links + 1) < MAX_LINKS:
                target = os.readlink(root + entry)
                here, pending = "" if target.startswith("/") else here, pending + target.split("/")[::-1]
    return [*passed, here or "/"]


def protect(init: int, paths: list[str]) -> list[str]:
    """Returns the paths that do not exist, in which case it has done nothing."""
    stage = os.open(f"/proc/{init}/root/stage", os.O_PATH)
    linux.setns(os.open(f"/proc/{init}/ns/mnt", os.O_RDONLY), linux.CLONE_NEWNS)
    if missing := [path for path in paths if not os.path.exists(path)]:
        return missing
    os.fchdir(stage)
    linux.mount("/", "root", flags=linux.MS_BIND)
    trails = [trail(path) for path in paths]
    for entry in {entry for way in trails for entry in way[:-1]}:
        if os.path.lexists(f"root{entry}"):  # what lies in /dev and /proc is not in the copy
            kernel.mount_on_itself(f"root{entry}")
    for target in sorted({way[-1] for way in trails}):
        if target != "/":
            linux.mount(target, target, flags=linux.MS_BIND | linux.MS_REC)
        linux.mount("", target, flags=linux.MS_BIND | linux.MS_REMOUNT | linux.MS_RDONLY | linux.MS_NODEV)
    return []
