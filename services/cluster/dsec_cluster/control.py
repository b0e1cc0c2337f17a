"""`dsec up` and `dsec down`."""

import contextlib
import fcntl
import os
import re
import select
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from dsec_cluster import ClusterError, doctor, programs
from dsec_cluster.state import Options, State, invoker, make_directory, open_private, supervisor_pid
from dsec_cluster.supervisor import LISTENING, READY, STOP_SIGNALS
from dsec_cluster.teardown import teardown
from dsec_schemas.importing import without_aiohttp

NOTIFY_SOCKET = "NOTIFY_SOCKET"
NOT_INHERITED = ("DSEC_TOKEN", "DSEC_CA", "DSEC_CREDENTIAL", NOTIFY_SOCKET)


@contextlib.contextmanager
def _turn(home: Path) -> Iterator[None]:
    """One `up` or `down` at a time in a home."""
    fd = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _clear(home: Path) -> bool:
    """Clear away what a killed supervisor left. False if it left nothing."""
    state = State.load(home)
    if not state or not (state.cgroups or state.run_dir.exists()):
        return False
    teardown(state)
    return True


def _launch(state: State, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    inherited = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    env = {**inherited, **variables, "DSEC_HOME": str(state.home)}
    if invoker()[0]:
        env["PYTHONDONTWRITEBYTECODE"] = "1"  # leave no file of root's in the user's installation
    command = programs.python("dsec_cluster.supervisor")
    # systemd owns the cgroup tree, and must be asked for a part of it, unless we are a unit that has been given one.
    if state.nodes and Path("/run/systemd/system").is_dir() and NOTIFY_SOCKET not in os.environ:
        scope = ["systemd-run", "--scope", "--quiet", "--collect", "--description=dsec cluster"]
        command = [*scope, "-p", "Delegate=yes", "-p", "TasksMax=infinity", *command]
    with open(open_private(state.log("supervisor"), os.O_WRONLY | os.O_APPEND), "ab") as log:
        return subprocess.Popen(
            command,
            bufsize=0,
            env=env,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            umask=0o022,
        )


def _start(home: Path, options: Options, credential: str | None) -> subprocess.Popen[bytes]:
    with without_aiohttp():
        from dsec_cluster.founding import Founding  # needs the [node] extra, which the doctor has only now found

    _clear(home)
    founding = Founding(home, options)
    try:
        founding.prepare(credential)
    except BaseException:
        shutil.rmtree(founding.state.run_dir, ignore_errors=True)
        raise
    supervisor = _launch(founding.state, founding.shared)
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # honour nohup
            signal.signal(number, lambda *_: supervisor.terminate())
    assert supervisor.stdin and supervisor.stdout
    report = supervisor.stdout.read(1)
    try:
        with contextlib.suppress(BrokenPipeError), supervisor.stdin:
            if report == LISTENING.encode():
                report = b""
                founding.open_bus(lambda: supervisor.poll() is None)
                supervisor.stdin.write(b"1")
    except BaseException:
        supervisor.wait()  # it takes the end of its input for a stop
        raise
    if (text := os.fsdecode(report + supervisor.stdout.read())) != READY:
        supervisor.wait()
        raise ClusterError(text or f"the supervisor ended while starting; see {founding.state.log('supervisor')}")
    return supervisor


def _tell_systemd() -> None:
    if path := os.environ.get(NOTIFY_SOCKET):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", re.sub("^@", "\0", path))


def up(home: Path, options: Options, detach: bool, credential: str | None) -> None:
    several = bool(options.peers) or options.servers > 1
    doctor.require(node=bool(options.nodes), server=not options.join, several=several)
    make_directory(home)
    what = f"The {'node' if options.join else 'cluster'} in {home}"
    with _turn(home):
        if supervisor_pid(home) is not None:
            running = State.load(home)
            if not (detach and running and running.options == options):
                other = "" if running and running.options == options else " with other options"
                raise ClusterError(f"a cluster is already running in {home}{other}; `dsec down` stops it")
            print(f"{what} is already running.")
            return
        supervisor = _start(home, options, credential)
    print(f"{what} is ready. {'`dsec down`' if detach else 'Ctrl-C'} stops it.", flush=True)
    if (state := State.load(home)) and state.http_url:
        print(f"The dashboard is at {state.http_url}/dashboard/, and `dsec env` prints a token for it.", flush=True)
    _tell_systemd()
    if not detach and supervisor.wait():
        down(home)
        raise ClusterError(f"the supervisor ended abnormally; see {home / 'logs/supervisor.log'}")


def _stop_supervisor(home: Path) -> bool:
    pid = supervisor_pid(home)
    if pid is None:
        return False
    if pid <= 1:
        raise ClusterError(f"the cluster in {home} runs in another pid namespace; stop it from there")
    with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb") as pidfd:
        if supervisor_pid(home) == pid:  # so the descriptor is the supervisor's, not a successor's to its pid
            signal.pidfd_send_signal(pidfd.fileno(), signal.SIGTERM)
            signal.pidfd_send_signal(pidfd.fileno(), signal.SIGCONT)
            if not select.select([pidfd], [], [], 300)[0]:
                signal.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)
                select.select([pidfd], [], [])
    return True


def down(home: Path) -> bool:
    """False if there was nothing to stop."""
    if not home.is_dir():
        return False
    stopped = _stop_supervisor(home)  # an `up` that waits for its peers has the turn
    with _turn(home):
        stopped |= _stop_supervisor(home)
        return _clear(home) or stopped
