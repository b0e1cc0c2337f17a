"""The built-in image `python`: Debian, bootstrapped from the mirror that the host's apt uses.

Its tar is kept in the user's cache directory, so that further clusters only convert it.
"""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from dsec_common import user_cache
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.images import ImageConfig

NAME = "python:latest"
CONFIG = ImageConfig(
    env={
        "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "LANG": "C.UTF-8",
        "PIP_ROOT_USER_ACTION": "ignore",
    },
    cmd=["python3"],
)

_SUITE = "bookworm"
_PACKAGES = "python3,python-is-python3,python3-pip,python3-venv,python3-pytest,git,adduser,procps,netbase,sudo"
_TIDY = r"""set -e; cd "$1"
rm -f usr/lib/python3*/EXTERNALLY-MANAGED etc/apt/apt.conf.d/99mmdebstrap
rm -rf usr/share/man/*/* usr/share/locale/* usr/share/info/* var/log/apt/*
find usr/share/doc -type f ! -name copyright -delete
sed -i -E 's#://[^/@ ]*@#://#; s#\[signed-by=[^]]*\] ##' etc/apt/sources.list
rm -f etc/resolv.conf etc/hostname; touch etc/resolv.conf etc/hostname
"""


def tar(name: str = "python", packages: str = _PACKAGES) -> Path:
    """The files of Debian with these packages, built now if this user has never built them. Blocks."""
    recipe = hashlib.sha256(f"{_SUITE} {packages} {_TIDY}".encode()).hexdigest()[:12]
    path = user_cache.directory() / f"{name}-{platform.machine()}-{recipe}.tar"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            scratch = path.with_suffix(".build")
            shutil.rmtree(scratch, ignore_errors=True)  # of a build that was killed
            try:
                scratch.mkdir(0o700)
                _bootstrap(scratch / "python.tar", packages, scratch, lock.fileno())
                with open(scratch / "python.tar", "rb") as written:
                    os.fsync(written.fileno())
                (scratch / "python.tar").replace(path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return path


def _bootstrap(target: Path, packages: str, scratch: Path, lock: int) -> None:
    """The build holds `lock` too, in case it outlives this process."""
    options = scratch / "apt.conf"
    options.write_text(_host_apt_options())
    # In namespaces of its own, so that its mounts and processes end with it.
    command = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "mmdebstrap"]
    command += ["--mode=root", "--variant=apt", f"--include={packages}", f"--aptopt={options}"]
    command += [f"--customize-hook={_TIDY}", _SUITE, str(target), *_host_mirror()]
    env = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
    _run(command, env | {"TMPDIR": str(scratch)}, lock)


def _host_mirror() -> list[str]:
    """The host's Debian mirror. On another distribution there is none, and mmdebstrap has a default."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", "Component: main"]
    return _run(query, {}).split()[:1]


def _host_apt_options() -> str:
    """How the host's apt reaches its mirror: proxies, certificates and logins."""
    lines = _run(["apt-config", "dump", "--no-empty"], {}).splitlines()
    lines = [line for line in lines if re.match(r"Acquire::https?::", line, re.IGNORECASE)]
    lines += ['Dir::Etc::netrc "/etc/apt/auth.conf";', 'Dir::Etc::netrcparts "/etc/apt/auth.conf.d";']
    return "\n".join([*lines, 'Acquire::Retries "3";', ""])


def _run(command: list[str], env: dict[str, str], *keep: int) -> str:
    env = env | {"PATH": CONFIG.env["PATH"]}
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, pass_fds=keep, timeout=1800
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InfrastructureError(f"cannot build the image 'python': {error}; see `dsec doctor`") from None
    if done.returncode:
        tail = re.sub(r"://[^/@ ]*@", "://", done.stderr.decode(errors="replace"))[-1500:]
        raise InfrastructureError(f"cannot build the image 'python'; it needs mmdebstrap and apt:\n{tail}")
    return done.stdout.decode(errors="replace")
