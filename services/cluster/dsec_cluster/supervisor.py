"""The process that holds a home and keeps its services running. They are forks of it, so it has no thread.

It starts the bus's servers, says `LISTENING` on its standard output, and holds the services back until a byte comes
on its standard input. Then it says `READY`. In place of either it gives the reason why not.
"""

import contextlib
import json
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from dsec_cluster import ClusterError, addresses, cgroups, forking, programs, sockets, swap
from dsec_cluster.addresses import Address
from dsec_cluster.state import Server, Service, State, become_supervisor, open_private, write_private
from dsec_cluster.teardown import reap, teardown
from dsec_common import linux

LISTENING, READY = "\0", "ready"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
START_TIMEOUT = 120
STEADY = 10
"""A service that has run for this many seconds is no longer one that keeps dying."""
TARGETS_FILE = "prometheus.json"
MAX_LOG = 32 * 2**20
DISK_FULL, DISK_FREE_AGAIN = 16 * 2**20, 64 * 2**20
MS_SLAVE = 0x80000
MUTE = 3
"""The exit code with which `voice` condemns a server."""


def back_off(deaths: int) -> float:
    """Seconds before a restart, after this many deaths in a row."""
    return 0 if deaths <= 1 else min(0.05 * 2.0 ** min(deaths - 1, 10), 5)


def note(text: str) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end the supervisor
        line = {"time": time.strftime("%FT%TZ", time.gmtime()), "level": "info", "service": "supervisor"}
        os.write(2, f"{json.dumps({**line, 'message': text})}\n".encode())


def _answers(server: Server) -> bool:
    """nats-server greets a client, by its name, once JetStream has recovered."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(server.host, server.host)
    try:
        with socket.create_connection((host, server.port), 1) as probe:
            return server.name.encode() in probe.recv(4096)
    except OSError:
        return False


@dataclass
class Child:
    service: Service
    process: subprocess.Popen[bytes] | None = None
    ready_fd: int | None = None
    started: float = 0
    due: float = 0
    """When to start it, while it is not running."""
    deaths: int = 0
    log_start: int = 0
    disk_full: bool = False
    listener: subprocess.Popen[bytes] | None = None
    mute: bool = False
    """These three are of a server of the bus."""


def _kill(server: Child) -> None:
    if server.process:  # our own child, which only `_step` reaps
        with open(os.pidfd_open(server.process.pid), "rb") as pidfd:
            signal.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)


class Supervisor:
    def __init__(self, state: State) -> None:
        self.state = state
        self.children = [Child(service) for service in state.services]
        self.servers = [child for child in self.children if child.service.name == programs.NATS]
        self.held_back = True
        self.serving = False
        self.stopping = False
        self.wake, wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake_write, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "stopping", True))

    def start(self) -> None:
        for child in self.servers:
            self._spawn(child)
        forking.preload()  # while the servers start
        self._await(self.servers)
        os.write(1, LISTENING.encode())
        while self.held_back:
            self._step_to_start()
        self._await(self.children)
        self.serving = True

    def _await(self, children: list[Child]) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while waiting := [child for child in children if not child.service.ready]:
            if time.monotonic() > deadline:
                raise self._failure(waiting[0], f"was not ready after {START_TIMEOUT} s")
            self._step_to_start()

    def _step_to_start(self) -> None:
        if self.stopping:
            raise ClusterError("stopped while starting")
        self._step()

    def serve(self) -> None:
        """Until told to stop, or until the home is deleted, since nobody could then tell us to."""
        while not self.stopping and self.state.at_home:
            self._step()

    def _step(self) -> None:
        """Start what is due, wait for something to happen, and record it."""
        before = repr(self.state.services)
        pause = 0.005 if any(child.process and not child.service.ready for child in self.servers) else 0.5
        has_bus = not self.held_back and (not self.servers or any(child.service.ready for child in self.servers))
        for child in self.servers if self.serving else ():
            self._mind_disk(child)
        for child in self.children:
            replaced = child.disk_full and self.state.stream_replicas > 1
            if not (child.service.pid or replaced) and (has_bus or child.service.name == programs.NATS):
                if child.due <= time.monotonic():
                    self._spawn(child)
                    pause = 0
                else:
                    pause = min(pause, child.due - time.monotonic())
        pipes = {child.ready_fd: child for child in self.children if child.ready_fd is not None}
        for fd in select.select([self.wake, *pipes, *([0] if self.held_back else [])], [], [], max(pause, 0))[0]:
            data = os.read(fd, 4096)
            if fd == 0:
                self.held_back = not data
                self.stopping |= not data
            elif fd in pipes:
                pipes[fd].service.ready = bool(data)
                pipes[fd].service.metrics = data.decode() if data.startswith(b"http") else None
                if pipes[fd].service.name == "gateway":
                    pipes[fd].service.metrics = self.state.http_url
                self._close_pipe(pipes[fd])
        for pid, code in reap():
            for child in self.children:
                if child.service.pid == pid:
                    if child.process:
                        child.process.returncode = code
                    self._ended(child, f"was killed by signal {-code}" if code < 0 else f"exited with {code}")
                elif child.listener and child.listener.pid == pid:
                    child.listener.returncode, child.mute = code, code == MUTE
                    if child.mute:
                        note(f"{child.service.label} cannot answer its peers")
                        _kill(child)
        for child, server in zip(self.servers, self.state.servers, strict=True):
            if child.process and not child.service.ready:
                child.service.ready = _answers(server)
                if child.service.ready and not Address(server.host).is_loopback:
                    sockets.limit_silence(child.process.pid, server.port)
                if child.service.ready and server.route_port:
                    child.listener = self._listen_to(server)
        try:
            if repr(self.state.services) != before:
                self.state.save()
                self._list_targets()
            self._rotate_logs()
        except OSError as error:
            note(f"cannot write to the home: {error}")

    def _mind_disk(self, server: Child) -> None:
        """A server hangs for good once a write has failed. So while its disk is full it leaves the work to its peers.

        One without peers runs without its streams, so that a sandbox that has filled the disk can still be stopped.
        """
        directory = programs.data_dir(self.state, server.service.replica)
        try:
            full = shutil.disk_usage(directory).free < (DISK_FREE_AGAIN if server.disk_full else DISK_FULL)
        except OSError:
            return
        if full != server.disk_full:
            note(f"the disk of {directory} {'is full, so the bus stores nothing there' if full else 'has room again'}")
            server.disk_full, server.deaths, server.due = full, 0, 0
            _kill(server)

    def _listen_to(self, server: Server) -> subprocess.Popen[bytes] | None:
        address = Address(addresses.advertised(self.state.options), server.port)
        url = addresses.url([address], self.state.url.startswith("tls://"))
        try:
            return subprocess.Popen(
                [*programs.python("dsec_cluster.voice"), url, server.name],
                env=programs.environment(self.state, None),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                preexec_fn=self._enlist,
            )
        except (OSError, subprocess.SubprocessError) as error:
            note(f"cannot listen to {server.name}: {error}")
            return None

    def _spawn(self, child: Child) -> None:
        service = child.service
        env = programs.environment(self.state, service.node)
        child.started = time.monotonic()
        try:
            with contextlib.ExitStack() as stack:
                log = stack.enter_context(
                    open(open_private(self.state.log(service.label), os.O_WRONLY | os.O_APPEND), "ab")
                )
                child.log_start = log.tell()
                if service.name == programs.NATS:
                    child.process = subprocess.Popen(
                        programs.server_command(self.state, service.replica, not child.disk_full),
                        env=env,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                        preexec_fn=self._enlist,
                    )
                    service.pid = child.process.pid
                else:
                    child.ready_fd, ready = os.pipe()
                    stack.callback(os.close, ready)
                    module = f"dsec_{service.name}"
                    service.pid = forking.start(module, env, log.fileno(), ready, lambda: self._enter(service))
        except (OSError, subprocess.SubprocessError) as error:
            self._ended(child, f"could not be started ({error})")
        else:
            service.restarts += self.serving
            note(f"started {service.label}, pid {service.pid}")

    def _enlist(self) -> None:
        """In a new service: see to it that it cannot be left behind."""
        if self.state.cgroups:
            Path(self.state.cgroups[cgroups.UNIFIED], cgroups.SERVICES, "cgroup.procs").write_text("0")
        else:
            linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)

    def _enter(self, service: Service) -> None:
        """The fork reads its own login, so that none is in the memory that all of them start with."""
        self._enlist()
        os.environ.update(json.loads(programs.variables_file(self.state, service).read_bytes()))

    def _ended(self, child: Child, how: str) -> None:
        """Only the service itself is replaced: what it started, such as keepers, lives on."""
        self._close_pipe(child)
        child.process, child.service.pid, child.service.ready = None, None, False
        was_mute, child.mute, child.listener = child.mute, False, None
        if not (self.serving or was_mute):
            raise self._failure(child, how)
        child.deaths = 1 if time.monotonic() - child.started > STEADY else child.deaths + 1
        child.due = time.monotonic() + back_off(child.deaths)
        note(f"{child.service.label} {how}; restarting in {back_off(child.deaths):.1f} s")

    def _close_pipe(self, child: Child) -> None:
        if child.ready_fd is not None:
            os.close(child.ready_fd)
            child.ready_fd = None

    def _failure(self, child: Child, how: str) -> ClusterError:
        path = self.state.log(child.service.label)
        lines = path.read_bytes()[child.log_start :].decode(errors="replace").splitlines()[-12:]
        return ClusterError("\n  ".join([f"{child.service.label} {how}. The end of {path}:", *lines]))

    def _list_targets(self) -> None:
        """For Prometheus's `file_sd_configs`."""
        targets = []
        for service in self.state.services:
            if service.metrics and not (service.name == "gateway" and service.replica):  # they share a port
                which = {"node": service.node} if service.node else {"replica": str(service.replica)}
                labels = {"service": service.name, **which}
                scheme, _, address = service.metrics.partition("://")
                targets.append({"targets": [address], "labels": labels | {"__scheme__": scheme}})
        if self.state.at_home:
            write_private(self.state.home / TARGETS_FILE, json.dumps(targets, indent=1), 0o644)

    def _rotate_logs(self) -> None:
        """Copy and truncate, because a service's children hold its log open too."""
        for label in ("supervisor", *(service.label for service in self.state.services)):
            path = self.state.log(label)
            if path.exists() and path.stat().st_size > MAX_LOG:
                older = open_private(path.with_suffix(".log.1"), os.O_WRONLY | os.O_TRUNC)
                with path.open("r+b") as log, open(older, "wb") as copy:
                    shutil.copyfileobj(log, copy)
                    log.truncate(0)


def _isolate() -> None:
    linux.unshare(linux.CLONE_NEWNS)
    # No mount of ours reaches the host, while the host can still mount a store or unmount a disk.
    linux.mount("none", "/", flags=linux.MS_REC | MS_SLAVE)


def _report(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, os.fsencode(text))
    os.dup2(2, 1)


def supervise(home: Path) -> None:
    become_supervisor(home)
    state = State.load(home)
    if not state:
        raise ClusterError(f"{home} has not been prepared; use `dsec up`")
    state.services = programs.services(state)
    supervisor = Supervisor(state)
    run_dir = os.open(state.run_dir, os.O_PATH)  # to find the swap file even if the home is moved
    try:
        if state.options.swap:
            swap.add(state.run_dir, state.options.swap)
        _run(state, supervisor)
    finally:
        swap.remove(Path(f"/proc/{os.getpid()}/fd/{run_dir}"))


def _run(state: State, supervisor: Supervisor) -> None:
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if state.nodes:  # nothing else needs root
        _isolate()
        state.cgroups = cgroups.plan(state.name)
    state.save()
    try:
        if state.cgroups:
            cgroups.create(state.cgroups)
        supervisor.start()
    except BaseException:
        try:
            teardown(state)
        except ClusterError as error:
            note(str(error))
        raise
    try:
        _report(READY)
        supervisor.serve()
    finally:
        note("stopping")
        teardown(state)


if __name__ == "__main__":
    try:
        supervise(Path(os.environ["DSEC_HOME"]))
    except (ClusterError, OSError) as problem:
        _report(str(problem))
        sys.exit(1)
