import itertools

import pytest

_numbers = itertools.count()


class Team:
    """A project of the shared cluster."""

    def __init__(self, cluster, root, parent, quota):
        self._cluster, self._root, self.name = cluster, root, f"Team{next(_numbers)}"
        root.projects.create(self.name, parent=parent and parent.name, **quota)
        self.clients = []

    def token(self, role="run", **options):
        return self._root.tokens.create(role, project=self.name, **options)

    def client(self, role="run"):
        self.clients.append(self._cluster.client(self.token(role).token))
        return self.clients[-1]

    def used(self):
        return self._root.projects.get(self.name).used


@pytest.fixture
def team(cluster, client):
    """`team(parent=None, **quota)` makes a project, which goes with its sandboxes when the test ends."""
    made = []

    def make(parent=None, **quota):
        made.append(Team(cluster, client, parent, quota))
        return made[-1]

    yield make
    left = {info.name for info in client.projects.list()}
    for one in reversed(made):
        for opened in one.clients:
            opened.close()
        if one.name in left:
            client.projects.remove(one.name)


@pytest.fixture
def layer(tmp_path):
    """A directory to add as an image."""
    (path := tmp_path / "layer").mkdir()
    (path / "note").write_text("ours")
    return path
