"""Things that are built on first use, named by what they are made from, and shared by all of a user's clusters."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from dsec_common import user_cache
from dsec_common.virtualization import SEARCH_PATH
from dsec_schemas.errors import InfrastructureError

KEPT = {"kernel": 2, "payload": 3, "template": 12}
"""How many of each kind stay, the most recently used first. A node holds open what it uses."""
_GRACE = 600


def directory() -> Path:
    (path := user_cache.directory() / "vm").mkdir(0o700, exist_ok=True)
    return path


@contextlib.contextmanager
def _locked(kind: str) -> Iterator[None]:
    with open(directory() / f"{kind}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def entry(kind: str, inputs: object, build: Callable[[Path], None]) -> Path:
    """The directory that `build` fills from `inputs`. It appears whole or not at all. Blocks."""
    path = directory() / f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    with contextlib.suppress(FileNotFoundError):
        os.utime(path)
        return path
    with _locked(kind):
        if not path.exists():
            draft = directory() / f"{kind}.draft"
            shutil.rmtree(draft, ignore_errors=True)  # of a build that was killed
            draft.mkdir()
            try:
                build(draft)
                for file in draft.iterdir():
                    _flush(file)
                draft.rename(path)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            _prune(kind)
    return path


def _flush(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def _prune(kind: str) -> None:
    entries = sorted((path.stat().st_mtime, path) for path in directory().glob(f"{kind}-*"))
    for used, path in entries[: -KEPT[kind]]:
        if used < time.time() - _GRACE:
            shutil.rmtree(path.rename(directory() / f"{kind}.draft"))


def run(*argv: str | Path, cwd: Path | None = None, stdin: bytes = b"", fds: tuple[int, ...] = ()) -> bytes:
    """One of the host's programs. Blocks."""
    env = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
    env |= {"PATH": SEARCH_PATH, "LC_ALL": "C"}
    try:
        done = subprocess.run(argv, cwd=cwd, env=env, input=stdin, capture_output=True, pass_fds=fds, timeout=900)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InfrastructureError(f"cannot prepare a VM: {error}; see `dsec doctor`") from None
    if done.returncode:
        raise InfrastructureError(f"cannot prepare a VM: {argv[0]}: {done.stderr.decode(errors='replace')[-1000:]}")
    return done.stdout
