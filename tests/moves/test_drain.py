"""Draining a node of containers."""

import asyncio
import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from dsec_schemas import subjects
from tests import host
from tests.moves.conftest import OTHER
from tests.waiting import eventually

ODD_FILES = """
mkdir -p /work/empty && cd /work && echo kept >file && ln file hard && ln -s /nowhere link && mkfifo pipe
truncate -s 1G sparse && echo x >$'odd\\xff\\nname' && chown 1234:77 file && chmod 4750 file
python3 -c "import os; os.setxattr('file', 'user.note', b'hi')"
rm /etc/issue && rm -r /usr/share/doc && mkdir /usr/share/doc && touch /usr/share/doc/only
"""
LOOK = """
cd /work; ls -lAb --full-time . /usr/share/doc | grep -v '^total'; cat file; du -k sparse; ls /etc/issue 2>&1
python3 -c "import os; print(os.getxattr('file', 'user.note'))"
"""


def reasons(pair, node="n0", **options):
    return eventually(lambda: [one.reason for one in pair.nodes.drain(node, timeout=0.6, **options).waiting_for])


def test_a_drained_node_takes_nothing_and_says_what_it_waits_for(pair):
    sandbox, cli = pair.create(), pair.cluster.cli
    waited = cli("node", "drain", "n0", "--timeout", 1)
    assert waited.returncode == 1
    assert f"a container moves only if it may drop its processes ({sandbox.id})" in waited.stdout
    pair.cluster.kill("nodeagent", "n0")
    pair.cluster.kill("placement")
    assert {pair.client.create("python").info().node for _ in range(3)} == {"n1"}
    assert sandbox.grade("true").passed
    assert [node["state"] for node in json.loads(cli("node", "ls", "--json").stdout)] == ["draining", "ready"]

    sandbox.stop()
    assert "holds 0 sandboxes" in cli("node", "drain", "n0", check=True).stdout
    cli("node", "undrain", "n0", check=True)
    assert pair.client.create("python").info().node == "n0"
    assert "no node 'n0.>'; it has n0, n1" in cli("node", "drain", "n0.>").stderr


def test_only_the_clusters_administrator_may(pair):
    client = pair.client
    client.projects.create("team")
    for token in (client.tokens.create("build"), client.tokens.create("admin", project="team")):
        with pytest.raises(dsec.PermissionDenied, match="admin token"):
            pair.cluster.client(token.token).nodes.drain("n0")

        async def publish(token=token.token):
            errors = asyncio.Queue()
            bus = await pair.cluster.bus(token, error_cb=errors.put)
            await bus.publish(subjects.nodes("n0", "drain"), b"{}")
            error = await asyncio.wait_for(errors.get(), 10)
            await bus.close()
            return str(error)

        assert "permissions violation" in asyncio.run(publish())
    assert {node.state for node in pair.nodes.list()} == {"ready"}


def test_a_container_keeps_all_but_its_processes(pair):
    options = {"job": "moving", "key": "one", "replay": True}
    sandbox = pair.create(**options)
    sandbox.run("echo before >/set-up")
    sandbox.baseline()
    assert sandbox.run(ODD_FILES).ok
    files, changes = sandbox.run(LOOK).stdout, sandbox.diff()
    outsider = pair.client.attach(sandbox.id)
    outsider.set_network(["example.test"])
    outsider.lifetime(500)
    shell, finished, sleeper = outsider.shell(), outsider.spawn("echo done"), outsider.spawn("echo early; sleep 98765")
    shell.run("export LOST=1")
    eventually(lambda: host.running("98765"))

    assert outsider.record("reply", lambda: pair.move(sandbox)) == "n1"
    assert not host.running("98765")
    assert sandbox.run(LOOK).stdout == files
    assert [change.path for change in sandbox.diff()] == [change.path for change in changes]
    assert outsider.run("grep -c : /proc/net/dev").stdout == "2\n"
    assert 400 < outsider.lifetime().left < 500
    assert finished.wait().stdout == "done\n"
    with pytest.raises(dsec.InfrastructureError, match="moved to another node"):
        sleeper.wait()
    assert shell.run("true").fresh_shell
    assert "moved from node n0" in pair.why(sandbox)

    sandbox.pause()
    assert pair.move(sandbox) == "n0"
    assert sandbox.info().state == "paused"
    steps = sandbox.trajectory()
    assert [step.index for step in steps] == list(range(len(steps)))
    again = pair.cluster.client().create("python", **options)
    assert again.id == sandbox.id
    assert again.run("echo before >/set-up").ok
    assert outsider.run(LOOK).stdout == files
    with pytest.raises(dsec.Superseded):
        sandbox.run("true")


def test_a_command_that_is_waited_for_ends_first(pair):
    sandbox = pair.create()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(sandbox.run, "touch /began; until [ -e /go ]; do sleep 0.05; done; echo whole")
        eventually(lambda: sandbox.run("test -e /began").ok)
        assert reasons(pair, drop_processes=True) == ["a command is running"]
        sandbox.run("touch /go")
        assert running.result().stdout == "whole\n"
    eventually(lambda: sandbox.info().node == "n1")


def test_a_move_that_cannot_succeed_loses_nothing(pair):
    sandbox = pair.create()
    deep = "import os\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)"
    assert sandbox.run(["python3", "-c", deep], cwd="/tmp").ok
    process = sandbox.spawn("cat")
    pair.nodes.drain("n1", timeout=0)
    eventually(lambda: "no other node can take it" in reasons(pair, drop_processes=True)[0])
    pair.nodes.undrain("n1")
    eventually(lambda: "cannot copy the sandbox's files" in reasons(pair, drop_processes=True)[0])
    pair.nodes.undrain("n0")
    process.write("still here")
    process.close_stdin()
    assert process.wait().stdout == "still here"
    assert sandbox.info().node == "n0"


@pytest.mark.parametrize("victim", ["n0", "n1", "stop"])
def test_a_move_is_cut_off(pair, victim):
    sandbox = pair.create()
    digest = sandbox.run("head -c 60M /dev/urandom | tee /big | md5sum").stdout
    pair.signal_keeper("n1", signal.SIGSTOP)
    try:
        pair.nodes.drain("n0", drop_processes=True, timeout=0)
        eventually(lambda: pair.held() == {"n0": 1, "n1": 1})
    finally:
        pair.signal_keeper("n1", signal.SIGCONT)
    if victim == "stop":
        sandbox.stop()
        eventually(lambda: sandbox.info().ending == "stopped")
    else:
        pair.signal_keeper(victim)
    if victim == "n1":
        assert pair.move(sandbox) == "n1"
        assert sandbox.run("md5sum </big").stdout == digest
    else:
        with pytest.raises(dsec.SandboxLost if victim == "n0" else dsec.NotFound):
            sandbox.run("true")
        eventually(lambda: pair.held() == {"n0": 0, "n1": 0})
        assert not host.cgroups(sandbox.id)
    eventually(lambda: not pair.open_files(), 30)


def test_busy_sandboxes_move_while_services_die_and_each_command_runs_once(pair):
    chance, going = random.Random(1), True
    sandboxes = [pair.create()]
    sandboxes += sandboxes[0].fork(2)

    def count(sandbox):
        number = 0
        while going:
            number += 1
            assert sandbox.run(f"echo {number} >>/log; wc -l </log").stdout == f"{number}\n"
        return number

    with ThreadPoolExecutor() as pool:
        counts = [pool.submit(count, sandbox) for sandbox in sandboxes]
        try:
            node = "n0"
            for victim in (("nodeagent", "n1"), ("lifecycle",), ("nats",)):
                pair.nodes.drain(node, drop_processes=True, timeout=chance.choice([0, 0.1]))
                pair.cluster.kill(*victim)
                assert not pair.nodes.drain(node, drop_processes=True, timeout=40).sandboxes
                pair.nodes.undrain(node)
                node = OTHER[node]
        finally:
            going = False
        for sandbox, done in zip(sandboxes, counts, strict=True):
            assert 0 < done.result() == len([step for step in sandbox.trajectory() if "/log" in step.call])
            assert sandbox.info().node == node
