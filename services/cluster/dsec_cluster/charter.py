"""What every host of a cluster must agree on. `dsec up` keeps it in a stream, and a joining host reads it there."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import nats.errors
from nats.aio.client import Client
from nats.js.api import StreamConfig

from dsec_cluster import ClusterError
from dsec_cluster.state import State
from dsec_common import bus, declaring
from dsec_common.settings import Settings
from dsec_schemas import dialing, subjects, wire
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.images import Mount

T = TypeVar("T")
STREAM = "DSEC_CLUSTER"
SUBJECT = f"dsec.{subjects.SYSTEM}.cluster.charter"
SHARED_VARIABLES = ("DSEC_NODE_TIMEOUT",)
CONNECT_PATIENCE = 10


class Charter(wire.Message):
    url: str
    store: str
    stream_replicas: int
    variables: dict[str, str]
    store_in_home: bool = False
    """Nobody chose the store, so it is a directory of the control host."""


@contextlib.asynccontextmanager
async def connected(state: State, login: str) -> AsyncIterator[Client]:
    """As a node's service. Unlike one, it gives up and says why."""
    settings = Settings.model_construct(home=state.home, url=state.url, store=state.store)
    failures: list[Exception] = []

    async def note(error: Exception) -> None:
        failures.append(error)

    options = bus.options(settings)
    options |= {"error_cb": note, "allow_reconnect": False, "max_reconnect_attempts": 1}
    options |= dialing.login(login) | {"tls": dialing.tls(state.url, state.ca)}
    deadline = time.monotonic() + CONNECT_PATIENCE
    while True:
        failures.clear()
        client = Client()
        try:
            await client.connect(**options)
            break
        except (OSError, nats.errors.Error) as error:
            cause = failures[-1] if failures else error
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise ClusterError(f"cannot trust the bus at {state.url}: {cause.verify_message}") from None
            if "authorization" in str(cause).lower():
                raise ClusterError(f"the cluster at {state.url} does not accept this credential") from None
            if time.monotonic() > deadline:
                raise ClusterError(f"no cluster answers at {state.url} ({cause or 'timed out'})") from None
            await asyncio.sleep(0.2)
    client.options.update(allow_reconnect=True, max_reconnect_attempts=-1)
    try:
        yield client
    finally:
        await client.close()


async def patiently(call: Callable[[], Awaitable[T]], seconds: float) -> T:
    """JetStream refuses, or is silent, until it has enough servers and they have chosen a leader."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await call()
        except (TimeoutError, nats.errors.Error) as error:
            if time.monotonic() > deadline:
                raise ClusterError(f"JetStream is not ready ({error}); are two of its three servers up?") from None
            await asyncio.sleep(0.1)


async def publish(client: Client, charter: Charter, patience: float) -> None:
    streams = client.jetstream(timeout=1 if charter.stream_replicas > 1 else 10)
    config = StreamConfig(name=STREAM, subjects=[SUBJECT], max_msgs=1)

    async def write() -> None:
        await declaring.find_or_make(streams, config, charter.stream_replicas)
        await streams.publish(SUBJECT, wire.encode(charter))

    await patiently(write, patience)


async def fetch(client: Client) -> Charter:
    message = await patiently(lambda: client.jetstream(timeout=2).get_last_msg(STREAM, SUBJECT), 60)
    try:
        return wire.decode(Charter, message.data or b"")
    except InvalidRequest as error:
        raise ClusterError(f"cannot read the cluster's settings ({error}); restart a control host") from None


async def require_unused(client: Client, nodes: list[str]) -> None:
    """Two nodes of one name would share its orders."""
    for node in nodes:
        with contextlib.suppress(bus.Unanswered):
            await bus.send(client, subjects.node_images(node, "mount"), wire.encode(Mount(layers=[])), 3)
            raise ClusterError(f"the cluster already has a node named {node}; choose another with --name")
