import pytest

import dsec


def test_a_fork_carries_no_processes_and_says_so(client):
    with client.create() as parent:
        parent.run("echo x >/f; sleep 300 &")
        with pytest.raises(dsec.InvalidRequest, match="drop_processes"):
            parent.fork(2)
        with parent.fork(1, drop_processes=True)[0] as child:
            assert child.run("cat /f; grep -l sleep /proc/*/comm").stdout == "x\n"


def test_a_snapshot_of_a_fork_has_its_parents_changes(client):
    with client.create() as parent:
        parent.run("echo 1 >/f; mv /etc/apt /etc/tpa")
        with parent.fork()[0] as child:
            child.run("echo 2 >>/f; mv /etc/tpa /tpa")
            child.snapshot("of-a-fork")
    with client.create("of-a-fork") as sb:
        assert sb.run("cat /f; ls -d /etc/apt /etc/tpa /tpa/apt.conf.d").stdout == "1\n2\n/tpa/apt.conf.d\n"


def test_a_fork_stays_on_its_parents_node(start_cluster):
    parent = start_cluster("--nodes", "2").client().create()
    assert {child.info().node for child in parent.fork(10)} == {parent.info().node}
