"""What one cluster takes of the host, read from its cgroups and processes."""

import contextlib
import os
from collections import Counter
from pathlib import Path

from benchmarks.systems.sdk import Dsec
from dsec_cluster import cgroups
from dsec_cluster.state import State
from dsec_nodeagent.container.cgroups import read

_PARTS = {"nats-server": "NATS", "dsec_lifecycle": "lifecycle"}
"""These two keep history."""


def _number(path: str, name: str) -> int:
    words = read(path).split()
    return int(words[words.index(name) + 1])


class Footprint:
    def __init__(self, system: Dsec) -> None:
        state = State.load(Path(system.env["DSEC_HOME"]))
        assert state
        self._top = Path(state.cgroups[cgroups.UNIFIED])

    def cpu_seconds(self) -> float:
        """Of the bus, every service and every sandbox."""
        return _number(f"{self._top}/cpu.stat", "usage_usec") / 1e6

    def holdings(self) -> dict[str, float]:
        """Of the bus and the services. Memory is in MiB, with each shared page counted once, and no page cache."""
        memory, descriptors, tables = Counter[str](), 0, {}
        processes = cgroups.members(self._top / cgroups.SERVICES)
        for pid in processes:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                part = _PARTS.get(read(f"/proc/{pid}/comm").strip(), "the other services")
                memory[f"memory in {part}"] += _number(f"/proc/{pid}/smaps_rollup", "Pss_Anon:")
                descriptors += len(os.listdir(f"/proc/{pid}/fd"))
                tables[os.readlink(f"/proc/{pid}/ns/mnt")] = read(f"/proc/{pid}/mountinfo").count("\n")
        groups = sum(_number(f"{self._top}/cgroup.stat", f"nr_{kind}descendants") for kind in ("", "dying_"))
        return {name: size / 1024 for name, size in memory.items()} | {
            "descriptors": descriptors,
            "mounts": sum(tables.values()),
            "processes": len(processes),
            "cgroups": groups,
        }
