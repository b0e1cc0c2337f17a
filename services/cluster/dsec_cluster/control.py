"""`dsec up` and `dsec down`."""

import contextlib
import fcntl
import os
import select
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from dsec_cluster import ClusterError, doctor, programs
from dsec_cluster.state import (
    LOCK_FILE,
    Options,
    State,
    invoker,
    make_directory,
    name_of,
    open_private,
    supervisor_pid,
)
from dsec_cluster.supervisor import READY, STOP_SIGNALS
from dsec_cluster.teardown import teardown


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


def _launch(home: Path, options: Options) -> subprocess.Popen[bytes]:
    from dsec_cluster import bus  # needs the [node] extra, which the doctor has only now found

    _clear(home)
    previous = State.load(home)
    os.close(open_private(home / LOCK_FILE, os.O_RDONLY))
    state = State(home, name_of(home), bus.free_port(previous.port if previous else None), options)
    state.save()
    make_directory(home / "logs")
    shutil.rmtree(state.run_dir, ignore_errors=True)  # a copied home brings one along
    for node in state.nodes:
        (state.run_dir / node).mkdir(0o700, parents=True)
    state.run_dir.chmod(0o700)
    granted = bus.configure(state, state.run_dir / programs.NATS_CONFIG)

    env = {**os.environ, "DSEC_HOME": str(home), **granted}
    env.pop("DSEC_TOKEN", None)
    if invoker()[0]:
        env["PYTHONDONTWRITEBYTECODE"] = "1"  # leave no file of root's in the user's installation
    command = programs.python("dsec_cluster.supervisor")
    if Path("/run/systemd/system").is_dir():  # systemd owns the cgroup tree, and must be asked for a part of it
        scope = ["systemd-run", "--scope", "--quiet", "--collect", "--description=dsec cluster"]
        command = [*scope, "-p", "Delegate=yes", "-p", "TasksMax=infinity", *command]
    with open(open_private(state.log("supervisor"), os.O_WRONLY | os.O_APPEND), "ab") as log:
        return subprocess.Popen(
            command,
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            umask=0o022,
        )


def up(home: Path, options: Options, detach: bool) -> None:
    doctor.require()
    make_directory(home)
    log = home / "logs/supervisor.log"
    with _turn(home):
        if supervisor_pid(home) is not None:
            running = State.load(home)
            if not (detach and running and running.options == options):
                other = "" if running and running.options == options else " with other options"
                raise ClusterError(f"a cluster is already running in {home}{other}; `dsec down` stops it")
            print(f"The cluster in {home} is already running.")
            return
        supervisor = _launch(home, options)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # honour nohup
                signal.signal(number, lambda *_: supervisor.terminate())
        assert supervisor.stdout
        report = os.fsdecode(supervisor.stdout.read())
        if report != READY:
            supervisor.wait()
            raise ClusterError(report or f"the supervisor ended while starting; see {log}")
    print(f"The cluster in {home} is ready. {'`dsec down`' if detach else 'Ctrl-C'} stops it.", flush=True)
    if not detach and supervisor.wait():
        down(home)
        raise ClusterError(f"the supervisor ended abnormally; see {log}")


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
    with _turn(home):
        stopped = _stop_supervisor(home)
        return _clear(home) or stopped
