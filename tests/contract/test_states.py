"""Pause, diff, snapshot and fork."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from tests.waiting import eventually

CHANGE = """
set -e
echo new >/new; echo more >>/etc/issue; rm /etc/debian_version; chmod 600 /etc/issue.net
mkdir -p /d/e; ln /new /d/link; ln -s ../new /d/sym; chown 300000:7 /d/e; mkfifo /d/pipe
rm -r /etc/apt; mkdir /etc/apt; touch /etc/apt/only; echo '127.0.0.9 mine' >>/etc/hosts
mv /usr/share/base-files /usr/share/moved; rm -r /etc/skel; mv /etc/pam.d /etc/skel
python3 -c 'import os; os.setxattr("/new", "user.mark", bytes([0, 255]))'
"""
LOOK = """
cd /; find new d etc usr/share/moved usr/share/base-files ! -name 'host*' ! -name resolv.conf \\
  \\( -type d -printf '%p %m %U %G\\n' -o -printf '%p %y %m %U %G %s %T@ %l\\n' \\) 2>&1 | sort
cat new etc/issue; stat -c %h new; python3 -c 'import os; print(os.getxattr("/new", "user.mark"))'
"""


def test_pause_keeps_processes_and_any_request_resumes(sb):
    sh = sb.shell()
    sh.run("x=kept; (while :; do echo >>/ticks; sleep 0.05; done) &")
    sb.pause()
    assert sb.info().state == "paused"
    time.sleep(0.3)
    assert sh.run("echo $x; jobs -rp | wc -l").stdout == "kept\n1\n"
    assert sb.info().state == "running"
    sb.pause()
    sb.pause()
    sb.resume()
    sb.resume()
    assert sb.info().state == "running"
    sb.pause()
    sb.stop()


def test_timeouts_and_idling_stand_still_in_a_pause(create):
    sb = create(idle_timeout=2)
    with ThreadPoolExecutor() as pool:
        wait = "until [ -e /go ]; do sleep 0.02; done"
        runs = [pool.submit(where.run, f"touch /{n}; {wait}", timeout=3) for n, where in enumerate((sb, sb.shell()))]
        eventually(lambda: sb.files.exists("/0") and sb.files.exists("/1"))
        sb.pause()
        time.sleep(5.5)  # past a long poll, which must not resume it
        assert sb.info().state == "paused"
        sb.files.write("/go", "")
        assert [run.result().status for run in runs] == ["exited", "exited"]


def test_an_idle_sandbox_with_a_key_pauses_and_later_ends(create, backend):
    sb = create(key=f"idle-{backend}", idle_timeout=0.5, pause_timeout=2)
    eventually(lambda: sb.info().state == "paused")
    assert sb.run("true").ok
    eventually(lambda: sb.info().ending == "idle")


def test_diff(sb):
    assert sb.diff() == []
    sb.run("echo x >/a; mkdir /d; touch /d/f /d/g.pyc; rm /etc/issue; echo >>/etc/passwd; echo >>/etc/hosts")
    changes = [("added", "/a"), ("added", "/d"), ("added", "/d/f"), ("deleted", "/etc/issue")]
    assert sb.diff(exclude=["*.pyc"]) == [*changes, ("modified", "/etc/passwd")]
    sb.baseline()
    assert sb.diff() == []
    sb.run("cp -p /a /tmp/a; echo y >/a; touch -r /tmp/a /a; rm /tmp/a /d/f")
    assert sb.diff() == [("modified", "/a"), ("deleted", "/d/f")]


def test_a_snapshot_is_a_whole_image(create, client, backend):
    sb = create(env={"PLAIN": "p"}, secrets={"TOKEN": "hunter2"})
    assert sb.run(CHANGE + "mkdir -p /build/__pycache__; touch /tmp/residue; sleep 300 &").ok
    image = sb.snapshot(f"snap-{backend}:v1", exclude=["__pycache__", "/tmp/*"])
    assert image.layers[:-1] == client.images.get("python").layers
    child = create(image.name)
    assert child.run(LOOK).stdout == sb.run(LOOK).stdout
    assert (
        child.run("echo $PLAIN$TOKEN; ls -A /build /tmp; grep -c mine /etc/hosts").stdout == "\n/build:\n\n/tmp:\n0\n"
    )
    assert child.diff() == []


def test_a_snapshot_is_of_one_moment(create, backend):
    sb = create()
    sb.run("head -c 20000000 /dev/urandom >/m; (while :; do n=$((n+1)); echo $n >>/a; echo $n >>/z; done) &")
    first, last = map(int, create(sb.snapshot(f"moment-{backend}").name).run("tail -qn1 /a /z").stdout.split())
    assert first - last in (0, 1)


def test_what_a_layer_cannot_hold_is_refused(sb):
    sb.run("touch /.wh.etc")
    with pytest.raises(dsec.InvalidRequest, match=r"\.wh\.etc"):
        sb.snapshot("never")
    assert sb.run("true").ok


def test_forks_start_alike_and_go_their_own_ways(create, client):
    parent = create(job="family", labels={"task": "7"}, memory="300MiB", env={"E": "e"})
    assert parent.run(CHANGE).ok
    parent.shell().run("cd /d")
    parent.pause()
    children = parent.fork(3)
    assert parent.info().state == "paused"
    expected = parent.run(LOOK).stdout
    parent.run("echo later >/new")
    parent.stop()
    for number, child in enumerate(children):
        assert child.run(LOOK).stdout == expected
        child.run(f"echo {number} >/new")
        assert child.diff(exclude=["/d/link"]) == [("modified", "/new")]
    info = children[0].info()
    assert (info.parent, info.job, info.labels, info.limits.memory) == (parent.id, "family", {"task": "7"}, 300 << 20)
    (grandchild,) = children[1].fork()
    children[1].stop()
    assert grandchild.run("echo $E; cat /etc/apt/only && ls /etc/skel/su").stdout == "e\n/etc/skel/su\n"
    assert grandchild.diff(exclude=["/d/link"]) == [("modified", "/new")]
    client.job("family").stop()
    assert not client.list(job="family")
