"""A Docker engine with no uplink and no registry, and the project's image built on it."""

import contextlib
import os
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dsec_common import linux
from dsec_imagefs import python_image

ROOT = Path(__file__).parents[2]
RESOLVER = "10.0.2.3"
"""Where slirp4netns answers for the host's name server."""


def docker(*arguments, **options):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True, **options)
    assert not done.returncode, f"docker {arguments}:\n{done.stdout[-3000:]}{done.stderr}"
    return done.stdout


def has_compose():
    return (
        shutil.which("docker") and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )


def daemon_pid(url):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(url.removeprefix("unix://"))
        return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def on_its_host(pid, function):
    """Call a function where the engine's ports are published. The threads that it starts are there too."""
    with open(os.pidfd_open(pid), "rb") as pidfd, ThreadPoolExecutor(1) as thread:
        thread.submit(linux.setns, pidfd.fileno(), linux.CLONE_NEWNET).result()
        return thread.submit(function).result()


@contextlib.contextmanager
def uplink(pid):
    """Outward connections through a user-mode network, which needs no rule in the host's firewall.

    It also brings up the engine's loopback.
    """
    ready, told = os.pipe()
    command = ["slirp4netns", "--configure", "--mtu=65520", f"--ready-fd={told}", "--exit-fd=0", str(pid), "uplink"]
    with (
        tempfile.NamedTemporaryFile("w") as resolver,
        subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[told]),
    ):
        os.close(told)
        with open(ready, "rb") as answer:
            assert answer.read(1), "slirp4netns did not start"
        print("nameserver", RESOLVER, file=resolver, flush=True)
        inside = ["nsenter", f"--target={pid}", "--mount", "--pid"]
        subprocess.run([*inside, "mount", "--bind", resolver.name, "/etc/resolv.conf"], check=True)
        yield


def import_base(name, directory):
    """The files of the `python` image, with this machine's package index and the authorities that it trusts."""
    docker("import", python_image.tar(), "debian-python")
    ask = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    index = os.environ.get("PIP_INDEX_URL") or subprocess.run(ask, capture_output=True, text=True).stdout.strip()
    directory.mkdir(exist_ok=True)
    (directory / "pip.conf").write_text(
        "[global]\ncert = /etc/authorities.pem\n" + (f"index-url = {index}\n" if index else "")
    )
    (directory / "apt.conf").write_text('Acquire::https::CaInfo "/etc/authorities.pem";\n')
    shutil.copy(os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile, directory / "authorities.pem")
    # Nothing here has to outlast a power cut, or to run fast enough to be worth compiling with care.
    (directory / "dpkg.cfg").write_text("force-unsafe-io\n")
    (directory / "Dockerfile").write_text(
        "FROM debian-python\nCOPY pip.conf authorities.pem /etc/\nCOPY apt.conf /etc/apt/\nCOPY dpkg.cfg /etc/dpkg/\n"
        "ENV CFLAGS=-O0\n"
    )
    docker("build", "--tag", name, directory)


def build(pid, name, directory):
    import_base("base", directory)
    proxies = [f"--build-arg={name}" for name in os.environ if name.lower().endswith("_proxy")]
    with uplink(pid):
        arguments = ["--network=host", "--build-arg=BASE=base", *proxies, "--file", ROOT / "compose/Dockerfile"]
        return docker("build", "--tag", name, *arguments, ROOT)
