"""Lifecycle's metrics, of the shards that this replica owns. What it replays is not counted again."""

from collections import Counter
from typing import get_args

from dsec_common import metrics
from dsec_lifecycle.journal import Journal
from dsec_schemas import events
from dsec_schemas.sandboxes import Ending

LIVE = ("queued", "starting", "running", "paused", "stopping")


def count(journal: Journal) -> None:
    state = journal.state
    logged = metrics.Counter("events", "Events written to the log.", "type")
    ended = metrics.Counter("sandboxes_ended", "Ends of sandboxes that were reported.", "ending")
    starts = metrics.Histogram("sandbox_start_seconds", "From a sandbox's admission to its start.")
    for ending in get_args(Ending):  # Prometheus sees no rise in a series that begins with its first loss
        ended.add(0, ending)

    def observe(event: events.AnyEvent) -> None:
        logged.add(1, event.type)
        if isinstance(event, events.Started) and (batch := state.batches.get(event.batch)):
            starts.observe(max(0, event.at - batch.created_at), len(event.ids))
        elif isinstance(event, events.Ended | events.Closed):
            ended.add(len(event.ids), event.ending)

    def phases() -> dict[str, int]:
        return dict.fromkeys(LIVE, 0) | Counter[str](sandbox.phase for sandbox in state.live.values())

    journal.observers.append(observe)
    metrics.gauges("sandboxes", "Sandboxes that have not ended.", "state", phases)
    metrics.gauge("sandbox_records", "Records held, of ended sandboxes too.", lambda: len(state.sandboxes))
    metrics.gauge("log_position", "The last event that lifecycle has read.", lambda: journal.position)
    metrics.gauge("shards", "Shards that this replica owns.", lambda: len(journal.owned))
