"""One virtual machine: a container that outlasts each QEMU process in it, and the files that QEMU is handed.

The container's root is the payload. QEMU runs there as nobody, without a network, under the container's
seccomp allowlist and its own filter, in the sandbox's cgroup.
"""

import asyncio
import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import Callable
from typing import Any

from dsec_common.changes import Changes
from dsec_common.virtualization import KVM
from dsec_nodeagent.container.child import Child, Ending
from dsec_nodeagent.container.runtime import Container
from dsec_nodeagent.keeper import pipes
from dsec_nodeagent.vm.drives import owned
from dsec_nodeagent.vm.dump import Dump
from dsec_nodeagent.vm.hardware import Boot, CommandLine, Files, Shape
from dsec_nodeagent.vm.qmp import Qmp, QmpError
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.fields import GIB

NOBODY = 65534
CONSOLE_TAIL = 4096
MIGRATION_TIMEOUT = 600
_CAPABILITIES = [{"capability": name, "state": True} for name in ("x-ignore-shared", "events")]


def _store(reader: int, target: int, limit: int) -> None:
    """QEMU never holds the file, so it cannot make that any larger. Blocks, and closes `reader`."""
    with open(reader, "rb"):
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, pipes.LARGE)
        size = 0
        while done := os.splice(reader, target, pipes.LARGE, offset_dst=size):
            if (size := size + done) > limit:
                raise OSError("the saved guest is larger than its memory")


class Machine:
    """Takes over `jail` and `closing`. Set `on_end` and `on_event` before it starts."""

    qmp: Qmp

    def __init__(
        self, jail: Container, shape: Shape, files: Files, largest_file: int, closing: contextlib.ExitStack
    ) -> None:
        self.jail, self.shape, self.files, self._largest_file = jail, shape, files, largest_file
        # We keep QEMU's end too, so that bytes on their way outlast the process.
        self.port, self._far_port = map(closing.enter_context, socket.socketpair())
        self.screenshot = os.memfd_create("screenshot")
        closing.callback(os.close, self.screenshot)
        self.screenshot_path = ""
        self.on_end: Callable[[Ending], None] = lambda _: None
        """QEMU has ended, and not at our request."""
        self.on_event: Callable[[str, dict[str, Any]], None] = lambda *_: None
        self.shutdown: str | None = None
        """Why the guest has stopped itself."""
        self.template: dict[str, int] = {}
        """The file that its base memory started from, if any. A dump need not hold what that does."""
        self._child: Child | None = None
        self._expected = False
        self._console = bytearray()
        self._migration = ""
        self._changes = Changes()
        if shape.kvm:
            path = f"/proc/{jail.blank.pid}/root{KVM}"
            os.mknod(path, stat.S_IFCHR | 0o600, os.stat(KVM).st_rdev)
            os.chown(path, jail.blank.first_id + NOBODY, -1)
        self._closing = closing.pop_all()

    def keep_template(self, dump: Dump) -> None:
        if self.shape.rest and "base" in dump.files:
            self.template = {"base": owned(self._closing, os.dup(dump.files["base"]))}

    @property
    def console(self) -> str:
        """The last of what QEMU and the guest's serial port have printed."""
        return self._console.decode(errors="replace")

    async def start(self, *, boot: Boot | None = None, dump: Dump | None = None, run: bool = True) -> None:
        """Boot the guest, or go on from a `dump`. Unless it is to `run`, it is only loaded."""
        try:
            await self._spawn(boot, dump, run)
            await self.qmp.call("qmp_capabilities")
            await self.qmp.call("migrate-set-capabilities", {"capabilities": _CAPABILITIES})
            if dump:
                with open(f"/proc/self/fd/{dump.stream}", "rb") as own_offset:
                    await self._migrate("migrate-incoming", own_offset.fileno())
            if run:
                await self.qmp.call("cont")
        except QmpError as error:
            await self.stop()
            raise InfrastructureError(f"{error}\n{self.console[-1000:]}") from None
        self._expected = False

    async def _spawn(self, boot: Boot | None, dump: Dump | None, run: bool) -> None:
        files, self._expected = self.files, True
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            monitor, far_monitor = socket.socketpair()
            ours.enter_context(monitor)
            line = CommandLine(self.shape, theirs.enter_context(far_monitor).fileno(), self._far_port.fileno())
            self.screenshot_path = line.path(self.screenshot)
            line.memory(dump.files if dump else {})
            if files.own_disk:
                line.for_disk(files)
            else:
                line.for_image(files, boot)
            reader, writer = pipes.pipe()
            theirs.callback(os.close, writer)
            output = pipes.Source(reader, self._print)
            ours.callback(output.close)
            streams = [theirs.enter_context(open(os.devnull, "rb")).fileno(), writer, writer, *line.fds]
            # No file that it was handed can grow past the sandbox's disk. The unit is 512 bytes.
            limited = f'trap "" XFSZ; ulimit -f {self._largest_file // 512 + 1} && exec "$@"'
            waiting = ["-incoming", "defer"] * bool(dump) + ["-S"] * (not run)
            request = {
                "kind": "command",
                "argv": ["/busybox", "sh", "-c", limited, "sh", *line.argv, *waiting],
                "env": {"PATH": ""},
                "cwd": "/",
                "user": f"{NOBODY}:{NOBODY}",
                "numbers": tuple(range(len(streams))),
            }
            self._child = child = await self.jail.start(request, streams)
            ours.pop_all()
        self.qmp = qmp = Qmp(monitor, self._event)

        def ended(_: object) -> None:
            qmp.read()
            qmp.close()
            output.drain()
            output.close()
            if report := child.ended.result().report:
                self._print(report.message.encode())
            self._changes.announce()
            if not self._expected:
                self.on_end(child.ended.result())

        child.ended.add_done_callback(ended)

    def _print(self, data: bytes) -> None:
        self._console += data
        del self._console[:-CONSOLE_TAIL]

    def _event(self, name: str, data: dict[str, Any]) -> None:
        if name == "MIGRATION":
            self._migration = str(data.get("status"))
            self._changes.announce()
        elif name == "SHUTDOWN" and data.get("guest"):
            self.shutdown = str(data.get("reason"))[:40]
        else:
            self.on_event(name, data)

    async def _migrate(self, command: str, fd: int) -> None:
        self._migration = ""
        await self.qmp.call("getfd", {"fdname": "state"}, fd)
        await self.qmp.call(command, {"uri": "fd:state"})
        await self._changes.until(
            lambda: self._migration in ("completed", "failed") or not self.running, MIGRATION_TIMEOUT
        )
        if self._migration != "completed":
            raise QmpError(f"QEMU failed at {command}")

    @property
    def running(self) -> bool:
        return self._child is not None and not self._child.ended.done()

    async def save(self, state: int) -> None:
        """Write the guest to a file, all but what it maps shared. It stays stopped."""
        await self.qmp.call("stop")
        await self.qmp.call("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        reader, writer = os.pipe()
        storing = asyncio.ensure_future(
            asyncio.to_thread(_store, reader, state, self.shape.base + self.shape.rest + GIB)
        )
        with open(writer, "wb"):
            await self._migrate("migrate", writer)
        await asyncio.wait_for(asyncio.shield(storing), MIGRATION_TIMEOUT)

    def undelivered(self) -> bytes:
        """What has been written to the port, and the stopped guest has not taken."""
        try:
            return self._far_port.recv(1 << 22, socket.MSG_DONTWAIT | socket.MSG_PEEK)
        except BlockingIOError:
            return b""

    def discard_unread(self) -> None:
        """Empty the port, both ways."""
        for end in (self.port, self._far_port):
            with contextlib.suppress(BlockingIOError):
                end.recv(1 << 22, socket.MSG_DONTWAIT)

    def kill(self) -> None:
        self._expected = True
        if self._child and self.running:
            self._child.kill()

    async def stop(self) -> None:
        """End QEMU, and keep the rest."""
        self.kill()
        if self._child:
            await asyncio.shield(self._child.ended)
            await asyncio.sleep(0)  # its other callback

    async def destroy(self) -> None:
        await self.stop()
        await self.jail.destroy()
        await asyncio.to_thread(self._closing.close)  # freeing a large file takes a while
