"""What a node holds although it has no sandbox."""

import os
from pathlib import Path

from dsec_nodeagent.container.runtime import SPARES
from tests.faults.hosts import members, read


def loop_devices(home):
    files = Path("/sys/block").glob("loop*/loop/backing_file")
    return {path.parts[3] for path in files if read(path).startswith(f"{home}/")}


def _processes(hosts, node, keepers):
    """Beside its services, a node has one FUSE process and keepers, each with its launchers and spare blanks."""
    services = {item["pid"] for item in hosts.state(node)["services"]}
    fuse = hosts.pids(node, "fuse")
    if len(fuse) > 1:
        yield f"{len(fuse)} FUSE processes"
    helpers = []
    for pid in set(members(hosts.unified[node])) - services - {*fuse, *keepers}:
        if "\nPPid:\t" not in (status := read(f"/proc/{pid}/status")):
            continue
        if int(status.partition("\nPPid:\t")[2].split()[0]) in keepers:
            helpers.append(pid)
        else:
            yield f"process {pid}, {read(f'/proc/{pid}/cmdline')[:80]!r}"
    if len(helpers) > len(keepers) * (SPARES + 3):
        yield f"{len(helpers)} children of keepers"


def _disks(hosts, node, keepers):
    home, (agent,) = hosts.homes[node].home, hosts.pids(node, "nodeagent")
    mounts = [line.split() for line in read(f"/proc/{agent}/mounts").splitlines() if f" {home}/" in line]
    points = [point for _, point, *_ in mounts]
    yield from (f"{point} is mounted twice" for point in set(points) if points.count(point) > 1)
    directories = [point for point in points if Path(point).parent.name == "keepers"]
    if len(directories) != len(keepers):
        yield f"{len(directories)} mounted directories for {len(keepers)} keepers"
    disks = [device for device, _, kind, *_ in mounts if kind == "ext4"]
    if len(disks) > len(keepers) * SPARES:
        yield f"{len(disks)} mounted disks"
    idle = loop_devices(home) - {Path(device).name.rpartition("p")[0] for device in disks}
    if len(idle) > len(keepers):  # each may have one open for its next disks
        yield f"loop devices {sorted(idle)}"


def of_idle_node(hosts, node):
    keepers = hosts.pids(node, "keeper")
    groups = [
        top for root in hosts.cgroups[node] for top, _, _ in os.walk(root) if len(Path(top).relative_to(root).parts) > 3
    ]
    found = [*(f"cgroup {top}" for top in groups), *_processes(hosts, node, keepers), *_disks(hosts, node, keepers)]
    return [f"{node}: {one}" for one in found]


def of_stopped_node(hosts, node):
    return [*(top for top in hosts.cgroups[node] if top.exists()), *loop_devices(hosts.homes[node].home)]
