import contextlib
import json
import os
import signal
from pathlib import Path

import pytest

from tests import host
from tests.conftest import copy_images, temporary
from tests.waiting import eventually

OTHER = {"n0": "n1", "n1": "n0"}


class Pair:
    """A cluster of two nodes."""

    def __init__(self, cluster):
        self.cluster, self.client = cluster, cluster.client()
        self.nodes = self.client.nodes

    def held(self):
        return {node.name: node.sandboxes for node in self.nodes.list()}

    def create(self, node="n0", **options):
        self.nodes.drain(OTHER[node], timeout=0)
        try:
            return self.client.create("python", **options)
        finally:
            self.nodes.undrain(OTHER[node])

    def move(self, sandbox, timeout=60):
        """With all else on its node. Returns its new node."""
        node = sandbox.info().node
        state = self.nodes.drain(node, drop_processes=True, timeout=timeout)
        self.nodes.undrain(node)
        assert not state.sandboxes, state
        assert sandbox.info().node == OTHER[node]
        return OTHER[node]

    def keepers(self, node):
        pids = host.processes(self.cluster, f"/run/{node}/keepers/")
        return [pid for pid in pids if b"dsec_nodeagent.keeper\0" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    def signal_keeper(self, node, number=signal.SIGKILL):
        for pid in self.keepers(node):
            with open(os.pidfd_open(pid), "rb") as pidfd:
                assert pid > 1 and pid in self.keepers(node)
                signal.pidfd_send_signal(pidfd.fileno(), number)

    def open_files(self):
        """Of the nameless kind that parcels and saved guests are made of."""
        links = []
        for pid in self.keepers("n0") + self.keepers("n1"):
            for entry in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if "/run/n" in (link := os.readlink(entry)) and link.endswith("(deleted)"):
                        links.append((link, entry.stat().st_size))
        return [link for link, size in links if size < 100 << 30]  # not the shelves of disks

    def why(self, sandbox):
        return json.loads(self.cluster.cli("replay", sandbox.id, "--json", check=True).stdout)["placed"]


@pytest.fixture(scope="package")
def two_nodes(request, seed):
    with temporary(request.session, ("--nodes", 2), {"DSEC_MAX_SANDBOXES": 6}) as cluster:
        copy_images(seed, cluster.home)
        cluster.up()
        yield Pair(cluster)


@pytest.fixture
def pair(two_nodes):
    """Afterwards, nothing may be left of the test's sandboxes on either node."""
    yield two_nodes
    for node in OTHER:
        two_nodes.nodes.undrain(node)
    ids = [info.id for info in two_nodes.client.list()]
    for sandbox_id in ids:
        two_nodes.client.attach(sandbox_id).stop()
    eventually(lambda: two_nodes.held() == {"n0": 0, "n1": 0})
    assert not [path for sandbox_id in ids for path in host.cgroups(sandbox_id)]
