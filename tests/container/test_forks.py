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


def test_large_changes_become_the_shared_layer_without_a_copy(client):
    look = "cksum /big*; ls -d /tpa /etc/apt /etc/issue; cat /dev/shm/kept; hostname; grep -c . /proc/kallsyms; nproc"
    with client.create() as parent:
        parent.run("mv /etc/apt /tpa; rm /etc/issue; echo kept >/dev/shm/kept")
        for round_number in range(3):
            parent.run(f"head -c 6000000 /dev/urandom >/big{round_number}")
            before = parent.run(look).stdout
            children = parent.fork(1) + parent.fork(1)
            assert parent.info().usage.disk < 1 << 20
            assert parent.run(look).stdout == before
            sums = parent.run("cksum /big*").stdout
            parent.run("echo more >>/big0")
            for child in children:
                assert child.run("cksum /big*").stdout == sums
                child.stop()
        assert parent.diff() == [("modified", "/big0"), ("added", "/big1"), ("added", "/big2")]
        assert parent.spawn("tty", pty=True).wait().stdout == "/dev/pts/0\r\n"
        climb = "import os; os.chroot('/tmp'); [os.chdir('..') for _ in range(9)]; print(os.path.getsize('big0'))"
        assert parent.run(["python3", "-c", climb]).stdout == "6000015\n"
        with client.create(parent.snapshot("restacked").name) as copy:
            assert copy.run("cksum /big*; ls /tpa").stdout == parent.run("cksum /big*; ls /tpa").stdout
