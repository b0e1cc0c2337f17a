"""What a fork needs of its parent, which may be in another replica's shard."""

from dsec_common.bus import Away
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.peers import Peers
from dsec_schemas import wire
from dsec_schemas.errors import NotFound
from dsec_schemas.images import Root
from dsec_schemas.sandboxes import Get, Spec, shard_named


class Parent(wire.Message):
    id: str
    spec: Spec
    root: Root | None = None
    node: str | None = None


class Found(wire.Message):
    parent: Parent | None = None


class Parents:
    def __init__(self, journal: Journal, peers: Peers) -> None:
        self._journal, self._peers, self._sandboxes = journal, peers, journal.state.sandboxes
        peers.verbs["parent"] = self._answer

    def _here(self, project: str, sandbox_id: str) -> Parent | None:
        sandbox = self._sandboxes.get(sandbox_id)
        if not sandbox or sandbox.batch.project != project or sandbox.started_at is None:
            return None
        return Parent(id=sandbox.id, spec=sandbox.batch.spec, root=sandbox.batch.root, node=sandbox.node)

    async def _surely_here(self, project: str, sandbox_id: str) -> Parent | None:
        """A replica that was cut off may not know yet that another has had the shard."""
        if not self._here(project, sandbox_id) and (shard := shard_named(sandbox_id)) in self._journal.owned:
            await self._journal.catch_up(shard)
        return self._here(project, sandbox_id)

    async def _answer(self, project: str, data: bytes) -> Found:
        return Found(parent=await self._surely_here(project, wire.decode(Get, data).id))

    async def find(self, project: str, sandbox_id: str) -> Parent:
        parent, shard = await self._surely_here(project, sandbox_id), shard_named(sandbox_id)
        if shard is not None and not self._journal.owns(shard):
            if not (owner := self._peers.owner(shard)):
                raise Away(f"shard {shard} has no owner")
            shards, found = await self._peers.ask(owner, "parent", project, wire.encode(Get(id=sandbox_id)), Found)
            if shard not in shards:
                raise Away(f"shard {shard} is changing hands")
            parent = found.parent
        if not parent:
            raise NotFound(f"there is no sandbox {sandbox_id} to fork")
        return parent

    def node(self, parent: Parent) -> str | None:
        """Where it is now, if this replica knows, or else where it was found."""
        return sandbox.node if (sandbox := self._sandboxes.get(parent.id)) else parent.node
