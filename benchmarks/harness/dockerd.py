"""A Docker daemon of our own, for benchmarks and tests. It needs root, and leaves nothing on the host.

    with private_docker(directory) as url:
        docker.DockerClient(url).ping()

It has its own mount, network and pid namespaces, so it meets no other Docker and no firewall, and all
its processes end with it. Its images stay in `directory`. Containers have no network.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import docker

from dsec_cluster import cgroups

SEARCH_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# The daemon writes to these three whatever its options say.
PRELUDE = 'for d in /run /opt /etc/docker; do [ ! -d $d ] || mount -t tmpfs none $d || exit; done; exec "$@"'


def _remove_cgroups(name: str) -> None:
    for directory, children, _ in os.walk("/sys/fs/cgroup"):
        if name in children:
            children.remove(name)
            cgroups.remove(Path(directory, name))


def _stop(holder: subprocess.Popen[bytes]) -> None:
    """Ask the namespace's init, which passes the signal on; failing that, end the namespace."""
    if holder.poll() is None:
        for pid in Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text().split():
            with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(int(pid)), "rb") as init:
                signal.pidfd_send_signal(init.fileno(), signal.SIGTERM)
                if not select.select([init], [], [], 60)[0]:
                    signal.pidfd_send_signal(init.fileno(), signal.SIGKILL)
    holder.wait()


def _wait_until_ready(url: str, holder: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + 60
    while holder.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(docker.errors.DockerException):
            docker.APIClient(url).close()  # asks for the version
            return
        time.sleep(0.05)
    raise RuntimeError(f"dockerd did not start:\n{log.read_text()[-2000:]}")


@contextlib.contextmanager
def private_docker(directory: Path, registries: Sequence[str] = ()) -> Iterator[str]:
    """Run a daemon, and yield its address, as `DOCKER_HOST` takes it.

    With `registries`, it shares the caller's network namespace, and pulls from them over plain HTTP. That namespace
    must be a private one, since the daemon may remove a `docker0` that it finds there.
    """
    if not shutil.which("dockerd", path=SEARCH_PATH):
        raise RuntimeError("dockerd is missing: apt install docker.io")
    directory.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # A socket's path must be short, and `directory` may not be.
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dsec-docker-", dir="/tmp")))
        url = f"unix://{sockets}/docker.sock"
        config, log = directory / "daemon.json", directory / "dockerd.log"
        settings = {
            "hosts": [url],
            "data-root": str(directory.absolute() / "data"),
            "bridge": "none",
            "iptables": False,
            "ip-forward": False,
            "ip-masq": False,
            "cgroup-parent": sockets.name,  # relative, so it nests under our own
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "insecure-registries": list(registries),
            "log-level": "warn",
            "shutdown-timeout": 1,
        }
        config.write_text(json.dumps(settings))
        stack.callback(_remove_cgroups, sockets.name)
        namespaces = ["unshare", "--mount", *([] if registries else ["--net"]), "--pid", "--mount-proc", "--kill-child"]
        daemon = ["sh", "-c", PRELUDE, "sh", "catatonit", "--", "dockerd", "--config-file", str(config)]
        holder = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *namespaces, *daemon],
            env={"PATH": SEARCH_PATH},
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.callback(_stop, holder)
        _wait_until_ready(url, holder, log)
        yield url
