"""A keeper's departures and arrivals. Most keepers never load this."""

from collections.abc import Awaitable, Callable

from dsec_nodeagent.moving.arrival import Arrivals, Build, Enter
from dsec_nodeagent.moving.departure import Departures
from dsec_nodeagent.moving.parcels import Outbox
from dsec_nodeagent.network.control import Router
from dsec_schemas.events import Moved


class Traffic:
    def __init__(
        self,
        router: Router,
        keeper_id: int,
        build: Build,
        enter: Enter,
        leave: Callable[[Moved], Awaitable[None]],
    ) -> None:
        settings = router.host.settings
        self.outbox = Outbox(settings.node, keeper_id, settings.node_dir)
        self.departures, self.arrivals = Departures(router, self.outbox, leave), Arrivals(router, build, enter)
