"""The JetStream streams. Lifecycle alone declares these."""

from nats.js.api import RePublish, StreamConfig

from dsec_schemas import subjects
from dsec_schemas.trajectories import RETENTION

REQUESTS = "DSEC_REQUESTS"
EVENTS = "DSEC_EVENTS"
TRAJECTORIES = "DSEC_TRAJECTORIES"
CHECKPOINTS = "DSEC_CHECKPOINTS"
CHECKPOINT_INDEX = "DSEC_CHECKPOINT_INDEX"


def configs(trajectory_bytes: int) -> list[StreamConfig]:
    return [
        # No work queue, no age limit: killed while it is empty, NATS 2.9 restarts its numbering, and consumers skip.
        # No acknowledgements: the server would send one to any subject that the caller names, with its own rights.
        StreamConfig(
            name=REQUESTS,
            subjects=[subjects.create("*"), subjects.create("*", ">")],
            no_ack=True,
            republish=RePublish(src=subjects.create("*", ">"), dest=subjects.inbox("$1", ">"), headers_only=True),
        ),
        StreamConfig(name=EVENTS, subjects=[subjects.event("*", "*", "*", "*", "*")], duplicate_window=30),
        StreamConfig(name=CHECKPOINTS, subjects=[subjects.checkpoint("*", "*", "*")]),
        StreamConfig(name=CHECKPOINT_INDEX, subjects=[subjects.checkpoint_index("*")], max_msgs_per_subject=1),
        StreamConfig(
            name=TRAJECTORIES,
            subjects=[subjects.trajectory("*", "*", "*")],
            max_age=RETENTION,
            max_bytes=trajectory_bytes,
        ),
    ]
