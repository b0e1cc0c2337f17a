"""Making a stream that any of several processes may be the first to need."""

import nats.errors
import tenacity
from nats.aio.client import Client
from nats.js import api, errors

from dsec_common.settings import Settings


@tenacity.retry(
    retry=tenacity.retry_if_exception_type((nats.errors.Error, TimeoutError)),
    wait=tenacity.wait_fixed(0.2),
    stop=tenacity.stop_after_delay(60),
    reraise=True,
)
async def declare(bus: Client, settings: Settings, config: api.StreamConfig) -> api.StreamInfo:
    """The stream as it exists, made from `config` if it did not. Waits while the servers have no leader."""
    assert config.name
    stream = bus.jetstream(timeout=3)
    try:
        return await stream.stream_info(config.name)
    except errors.NotFoundError:
        return await stream.add_stream(config, num_replicas=settings.stream_replicas)
