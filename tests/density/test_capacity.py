"""Admission at ceilings that no test may really reach. Plain files stand in for cgroups and the kernel's counts."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from dsec_nodeagent import capacity
from dsec_nodeagent.container.cgroups import Tree
from dsec_schemas.fields import GIB, MIB

KERNEL = {
    **dict.fromkeys(capacity.COUNTED, 100_000),
    "kernel/pid_max": 1_000_000,
    "kernel/threads-max": 1_000_000,
    "fs/file-max": 1_000_000,
    "fs/file-nr": 1000,
    "kernel/pty/max": 4096,
    "kernel/pty/reserve": 1024,
    "kernel/pty/nr": 0,
    "MemTotal": 20 * GIB,
    "MemAvailable": 19 * GIB,
}
CGROUP = {
    "memory.max": "",
    "memory.current": 0,
    "memory.stat": "active_file 0 inactive_file 0",
    "memory.pressure": "some avg10=0 full avg10=0",
    "cpu.stat": "usage_usec 0",
    "pids.max": "",
    "pids.current": 0,
}
NODE = "outer/sandboxes/n0"
STALLED = {f"{NODE}/memory.pressure": "some avg10=50 full avg10=50"}
FULL_OF_CACHE = {f"{NODE}/memory.current": 17 * GIB, f"{NODE}/memory.stat": f"active_file {16 * GIB} inactive_file 0"}


@pytest.fixture
def node(tmp_path, monkeypatch):
    def make(changes):
        numbers = KERNEL | changes
        monkeypatch.setattr(capacity, "_number", numbers.__getitem__)
        monkeypatch.setattr(capacity, "meminfo", numbers.__getitem__)
        monkeypatch.setattr(capacity, "DISK_RESERVE", changes.get("disk reserve", 0))
        monkeypatch.setattr(Tree, "prepare", lambda *_: None)
        (tmp_path / NODE).mkdir(parents=True)
        for group in (NODE, "outer/sandboxes", "outer"):
            for name, text in CGROUP.items():
                (tmp_path / group / name).write_text(str(changes.get(f"{group}/{name}", text)))
        roots = {"unified": (tmp_path / NODE).parent}
        settings = SimpleNamespace(home=tmp_path, cgroups=roots, node_memory=None, max_sandboxes=None)
        return capacity.Capacity(settings, Tree(roots, "n0"))

    return make


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({f"{NODE}/memory.current": 15 * GIB}, "memory is short"),
        ({"MemAvailable": 2 * GIB}, "memory is short"),
        ({"outer/memory.max": 4 * GIB, "outer/memory.current": 3600 * MIB}, "memory is short"),
        (STALLED | FULL_OF_CACHE, "waiting for memory"),
        ({f"{NODE}/pids.current": 460_000}, "process ids"),
        ({"outer/pids.max": 4000, "outer/pids.current": 3700}, "process ids"),
        ({"fs/file-nr": 950_000}, "descriptors"),
        ({"kernel/pty/nr": 3050}, "terminals"),
        ({"fs/mount-max": 200}, "mounts"),
        ({"user/max_net_namespaces": 200}, "namespaces"),
        ({"disk reserve": 2**60}, "disk"),
    ],
)
def test_it_refuses_near_each_ceiling_and_says_which(node, changes, reason):
    room, nearest = node(changes).room(100, 0)
    assert room == 0 and reason in nearest


def test_one_sandbox_that_thrashes_in_its_own_limit_does_not_close_the_node(node):
    assert node(STALLED | {f"{NODE}/memory.current": 24 * MIB}).room(1, 0)[0] > 100


def test_the_young_and_those_still_starting_are_allowed_for(node):
    host = node({})
    room = host.room(0, 0)[0]
    assert host.room(50, 50)[0] == room - 50
    host.admit("a", "container")
    host.admit("b", "microvm")
    assert host.room(2, 0)[0] == room - 11


def test_all_of_a_hosts_nodes_together_leave_it_memory_and_process_ids(node, tmp_path):
    host = node({"kernel/pid_max": 32768})
    memory, pids = (int(Path(tmp_path, "outer/sandboxes", name).read_text()) for name in ("memory.max", "pids.max"))
    assert memory == 18 * GIB
    assert host.sandboxes < pids < 32768 - 3000 - host.sandboxes * capacity.PIDS_OUTSIDE
