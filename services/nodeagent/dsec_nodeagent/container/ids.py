"""A range of host user ids for each sandbox, so that sandboxes share no per-user kernel limit.

A byte lock in one host-wide file claims a block of ranges, so keepers of every cluster on the host stay
clear of each other, and a keeper's claims end with it.
"""

import fcntl
import grp
import os
import pwd
from pathlib import Path

from dsec_nodeagent.launcher.kernel import ID_RANGE
from dsec_schemas.errors import InfrastructureError

LOCK = "/run/dsec-ids.lock"
RANGES = 2**32 // ID_RANGE - 1
BLOCK = 16


def _taken() -> set[int]:
    """The ranges that hold a real user or group, or ids delegated to one."""
    spans = [(user.pw_uid, 1) for user in pwd.getpwall()] + [(group.gr_gid, 1) for group in grp.getgrall()]
    spans.append((0, 4 * ID_RANGE))  # where useradd and systemd begin to hand out ids
    for path in (Path("/etc/subuid"), Path("/etc/subgid")):
        for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
            fields = line.strip().split(":")
            if len(fields) == 3 and fields[1].isdecimal() and fields[2].isdecimal():
                spans.append((int(fields[1]), int(fields[2])))
    return {index for first, size in spans for index in range(first // ID_RANGE, (first + size - 1) // ID_RANGE + 1)}


class IdRanges:
    def __init__(self) -> None:
        self._lock = os.open(LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._taken = _taken()
        self._unclaimed = list(range(0, RANGES, BLOCK))
        self._free: list[int] = []

    def take(self) -> int:
        """The first id of a free range."""
        while not self._free:
            block = next((block for block in self._unclaimed if self._claim(block)), None)
            if block is None:
                raise InfrastructureError("every range of user ids on this host is in use")
            self._unclaimed.remove(block)
            self._free = [index for index in range(block, min(block + BLOCK, RANGES)) if index not in self._taken]
        return self._free.pop() * ID_RANGE

    def give_back(self, first_id: int) -> None:
        self._free.append(first_id // ID_RANGE)

    def _claim(self, block: int) -> bool:
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, block)
        except (BlockingIOError, PermissionError):
            return False
        return True
