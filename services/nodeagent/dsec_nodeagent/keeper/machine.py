"""What every way of running something in a sandbox shares: its defaults, and deciding whose fault an end was."""

import errno
import os
import shutil
import signal
import time
from collections import deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dsec_common import layer_health
from dsec_nodeagent.container.child import Ending
from dsec_nodeagent.container.runtime import Container
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.pipes import Source
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.images import Root
from dsec_schemas.operations import Command, Exit, Status
from dsec_schemas.sandboxes import Spec

DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
THREAD_COUNTS = ("OMP_NUM_THREADS", "GOMAXPROCS", "RAYON_NUM_THREADS")
"""For those that count the CPUs that they may be scheduled on, which is all of them. `nproc` reads the first."""
KILLED, TIMED_OUT, CANNOT_RUN, NOT_FOUND = 128 + signal.SIGKILL, 124, 126, 127
MAX_LINGERING = 128
_KILLED_FOR_NODE = "the node ran out of memory and killed a process that was within its limit"
NO_ROOM = 1 << 20


def working_directory(spec: Spec, root: Root) -> str:
    return os.path.join("/", root.config.workdir or "", spec.cwd or "").rstrip("/") or "/"


@dataclass(slots=True)
class Watch:
    """How things stood when an operation began."""

    oom_kills: int
    shortages: int
    clock: float
    began: float = field(default_factory=time.monotonic)
    date: float = field(default_factory=time.time)
    timed_out: bool = False


class Machine:
    def __init__(self, container: Container, spec: Spec, root: Root, node_dir: Path) -> None:
        self.container, self.spec, self.root, self._node_dir = container, spec, root, node_dir
        self.user = spec.user or root.config.user
        self.cwd = working_directory(spec, root)
        self._last = Watch(0, container.tree.shortages(), 0)
        self._lingering: deque[Source] = deque()

    def request(self, command: Command, argv: list[str]) -> dict[str, Any]:
        """For the launcher. Later sources of a variable win: ours, image, network rules, sandbox, command."""
        ours = DEFAULT_ENV | {"HOSTNAME": self.container.blank.hostname} | ({"TERM": "xterm"} if command.pty else {})
        if self.container.cpus:
            ours |= dict.fromkeys(THREAD_COUNTS, str(self.container.cpus))
        return {
            "kind": "command",
            "argv": argv,
            "env": ours
            | self.root.config.env
            | self.container.network_env
            | self.spec.env
            | self.spec.secrets
            | (command.env or {}),
            "cwd": self._directory(command.cwd) if command.cwd else self.cwd,
            "user": command.user or self.user,
            "terminal": command.pty is not None,
        }

    def _directory(self, path: str) -> str:
        """Only the launcher knows the user's home."""
        return path if path.partition("/")[0] == "~" else os.path.join(self.cwd, path)

    def login(self, command: Command) -> list[str]:
        return ["-l"] if (self.spec.login if command.login is None else command.login) else []

    def linger(self, source: Source) -> None:
        """Keep a pipe open for the background jobs that still have it."""
        source.detach()
        if not source.closed:
            self._lingering = deque(other for other in self._lingering if not other.closed)
            self._lingering.append(source)
            if len(self._lingering) > MAX_LINGERING:
                self._lingering.popleft().close()

    def close(self) -> None:
        for source in self._lingering:
            source.close()

    def watch(self) -> Watch:
        """Raises, once, if the node has killed a background process since the last look."""
        now = Watch(self.container.group.oom_kills(), self.container.tree.shortages(), self.container.clock.now())
        before, self._last = self._last, replace(now)
        if now.shortages > before.shortages and now.oom_kills > before.oom_kills:
            raise InfrastructureError(_KILLED_FOR_NODE)
        return now

    def status(self, watch: Watch, ending: Ending) -> Status:
        """How a process ended. Raises if the platform had a hand in it."""
        if problem := layer_health.problem(self._node_dir, self.root.layers, watch.date, watch.timed_out):
            raise InfrastructureError(problem)
        if ending.code and shutil.disk_usage(self._node_dir).free < NO_ROOM:
            raise InfrastructureError(
                "the node's own disk is full, so a write may have failed within the sandbox's limit"
            )
        group, report = self.container.group, ending.report
        short = self.container.tree.shortages() > watch.shortages
        if (ending.code or short) and (kills := group.oom_kills()) > watch.oom_kills:
            self._last.oom_kills = kills
            if short or not group.reached_memory_limit():
                raise InfrastructureError(_KILLED_FOR_NODE)
            if ending.code == KILLED and not watch.timed_out:
                return "oom"
        if watch.timed_out:
            return "timeout"
        if report and report.errno in (errno.ENOMEM, errno.EAGAIN) and report.stage == "enter":
            return "crashed"
        if report and report.stage == "enter":
            raise InfrastructureError(f"cannot start a process in the sandbox: {report.message}")
        return "signaled" if ending.signaled else "exited"

    def exit(self, op: Operation, watch: Watch, ending: Ending, *, through_shell: bool) -> Exit:
        status, code = self.status(watch, ending), ending.code
        if status == "timeout":
            code = TIMED_OUT
        elif report := ending.report:
            op.print(1, f"dsec: {report.message}\n".encode())
            code = NOT_FOUND if report.errno == errno.ENOENT else CANNOT_RUN
            if through_shell and report.errno not in (errno.ENOTDIR, errno.EINVAL, errno.E2BIG):
                status = "crashed"  # not a bad directory, user or environment: the sandbox's shell is gone
        return Exit(
            status=status,
            code=code,
            duration=self.container.clock.now() - watch.clock,
            queued=watch.began - op.received,
        )
