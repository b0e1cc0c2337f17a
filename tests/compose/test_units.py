"""systemd/: the units are sound, and their commands speak systemd's protocol."""

import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

UNITS = Path(__file__).parents[2] / "systemd"


def installed(name):
    return (UNITS / name).read_text().replace("/opt/dsec", sys.prefix)


@pytest.mark.parametrize("name", ["dsec.service", "dsec-node.service"])
def test_systemd_finds_no_fault(name, tmp_path):
    (tmp_path / name).write_text(installed(name))
    done = subprocess.run(["systemd-analyze", "verify", tmp_path / name], capture_output=True, text=True)
    assert done.returncode == 0 and name not in done.stdout + done.stderr, done.stderr  # it only warns of a bad line


@pytest.fixture
def start_unit(new_cluster):
    """A stand-in for systemd: it runs a unit's command, and waits for the word on a real socket."""

    def start(name, address, replacements):
        cluster = new_cluster()
        line = re.findall("^ExecStart=(.*)", installed(name), re.MULTILINE)[0]
        for old, new in replacements.items():
            line = line.replace(old, new)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.bind(re.sub("^@", "\0", address))
            manager.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            manager.settimeout(90)
            assert cluster.cli("status", "--ready").returncode == 1
            main = subprocess.Popen(shlex.split(line), env={**cluster.env, "NOTIFY_SOCKET": address})
            word, [(_, _, sender)], _, _ = manager.recvmsg(100, 100)
        assert word == b"READY=1"
        assert int.from_bytes(sender[:4], sys.byteorder) == main.pid, "systemd listens to the main process alone"
        cluster.cli("status", "--ready", check=True)
        return cluster, main

    return start


def test_each_unit_says_when_it_is_ready_and_stops_cleanly(start_unit, tmp_path):
    control, control_main = start_unit("dsec.service", f"@{tmp_path}", {"$DSEC_OPTIONS": "--nodes 0"})
    (tmp_path / "credential").write_text(control.cli("node", "credential", check=True).stdout)
    settings = {
        "${DSEC_JOIN}": control.status()["url"],
        "/etc/dsec/node.credential": str(tmp_path / "credential"),
        "$DSEC_OPTIONS": "--name unit",
    }
    node, node_main = start_unit("dsec-node.service", str(tmp_path / "notify"), settings)
    assert "unit" in control.cli("top", "--once", check=True).stdout

    for cluster, main in (node, node_main), (control, control_main):
        main.terminate()
        assert main.wait(60) == 0
        assert not (cluster.home / "run").exists()
