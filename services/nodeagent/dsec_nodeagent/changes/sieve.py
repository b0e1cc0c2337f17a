"""A grader's layer: the changes under `keep`, less those that could steer the test runner."""

import os
import stat
from collections.abc import Iterator
from typing import Any

from dsec_nodeagent.changes import Refused, steering
from dsec_nodeagent.changes.compare import OPEN, Change, is_dir, pattern, xattrs
from dsec_nodeagent.launcher.protect import trail

MAX_LISTED, MAX_LISTED_BYTES = 1000, 128 << 10
"""For each list of what was left out."""


def _within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory.rstrip('/')}/")


class Sieve:
    """It writes in overlayfs' own form. Changes come parents first, and it makes every directory that it enters."""

    def __init__(self, action: dict[str, Any], baseline: str, target: str) -> None:
        """A path means what it does in the `baseline`, whose links the agent had no hand in."""
        self._keep = {*action["keep"], *(trail(path, baseline)[-1] for path in action["keep"])}
        self._allow, self._target = pattern(action["allow"]), target
        self._import_roots = {*self._keep, trail(action["cwd"], baseline)[-1]}
        self._outside: list[str] = []
        self._steering: dict[str, str] = {}
        self._more = self._outside_bytes = self._steering_bytes = 0

    def run(self, changes: Iterator[Change]) -> dict[str, object]:
        left_out, allowed, inherited = "", "", None
        for change in changes:
            path = change.path
            if not (left_out and _within(path, left_out)):
                left_out, inherited = "", None
            elif inherited or change.old_parent is not None:
                self._note(change, inherited)
            if left_out:
                continue
            if not any(_within(path, kept) for kept in self._keep):
                if is_dir(change.info) and any(_within(kept, path) for kept in self._keep) and self._on_the_way(change):
                    continue
                left_out = path
                self._note(change, None)
                continue
            if self._allow.match(path):
                allowed = path
            if (allowed and _within(path, allowed)) or not (reason := steering.why(change, self._import_roots)):
                self._write(change, change.parent)
            else:
                left_out, inherited = path, reason
                self._note(change, reason)
        return {"outside": self._outside, "steering": self._steering, "more": self._more}

    def _note(self, change: Change, reason: str | None) -> None:
        if change.letter == "P" or (reason and steering.is_harmless(change)):
            return
        path = (raw := os.fsencode(change.path)).decode(errors="replace")
        if reason and len(self._steering) < MAX_LISTED and self._steering_bytes < MAX_LISTED_BYTES:
            self._steering[path] = reason
            self._steering_bytes += len(raw)
        elif not reason and len(self._outside) < MAX_LISTED and self._outside_bytes < MAX_LISTED_BYTES:
            self._outside.append(path)
            self._outside_bytes += len(raw)
        else:
            self._more += 1

    def _on_the_way(self, change: Change) -> bool:
        """A directory above a kept path stays as the baseline has it. False if that has something else there."""
        if change.letter == "A" or change.old_parent is None:
            self._write(change, change.parent)
        elif is_dir(before := os.lstat(change.name, dir_fd=change.old_parent)):
            self._write(change._replace(info=before), change.old_parent)
        else:
            return False
        return True

    def _write(self, change: Change, source: int) -> None:
        path, info = self._target + change.path, change.info
        if len(os.fsencode(path)) > 4000:
            raise Refused(f"a path is too long: {change.path[:200]!r}...")
        if info is None:
            return os.mknod(path, stat.S_IFCHR)
        if stat.S_ISDIR(info.st_mode):
            os.mkdir(path)
        elif stat.S_ISLNK(info.st_mode):
            os.symlink(os.readlink(change.name, dir_fd=source), path)
        elif stat.S_ISREG(info.st_mode):
            _copy(os.open(change.name, OPEN, dir_fd=source), path, info.st_size)
        else:
            return None
        os.lchown(path, info.st_uid, info.st_gid)
        if not stat.S_ISLNK(info.st_mode):
            os.chmod(path, stat.S_IMODE(info.st_mode))
            for name, value in xattrs(source, change.name).items():
                os.setxattr(path, name, value)
        return os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns), follow_symlinks=False)


def _copy(source: int, path: str, size: int) -> None:
    """Holes stay holes."""
    with open(source, "rb", buffering=0), open(path, "xb", buffering=0) as target:
        target.truncate(size)
        end = 0
        while end < size:
            try:
                start = os.lseek(source, end, os.SEEK_DATA)
            except OSError:  # only a hole is left
                return
            end = os.lseek(source, start, os.SEEK_HOLE)
            target.seek(start)
            while start < end:
                start += os.sendfile(target.fileno(), source, start, end - start) or end
