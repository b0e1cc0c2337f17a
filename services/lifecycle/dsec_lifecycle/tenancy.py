"""What lifecycle does for the table of projects: it judges requests, says what is held, and clears out the removed."""

from nats.aio.msg import Msg

from dsec_common.projects import Projects
from dsec_lifecycle.scheduler import Scheduler
from dsec_schemas import subjects
from dsec_schemas.errors import PermissionDenied, QuotaExceeded
from dsec_schemas.projects import Held
from dsec_schemas.quotas import UNBOUNDED, Budget
from dsec_schemas.sandboxes import Create, Spec
from dsec_schemas.state import State


class Tenancy:
    def __init__(self, projects: Projects, state: State, scheduler: Scheduler) -> None:
        self.projects, self._table, self._state, self._scheduler = projects, projects.table, state, scheduler
        self._cleared = 0

    def check(self, scope: str, spec: Spec, request: Create) -> None:
        """Raises if the request is not to queue."""
        if subjects.owner(scope) in self._table.removed:
            raise PermissionDenied(f"the project {subjects.owner(scope)!r} has been removed")
        if (room := Budget(self._table, self._state.held).room(scope, spec)) is UNBOUNDED:
            return
        if not (whole := Budget(self._table, {}).room(scope, spec)).fits:
            raise QuotaExceeded(f"such a sandbox can never fit {whole.bound}")
        if request.over_quota == "raise" and room.fits < request.count:
            raise QuotaExceeded(f"there is room for {room.fits} of {request.count} sandboxes in {room.bound}")

    def follow(self) -> None:
        """From now on, act on each change of the table."""
        self.projects.observers.append(self._changed)
        self._changed()

    def _changed(self) -> None:
        if len(removed := self._table.removed) != self._cleared:
            self._cleared = len(removed)
            live = self._state.live.values()
            self._scheduler.stop(sandbox for sandbox in live if subjects.owner(sandbox.batch.project) in removed)
        self._scheduler.wake.set()

    async def held(self, _: Msg) -> Held:
        return Held(projects={scope: tally.amounts() for scope, tally in self._state.held.items() if tally.sandboxes})
