"""Forks on other nodes than their parent's."""

from tests.waiting import eventually


def test_forks_stay_while_there_is_room_and_then_spread(pair):
    parent = pair.create()
    parent.run("echo base >/base; rm /etc/issue")
    parent.baseline()
    parent.run("echo later >/later")
    near = parent.fork(3)
    assert {child.info().node for child in near} == {"n0"}
    assert "it holds the parent" in pair.why(near[0])

    parent.set_network(["example.test"])
    far = [child for child in parent.fork(6) if child.info().node == "n1"]
    assert len(far) == 4
    parent.stop()
    assert "the parent's node, n0, had no room" in pair.why(far[0])
    far[0].run("echo own >/later")
    assert far[1].run("cat /base /later; test ! -e /etc/issue && grep -c : /proc/net/dev").stdout == "base\nlater\n2\n"
    assert [change.path for change in far[1].diff()] == ["/later"]
    assert far[0].fork()[0].run("cat /later").stdout == "own\n"
    eventually(lambda: not pair.open_files(), 30)


def test_a_drained_nodes_sandbox_forks_elsewhere(pair):
    parent = pair.create(job="forking", key="parent")
    parent.run("echo shared >/file")
    pair.nodes.drain("n0", timeout=0)
    children = parent.fork(2)
    assert [(child.info().node, child.run("cat /file").stdout) for child in children] == [("n1", "shared\n")] * 2
