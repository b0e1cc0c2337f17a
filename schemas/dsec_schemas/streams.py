"""The JetStream streams. Lifecycle alone declares these two."""

from nats.js.api import StreamConfig

from dsec_schemas import subjects

REQUESTS = "DSEC_REQUESTS"
EVENTS = "DSEC_EVENTS"

CONFIGS = (
    # Not a work queue: killed while one is empty, NATS 2.9 restarts its numbering, and consumers then skip messages.
    StreamConfig(name=REQUESTS, subjects=[subjects.create("*")], max_age=86400),
    StreamConfig(name=EVENTS, subjects=[subjects.event("*", "*", "*", "*", "*")], duplicate_window=30),
)
