"""What `docker login` and `podman login` have left for a registry, and its certificates."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from docker.auth import AuthConfig
from docker.errors import DockerException


@dataclass(frozen=True)
class Login:
    user: str = ""
    password: str = field(default="", repr=False)
    refresh_token: str = field(default="", repr=False)
    problem: str = ""
    """Why a login could not be read. It matters only if the registry asks for one."""


def _docker_home() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def _files() -> Iterator[Path]:
    if named := os.environ.get("REGISTRY_AUTH_FILE"):
        yield Path(named)
    yield _docker_home() / "config.json"
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        yield Path(runtime, "containers/auth.json")
    yield Path.home() / ".config/containers/auth.json"


def find_login(host: str) -> Login:
    """Blocks, since a credential helper is a program."""
    problem = ""
    for path in _files():
        try:
            settings = json.loads(path.read_bytes())
            # Kubernetes' pull secrets may have a user and a password with no `auth`, which docker-py would drop.
            entries = settings.get("auths") or {}
            auths = {name: AuthConfig.parse_auth({name: entry}).get(name) or entry for name, entry in entries.items()}
            found = AuthConfig(settings | {"auths": auths}).resolve_authconfig(host) or {}
            fields = {name.lower(): value for name, value in found.items()}
        except FileNotFoundError:
            continue
        except (OSError, ValueError, TypeError, AttributeError, KeyError, DockerException) as error:
            problem = problem or f"the login in {path} cannot be read ({str(error)[:300]})"
            continue
        if fields.get("username") or fields.get("identitytoken"):
            return Login(fields.get("username", ""), fields.get("password", ""), fields.get("identitytoken", ""))
    return Login(problem=problem)


def certificates(host: str) -> tuple[list[Path], list[Path]]:
    """Further authorities, and the client's own certificates, each of which has its `.key` beside it."""
    folders = [base / "certs.d" / host for base in (_docker_home(), Path("/etc/docker"))]
    files = [path for folder in folders if os.access(folder, os.R_OK) for path in sorted(folder.iterdir())]
    return [path for path in files if path.suffix == ".crt"], [path for path in files if path.suffix == ".cert"]
