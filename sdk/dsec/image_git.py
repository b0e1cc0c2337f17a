"""A git repository as it was at one commit.

The copy is a new repository that has fetched only that commit and the tags on its ancestors, so no ref,
reflog or object in it tells of anything later.
"""

import os
import subprocess
from pathlib import Path

from dsec_schemas.errors import InvalidRequest

_PLAIN = ["core.autocrlf=false", "core.logAllRefUpdates=false", f"core.hooksPath={os.devnull}"]
_PLAIN += ["protocol.version=2", "protocol.file.allow=always", "maintenance.auto=false", "gc.auto=0"]
_PLAIN += ["fetch.unpackLimit=1", "core.fsmonitor=false"]


def check_out(repository: Path, commit: str, target: Path) -> None:
    """Fill the empty directory `target`, on the branch `main`."""
    if _git(repository, "rev-parse", "--show-prefix"):
        raise InvalidRequest(f"{repository} is inside a git repository; with a commit, name its top directory")
    try:
        found = _git(repository, "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}")
    except InvalidRequest:
        raise InvalidRequest(f"{repository} has no commit {commit!r}") from None
    tags = _git(repository, "for-each-ref", "--format=%(refname)", "--merged", found, "refs/tags").splitlines()
    hashing = _git(repository, "rev-parse", "--show-object-format")
    _git(target, "init", "--template=", "--initial-branch=main", f"--object-format={hashing}")
    fetch = ["fetch", "--no-tags", "--no-write-fetch-head", "--update-shallow", "--update-head-ok", "--stdin"]
    wanted = [f"{found}:refs/heads/main", *(f"{tag}:{tag}" for tag in tags)]
    _git(target, *fetch, "--no-recurse-submodules", str(repository.absolute()), stdin="\n".join(wanted))
    _git(target, "read-tree", "--reset", "-u", "HEAD")
    for key in ("core.ignorecase", "core.precomposeunicode"):  # true of a Mac's disk, not of a sandbox's
        _git(target, "config", key, "false")


def _git(directory: Path, *arguments: str, stdin: str = "") -> str:
    settings = [part for setting in _PLAIN for part in ("-c", setting)]
    # Inside a git hook these would point every command at the caller's own repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_") or "CONFIG" in name}
    try:
        done = subprocess.run(
            ["git", "-C", str(directory), *settings, *arguments],
            input=os.fsencode(stdin),
            env=env,
            capture_output=True,
            umask=0o022,
        )
    except FileNotFoundError:
        raise InvalidRequest("packing a workspace at a commit needs git on this machine") from None
    if done.returncode:
        raise InvalidRequest(f"git {arguments[0]} in {directory}: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).strip()
