"""Making a stream that any of several processes may be the first to need."""

import nats.errors
import tenacity
from nats.aio.client import Client
from nats.js import JetStreamContext, api, errors

from dsec_common.settings import Settings


async def find_or_make(streams: JetStreamContext, config: api.StreamConfig, replicas: int) -> api.StreamInfo:
    assert config.name
    try:
        return await streams.stream_info(config.name)
    except errors.NotFoundError:
        return await streams.add_stream(config, num_replicas=replicas)


until_the_bus_answers = tenacity.retry(
    retry=tenacity.retry_if_exception_type((nats.errors.Error, TimeoutError)),
    wait=tenacity.wait_fixed(0.2),
    stop=tenacity.stop_after_delay(60),
    reraise=True,
)


@until_the_bus_answers
async def declare(bus: Client, settings: Settings, config: api.StreamConfig) -> api.StreamInfo:
    """The stream as it exists, made from `config` if it did not. Waits while the servers have no leader."""
    return await find_or_make(bus.jetstream(timeout=3), config, settings.stream_replicas)
