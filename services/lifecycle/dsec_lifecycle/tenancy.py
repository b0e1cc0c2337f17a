"""What lifecycle does for the table of projects: it judges requests, and clears out the removed."""

from collections.abc import Mapping

from dsec_common.projects import Projects
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.scheduler import Scheduler
from dsec_schemas import subjects
from dsec_schemas.errors import PermissionDenied, QuotaExceeded
from dsec_schemas.quotas import UNBOUNDED, Budget, Tally
from dsec_schemas.sandboxes import Create, Spec
from dsec_schemas.state import State


class Tenancy:
    def __init__(self, projects: Projects, journal: Journal, scheduler: Scheduler) -> None:
        self.projects, self._table, self._state, self._scheduler = projects, projects.table, journal.state, scheduler
        self._cleared = 0
        projects.observers.append(self._changed)
        journal.heirs.append(self._clear_out)

    def check(self, scope: str, spec: Spec, request: Create, held: Mapping[str, Tally]) -> None:
        """Raises if the request is not to queue."""
        if subjects.owner(scope) in self._table.removed:
            raise PermissionDenied(f"the project {subjects.owner(scope)!r} has been removed")
        if (room := Budget(self._table, held).room(scope, spec)) is UNBOUNDED:
            return
        if not (whole := Budget(self._table, {}).room(scope, spec)).fits:
            raise QuotaExceeded(f"such a sandbox can never fit {whole.bound}")
        if request.over_quota == "raise" and room.fits < request.count:
            raise QuotaExceeded(f"there is room for {room.fits} of {request.count} sandboxes in {room.bound}")

    def _changed(self) -> None:
        if len(self._table.removed) != self._cleared:
            self._cleared = len(self._table.removed)
            self._clear_out(self._state)
        self._scheduler.wake.set()

    def _clear_out(self, state: State) -> None:
        if removed := self._table.removed:
            batches = [batch for batch in state.batches.values() if subjects.owner(batch.project) in removed]
            self._scheduler.stop(sandbox for batch in batches for sandbox in batch.sandboxes)
