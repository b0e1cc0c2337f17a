"""The JetStream streams. Lifecycle alone declares these two."""

from nats.js.api import DiscardPolicy, RetentionPolicy, StreamConfig

from dsec_schemas import subjects

REQUESTS = "DSEC_REQUESTS"
EVENTS = "DSEC_EVENTS"

CONFIGS = (
    StreamConfig(
        name=REQUESTS,
        subjects=[subjects.create("*")],
        retention=RetentionPolicy.WORK_QUEUE,
        discard=DiscardPolicy.NEW,  # when full, refuse the sender; never drop what was accepted
        max_msgs=1_000_000,
    ),
    StreamConfig(name=EVENTS, subjects=[subjects.event("*", "*", "*", "*", "*")], duplicate_window=30),
)
