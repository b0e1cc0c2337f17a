"""Changes as `dsec_schemas.preview.Preview`. Its size and its time are bounded, whatever the sandbox has written."""

import difflib
import itertools
import json
import os
import signal
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dsec_nodeagent.changes.compare import OPEN, Change, is_dir, lstat
from dsec_nodeagent.changes.steering import RESIDUE

MAX_FILES, MAX_FILE, MAX_HUNKS, MAX_PATH = 200, 512 * 1024, 32 * 1024, 512
CPU_SECONDS = 0.5
"""For all the diffs together: difflib takes cubic time on lines that were chosen for that."""

_KINDS = {"A": "added", "M": "modified", "D": "deleted"}
_UNOPENED = (*RESIDUE, ".git", "node_modules")


class _NoText(Exception):
    """Says why."""


@dataclass
class _Share:
    room: int
    """Bytes of JSON."""
    files: list[dict[str, str]] = field(default_factory=list)


class Previewer:
    """What lies under the directories `first` has room of its own, so that an installed package cannot crowd it out."""

    def __init__(self, first: list[str], secrets: list[tuple[str, str]]) -> None:
        self._first = tuple(f"{path.rstrip('/')}/" for path in first)
        self._secrets = sorted((pair for pair in secrets if pair[0]), key=lambda pair: -len(pair[0]))
        self._near, self._far = _Share(192 * 1024), _Share(48 * 1024)
        self._more, self._seconds = 0, CPU_SECONDS

    def watch(self, changes: Iterator[Change]) -> Iterator[Change]:
        unopened = "\0"
        for change in changes:
            if not change.path.startswith(unopened):
                if change.name in _UNOPENED and is_dir(change.info):
                    unopened = f"{change.path}/"
                if change.letter != "P" and change.name not in RESIDUE:
                    self._add(change)
            yield change

    def result(self) -> dict[str, Any]:
        return {"files": self._near.files + self._far.files, "more": self._more}

    def _add(self, change: Change) -> None:
        share = self._near if f"{change.path}/".startswith(self._first) else self._far
        if len(share.files) == MAX_FILES or share.room <= 0:
            self._more += 1
            return
        path = self._redact(os.fsencode(change.path).decode(errors="replace"))[:MAX_PATH] + "/" * is_dir(change.info)
        entry = {"kind": _KINDS[change.letter], "path": path}
        try:
            entry |= self._compare(change, min(MAX_HUNKS, share.room // 2))
        except (_NoText, OSError) as reason:  # a grade must not fail for the sake of its preview
            entry["note"] = str(reason)
        share.files.append(entry)
        share.room -= len(json.dumps(entry))

    def _compare(self, change: Change, room: int) -> dict[str, str]:
        if is_dir(change.info):
            return {"note": "its contents are not listed"} if change.name in _UNOPENED else {}
        new = self._lines(change.parent, change.name, change.info)
        old = self._lines(change.old_parent, change.name, lstat(change.old_parent, change.name))
        if not (hunks := self._hunks(old, new)):
            return {"note": "only its attributes differ"} if change.letter == "M" else {}
        return {"hunks": hunks[:room]} | ({"note": "the rest is cut off"} if len(hunks) > room else {})

    def _lines(self, parent: int | None, name: str, info: os.stat_result | None) -> list[str]:
        if parent is None or info is None or is_dir(info):
            return []
        if stat.S_ISLNK(info.st_mode):
            data = b"a link to " + os.readlink(os.fsencode(name), dir_fd=parent)
        elif not stat.S_ISREG(info.st_mode):
            raise _NoText("not a regular file")
        elif info.st_size > MAX_FILE:
            raise _NoText(f"too large to show, with {info.st_size:,} bytes")
        else:
            with open(os.open(name, OPEN, dir_fd=parent), "rb") as file:
                data = file.read(MAX_FILE)
        if b"\0" in data:
            raise _NoText(f"binary, with {info.st_size:,} bytes")
        text = self._redact(data.decode(errors="replace"))
        return text.removesuffix("\n").split("\n") if text else []

    def _redact(self, text: str) -> str:
        """Before the diff, which would part a secret's lines so that nothing later could find it."""
        for value, stand_in in self._secrets:
            text = text.replace(value, stand_in)
        return text

    def _hunks(self, old: list[str], new: list[str]) -> str:
        def give_up(*_: object) -> None:
            self._seconds = 0
            raise _NoText("too slow to compare")

        if bool(old) != bool(new):  # what difflib would say, many times sooner
            lines, sign = (old, "-") if old else (new, "+")
            span = f"1,{len(lines)}" if len(lines) > 1 else "1"
            return f"\n{sign}".join([f"@@ -{span} +0,0 @@" if old else f"@@ -0,0 +{span} @@", *lines])
        if not self._seconds:
            give_up()
        signal.signal(signal.SIGVTALRM, give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds)
        try:
            return "\n".join(itertools.islice(difflib.unified_diff(old, new, lineterm=""), 2, None))
        finally:
            self._seconds = min(self._seconds, signal.setitimer(signal.ITIMER_VIRTUAL, 0)[0])
