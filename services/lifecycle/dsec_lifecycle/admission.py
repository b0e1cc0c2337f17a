"""Create requests: each is admitted, joined to the sandbox that has its key, or rejected."""

import contextlib

import orjson
from nats.aio.msg import Msg

from dsec_common.bus import Away
from dsec_lifecycle.holdings import Holdings
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.parents import Parent, Parents
from dsec_lifecycle.scheduler import Scheduler
from dsec_lifecycle.tenancy import Tenancy
from dsec_schemas import events, subjects, wire
from dsec_schemas.errors import Error, InvalidRequest, KeyInUse, NotFound, TrajectoryDiverged
from dsec_schemas.sandboxes import Create, Spec, Wait, batch_id, shard_for
from dsec_schemas.state import Batch

GRADER_IDLE = 120.0
MAY_DIFFER_IN_REPLAY = ("secrets", "labels", "idle_timeout", "pause_timeout")


class Admission:
    def __init__(
        self, journal: Journal, scheduler: Scheduler, tenancy: Tenancy, holdings: Holdings, parents: Parents
    ) -> None:
        self._tenancy, self._holdings, self._parents = tenancy, holdings, parents
        self._journal, self._scheduler, self._state = journal, scheduler, journal.state

    async def admit(self, message: Msg) -> None:
        """Returns once the decision is in the log. Raises `Away` if the request is to come again."""
        project = subjects.project_of(message.subject)
        try:
            request = wire.decode(Create, message.data)
        except InvalidRequest as error:
            return await self.reject(project, *address(message), error)
        request_id = request.id or _unnamed(message)
        shard = shard_for(project, request_id, request.key)
        await self._tenancy.projects.current()
        try:
            parent = await self._parents.find(project, request.origin.sandbox) if request.origin else None
        except NotFound as error:
            return await self.reject(project, request_id, shard, error)
        held = await self._holdings.over(project) if request.over_quota == "raise" else self._state.held
        if request.key:
            await self._journal.catch_up(shard)  # its first use may be on its way from the node
        self._journal.require(shard)
        if (project, request_id) in self._state.requests:
            return await self._journal.flush(shard)
        try:
            spec = _spec(request, parent)
            if not (holder := self._holder(project, spec, request)):
                self._tenancy.check(project, spec, request, held)
        except Error as error:
            return await self.reject(project, request_id, shard, error)
        if holder:
            written = self._journal.write(events.Joined(project=project, batch=holder.id, request=request_id))
        else:
            sent = message.metadata.timestamp.timestamp()
            event = events.Admitted(
                project=project,
                batch=batch_id(project, request_id, shard),
                request=request_id,
                count=request.count,
                spec=spec,
                deadline=sent + request.timeout,
                over_quota=request.over_quota,
                sent=sent,
            )
            written = self._journal.write(event)
            self._scheduler.add(self._state.batches[event.batch], written, parent)
        if not await written:
            raise Away(f"shard {shard} changed hands")
        return None

    def _holder(self, project: str, spec: Spec, request: Create) -> Batch | None:
        """The sandbox that already has this key, if it is to answer this request."""
        if not spec.key or not (batch := self._state.keys.get((project, spec.job, spec.key))):
            return None
        sandbox = batch.sandboxes[0]
        other = [name for name in Spec.model_fields if getattr(spec, name) != getattr(batch.spec, name)]
        if request.replay and (
            sandbox.used or (request.origin and sandbox.started_at) or sandbox.phase not in ("stopping", "ended")
        ):
            for name in other:
                if name in request.model_fields_set and name not in MAY_DIFFER_IN_REPLAY:
                    then, now = (getattr(one, name) for one in (batch.spec, spec))
                    shown = "" if name == "env" else f": {then!r}, not {now!r}"
                    raise TrajectoryDiverged(f"key {spec.key!r} was created with another {name}{shown}")
            return batch
        if sandbox.used:
            raise KeyInUse(
                f"key {spec.key!r} belongs to sandbox {sandbox.id}, which has been used; pass replay=True or a new key"
            )
        if sandbox.phase in ("stopping", "ended"):
            return None
        if other:
            raise KeyInUse(f"key {spec.key!r} belongs to sandbox {sandbox.id}, made with another {' and '.join(other)}")
        return batch

    async def reject(self, project: str, request_id: str, shard: int, error: Error) -> None:
        self._journal.require(shard)
        if (project, request_id) not in self._state.requests:
            batch, problem = batch_id(project, request_id, shard), wire.Problem.of(error)
            self._journal.write(events.Rejected(project=project, batch=batch, request=request_id, problem=problem))
        await self._journal.flush(shard)


def _spec(request: Create, parent: Parent | None) -> Spec:
    if not (parent and request.origin):
        return request.spec()
    own: dict[str, object] = {"origin": request.origin, "key": request.key, "entrypoint": False}
    if request.origin.grader:
        own |= {"layers": request.layers, "network": request.network, "idle_timeout": GRADER_IDLE}
    return parent.spec.model_copy(update=own)


def _unnamed(message: Msg) -> str:
    return f"s{message.metadata.sequence.stream}"


def address(message: Msg) -> tuple[str, int]:
    """A request's id and shard, even if it is otherwise invalid, so that its sender can learn why."""
    request = key = None
    with contextlib.suppress(ValueError, AttributeError):
        fields = orjson.loads(message.data)
        key = fields.get("key")
        request = Wait(request=fields.get("id")).request
    request = request or _unnamed(message)
    return request, shard_for(subjects.project_of(message.subject), request, key if isinstance(key, str) else None)
