"""A VM moves whole."""

import pytest

from tests import host
from tests.waiting import eventually

ADD_UP = "import sys\ntotal = 0\nfor line in sys.stdin: print(total := total + int(line), flush=True)"


@pytest.mark.timeout(400)
def test_a_microvm_moves_with_its_processes_and_forks_across(pair):
    sandbox = pair.create(backend="microvm", memory="256MiB")
    shell, adder = sandbox.shell(), sandbox.spawn(["python3", "-c", ADD_UP])
    identity = "hostname; cat /proc/sys/kernel/random/boot_id /file"
    shell.run("export KEPT=yes; echo on disk >/file")
    before = sandbox.run(identity).stdout
    adder.write("1\n")

    assert not pair.nodes.drain("n0", timeout=120).sandboxes
    assert sandbox.info().node == "n1"
    adder.write("2\n")
    assert (sandbox.run(identity).stdout, shell.run("echo $KEPT").stdout) == (before, "yes\n")
    assert "/file" in [change.path for change in sandbox.diff()]

    pair.nodes.undrain("n0")
    sandbox.pause()
    assert not pair.nodes.drain("n1", timeout=120).sandboxes
    assert (sandbox.info().node, sandbox.info().state) == ("n0", "paused")
    assert not [path for path in host.cgroups(sandbox.id) if "/n1/" in path]
    adder.write("3\n")
    adder.close_stdin()
    assert adder.wait().stdout == "1\n3\n6\n"

    sandbox.run("sleep 1000 >/dev/null 2>&1 & echo $! >/pid")
    pair.client.create_many(5)
    pair.nodes.undrain("n1")
    eventually(lambda: pair.held() == {"n0": 6, "n1": 0})
    (child,) = sandbox.fork()
    assert child.info().node == "n1"
    assert child.run("cat /file /proc/$(cat /pid)/comm").stdout == "on disk\nsleep\n"
