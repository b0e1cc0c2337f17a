"""Who may use a cluster."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from dsec_common.authority import SECRET_FILE, Authority
from dsec_schemas import subjects

NOBODY = 65534


def greet(cluster, **credential):
    """The server's answer to a client that connects with this."""
    host, port = cluster.url.removeprefix("nats://").split(":")
    assert host == "127.0.0.1"
    with socket.create_connection((host, int(port))) as link, link.makefile("rb") as lines:
        lines.readline()
        link.sendall(f"CONNECT {json.dumps({'verbose': False, **credential})}\r\nPING\r\n".encode())
        return lines.readline().strip()


def test_the_bus_needs_the_credential(cluster):
    refusal = b"-ERR 'Authorization Violation'"
    assert greet(cluster) == refusal
    assert greet(cluster, **{"user": "default", "pass": cluster.token}) == refusal
    assert greet(cluster, jwt=cluster.token[:-8] + "A" * 8) == refusal
    assert greet(cluster, jwt=cluster.token) == b"PONG"


@pytest.mark.parametrize(
    ("action", "subject"),
    [
        ("publish", "$JS.API.INFO"),
        ("publish", subjects.create("other")),
        ("publish", subjects.heartbeat("n0")),
        ("subscribe", "dsec.>"),
        ("subscribe", subjects.inbox(subjects.SYSTEM) + ".>"),
    ],
)
def test_a_client_has_only_its_projects_rights(cluster, action, subject):
    async def attempt():
        errors = asyncio.Queue()
        async with await cluster.bus(cluster.token, error_cb=errors.put) as bus:
            await getattr(bus, action)(subject)
            return str(await asyncio.wait_for(errors.get(), 30))

    assert "permissions violation" in asyncio.run(attempt())


def test_no_secret_is_on_a_command_line_or_in_a_readable_file(cluster):
    status = cluster.status()
    config, authority = cluster.home / SECRET_FILE, Authority(cluster.home)
    secret = json.loads(config.read_text())["secret"]
    secrets = [text.encode() for text in (secret, authority.service(), authority.node(), cluster.token)]
    texts = [Path(f"/proc/{item['pid']}/cmdline") for item in [*status["services"], {"pid": status["supervisor"]}]]
    for path in [*texts, *(cluster.home / "logs").iterdir()]:
        assert not any(secret in path.read_bytes() for secret in secrets), path
    assert [path.stat().st_mode & 0o777 for path in (config, cluster.home / "access.json")] == [0o600, 0o600]


def test_under_sudo_the_home_is_the_users_and_that_user_is_a_client(start_cluster):
    cluster = start_cluster(seeded=False, env={"SUDO_UID": NOBODY, "SUDO_GID": NOBODY})
    cluster.home.parent.chmod(0o755)
    for name in (".", "access.json", "logs/lifecycle.log"):
        assert (cluster.home / name).stat().st_uid == NOBODY
    assert (cluster.home / "run").stat().st_uid == 0

    # The user may be unable to read this checkout, so root loads the code and then becomes the user for good.
    program = f"""
import os, sys, dsec
with dsec.Client() as warm, warm.create("python") as sandbox:
    sandbox.run("true")
os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
with dsec.Client() as client, client.create("python") as sandbox:
    print(os.getuid(), sandbox.run("id -u").stdout, end="")
"""
    done = subprocess.run([sys.executable, "-c", program], env=cluster.env, capture_output=True, text=True, cwd=os.sep)
    assert done.stdout == f"{NOBODY} 0\n", done.stderr
