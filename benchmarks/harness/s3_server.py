"""A real S3 server on loopback: SeaweedFS, from PATH or installed from conda-forge with micromamba."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from obstore.store import S3Store

KEYS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret"}
_ONE_VOLUME = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
"""A new master waits 15 s before it makes a second one."""
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def find_weed() -> str | None:
    """The program, or None if there is no way to get it."""
    installed = Path.home() / ".cache/dsec/seaweedfs/bin/weed"
    if not (shutil.which("weed") or installed.exists()) and shutil.which("micromamba"):
        create = ["micromamba", "create", "-qy", "-p", str(installed.parents[1]), "-c", "conda-forge", "seaweedfs"]
        subprocess.run(create, check=True)
    return shutil.which("weed") or shutil.which(installed)


@contextlib.contextmanager
def running(weed: str, directory: Path, bind: str = "127.0.0.1") -> Iterator[str]:
    """Yields the URL of a store in a new bucket. It takes `KEYS`."""
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _PORTS}
    credentials = [dict(zip(("accessKey", "secretKey"), KEYS.values(), strict=True))]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [weed, "server", "-s3", f"-dir={directory}", f"-s3.config={directory}/s3.json", "-ip=127.0.0.1"]
    command += [f"-ip.bind={bind}", "-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=1"]
    command += ["-master.volumeSizeLimitMB=8192", *(f"-{name}={port}" for name, port in ports.items())]
    command += [f"-filer.localSocket={directory}/filer.sock", f"-s3.localSocket={directory}/s3.sock"]
    with (
        open(directory / "log", "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=directory, env=_ONE_VOLUME) as server,
    ):
        try:
            deadline = time.monotonic() + 90
            while True:
                assert server.poll() is None and time.monotonic() < deadline, (directory / "log").read_text()[-2000:]
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                time.sleep(0.1)
            shell = [weed, "shell", f"-master=127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"]
            subprocess.run(
                shell, input=b"s3.bucket.create -name layers\n", check=True, stdout=log, stderr=log, timeout=60
            )
            endpoint = f"http://127.0.0.1:{ports['s3.port']}"
            keys: dict[str, Any] = {name.lower(): value for name, value in KEYS.items()}
            bucket = S3Store("layers", endpoint=endpoint, client_options={"allow_http": True}, **keys)
            for size in (1, 2**25):  # a new server may fail its first writes, and this client retries
                bucket.put("first", bytes(size), use_multipart=False)
            yield f"s3://layers/some/prefix?endpoint={endpoint}"
        finally:
            server.kill()
            for name, port in ports.items():
                Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)
