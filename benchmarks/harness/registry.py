"""Debian's docker-registry, for benchmarks and tests, and just enough of a client to fill it."""

import contextlib
import hashlib
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import requests

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_CONFIG = "application/vnd.docker.container.image.v1+json"
_LAYER = "application/vnd.docker.image.rootfs.diff.tar.gzip"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_for_port(host: str, port: int, server: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError), socket.create_connection((host, port)):
            return
        time.sleep(0.02)
    raise RuntimeError(f"{server.args!r} did not start:\n{log.read_text()[-2000:]}")


@contextlib.contextmanager
def private_registry(
    directory: Path, bind: str = "127.0.0.1", *, http: Mapping[str, Any] = {}, **settings: Any
) -> Iterator[str]:
    """Run one, and yield its loopback `host:port`. Registries with the same `directory` have the same images."""
    port = free_port()
    config, log = directory / f"registry-{port}.json", directory / f"registry-{port}.log"
    settings |= {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(directory)}},
        "http": {"addr": f"{bind}:{port}", **http},
    }
    directory.mkdir(parents=True, exist_ok=True)
    config.write_text(json.dumps(settings))
    command = ["setpriv", "--pdeathsig", "KILL", "docker-registry", "serve", str(config)]
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            wait_for_port("127.0.0.1", port, server, log)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def describe(media_type: str, content: bytes | Path) -> dict[str, Any]:
    if isinstance(content, bytes):
        digest, size = hashlib.sha256(content), len(content)
    else:
        with content.open("rb") as file:
            digest, size = hashlib.file_digest(file, "sha256"), file.tell()
    return {"mediaType": media_type, "digest": f"sha256:{digest.hexdigest()}", "size": size}


class Pusher:
    def __init__(self, address: str, repository: str) -> None:
        self._url = f"http://{address}/v2/{repository}"
        self._session = requests.Session()
        self._session.trust_env = False

    def blob(self, media_type: str, content: bytes | Path) -> dict[str, Any]:
        descriptor = describe(media_type, content)
        if not self._session.head(f"{self._url}/blobs/{descriptor['digest']}").ok:
            place = self._session.post(f"{self._url}/blobs/uploads/").headers["Location"]
            with content.open("rb") if isinstance(content, Path) else contextlib.nullcontext(content) as data:
                self._session.put(place, params={"digest": descriptor["digest"]}, data=data).raise_for_status()
        return descriptor

    def manifest(self, tag: str, media_type: str, **fields: Any) -> dict[str, Any]:
        data = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        self._session.put(f"{self._url}/manifests/{tag}", data, headers={"Content-Type": media_type}).raise_for_status()
        return describe(media_type, data)

    def image(self, tag: str, config: Mapping[str, Any], layers: Sequence[bytes | Path]) -> dict[str, Any]:
        pushed = {layer: self.blob(_LAYER, layer) for layer in dict.fromkeys(layers)}
        settings = self.blob(_CONFIG, json.dumps(config).encode())
        return self.manifest(tag, MANIFEST, config=settings, layers=[pushed[layer] for layer in layers])
