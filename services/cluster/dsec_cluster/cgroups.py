"""The cluster's cgroups, nested under those of the process that starts it.

    <own>/<cluster name>/sandboxes         in every hierarchy; handed to the nodes, and holds no process
    <own>/<cluster name>/services          in the unified one; the services and all that they start
    <own>/dsec-others                      on a pure v2 host: the processes that were in <own>

A v2 cgroup other than the root cannot both hold processes and hand controllers down. So the processes
of <own> move one level down, where the same limits bind them, and move back after the last cluster.
"""

import contextlib
import errno
import os
from pathlib import Path

from dsec_cluster import ClusterError, mounts

UNIFIED = "unified"
CONTROLLERS = ("memory", "cpu", "pids")
SANDBOXES, SERVICES, OTHERS = "sandboxes", "services", "dsec-others"


def own() -> dict[str, Path]:
    """This process's cgroup in the unified hierarchy, and in the v1 ones that a node uses."""
    table = mounts.table()
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for key in set(controllers.split(",")).intersection(CONTROLLERS) if controllers else [UNIFIED]:
            for mount in table:
                holds = mount.kind == "cgroup2" if key == UNIFIED else mount.kind == "cgroup" and key in mount.options
                if holds and Path(path).is_relative_to(mount.root):
                    found[key] = mount.point / Path(path).relative_to(mount.root)
    if UNIFIED not in found:
        raise ClusterError("no cgroup2 file system is mounted: `mount -t cgroup2 none /sys/fs/cgroup/unified`")
    if found[UNIFIED].name == OTHERS:
        found[UNIFIED] = found[UNIFIED].parent
    return found


def plan(name: str) -> dict[str, str]:
    return {key: str(path / name) for key, path in own().items()}


def members(cgroup: Path) -> list[int]:
    try:
        return [int(pid) for pid in (cgroup / "cgroup.procs").read_text().split()]
    except FileNotFoundError:
        return []


def create(tops: dict[str, str]) -> None:
    top = Path(tops[UNIFIED])
    for path in tops.values():
        (Path(path) / SANDBOXES).mkdir(parents=True, exist_ok=True)
    (top / SERVICES).mkdir()
    if wanted := " ".join(f"+{controller}" for controller in CONTROLLERS if controller not in tops):
        for cgroup in (top.parent, top, top / SANDBOXES):
            _enable(cgroup, wanted)


def _is_root(cgroup: Path) -> bool:
    """The host's root. A container's only looks like it."""
    return not (cgroup / "cgroup.type").exists()


def _move_all(source: Path, target: Path) -> None:
    for pid in filter(None, members(source)):  # 0 stands for a process in another pid namespace
        with contextlib.suppress(ProcessLookupError):
            (target / "cgroup.procs").write_text(str(pid))


def _enable(cgroup: Path, controllers: str) -> None:
    for tries_left in reversed(range(20)):  # a process may fork while the others move
        if not _is_root(cgroup) and members(cgroup):
            (cgroup / OTHERS).mkdir(exist_ok=True)
            _move_all(cgroup, cgroup / OTHERS)
        try:
            (cgroup / "cgroup.subtree_control").write_text(controllers)
            return
        except OSError as error:
            if error.errno != errno.EBUSY or not tries_left:
                raise ClusterError(f"cannot enable {controllers} in {cgroup}: {error.strerror}") from None


def populated(cgroup: Path) -> bool:
    try:
        return "populated 1" in (cgroup / "cgroup.events").read_text()
    except FileNotFoundError:
        return False


def kill(cgroup: Path) -> None:
    """End every process in and below a cgroup of the unified hierarchy."""
    with contextlib.suppress(FileNotFoundError):
        (cgroup / "cgroup.kill").write_text("1")


def remove(top: Path) -> None:
    for directory, _, _ in os.walk(top, topdown=False):
        os.rmdir(directory)


def restore(parent: Path) -> None:
    """Undo what `create` did to the cgroup that it started in, unless something else now depends on it."""
    others = parent / OTHERS
    if others.is_dir() and [path for path in parent.iterdir() if path.is_dir()] == [others]:
        control = parent / "cgroup.subtree_control"
        control.write_text(" ".join(f"-{controller}" for controller in control.read_text().split()))
        while members(others):
            _move_all(others, parent)
        others.rmdir()
