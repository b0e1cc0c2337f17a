"""Create requests: each is admitted, joined to the sandbox that has its key, or rejected."""

import contextlib

import orjson
from nats.aio.msg import Msg

from dsec_lifecycle.journal import Journal
from dsec_lifecycle.scheduler import Scheduler
from dsec_lifecycle.tenancy import Tenancy
from dsec_schemas import events, subjects, wire
from dsec_schemas.errors import Error, InvalidRequest, KeyInUse, NotFound, TrajectoryDiverged
from dsec_schemas.sandboxes import Create, Spec, Wait, batch_id
from dsec_schemas.state import Batch

GRADER_IDLE = 120.0
MAY_DIFFER_IN_REPLAY = ("secrets", "labels", "idle_timeout", "pause_timeout")


class Admission:
    def __init__(self, journal: Journal, scheduler: Scheduler, tenancy: Tenancy) -> None:
        self._tenancy = tenancy
        self._journal, self._scheduler, self._state = journal, scheduler, journal.state

    async def admit(self, message: Msg) -> None:
        """Returns once the decision is in the log."""
        project, metadata = subjects.project_of(message.subject), message.metadata
        unnamed = f"s{metadata.sequence.stream}"
        try:
            request = wire.decode(Create, message.data)
        except InvalidRequest as error:
            return await self.reject(project, _salvage_id(message.data) or unnamed, error)
        request_id = request.id or unnamed
        await self._tenancy.projects.current()
        if request.key:
            await self._journal.catch_up()  # its first use may be on its way from the node
        if (project, request_id) in self._state.requests:
            return await self._journal.catch_up()
        try:
            spec = self._spec(project, request)
            if holder := self._holder(project, spec, request):
                await self._journal.write(events.Joined(project=project, batch=holder.id, request=request_id))
                return None
            self._tenancy.check(project, spec, request)
        except Error as error:
            return await self.reject(project, request_id, error)
        sent = metadata.timestamp.timestamp()
        event = events.Admitted(
            project=project,
            batch=batch_id(project, request_id, spec),
            request=request_id,
            count=request.count,
            spec=spec,
            deadline=sent + request.timeout,
            over_quota=request.over_quota,
            sent=sent,
        )
        written = self._journal.write(event)
        self._scheduler.add(self._state.batches[event.batch], written)
        await written
        return None

    def _spec(self, project: str, request: Create) -> Spec:
        if not request.origin:
            return request.spec()
        parent = self._state.sandboxes.get(request.origin.sandbox)
        if not parent or parent.batch.project != project or parent.started_at is None:
            raise NotFound(f"there is no sandbox {request.origin.sandbox} to fork")
        own: dict[str, object] = {"origin": request.origin, "key": request.key, "entrypoint": False}
        if request.origin.grader:
            own |= {"layers": request.layers, "network": request.network, "idle_timeout": GRADER_IDLE}
        return parent.batch.spec.model_copy(update=own)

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

    async def reject(self, project: str, request_id: str, error: Error) -> None:
        if (project, request_id) not in self._state.requests:
            batch, problem = batch_id(project, request_id), wire.Problem.of(error)
            await self._journal.write(
                events.Rejected(project=project, batch=batch, request=request_id, problem=problem)
            )


def _salvage_id(payload: bytes) -> str | None:
    """The id of a request that is otherwise invalid, so that its sender can learn why."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return Wait(request=orjson.loads(payload)["id"]).request
    return None
