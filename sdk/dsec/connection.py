"""A client's connection to the bus: requests that are sent again until they are answered."""

import asyncio
import contextlib
import functools
import itertools
import math
import os
import ssl
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import nats.errors
from nats.aio.client import Client

from dsec_schemas import dialing, subjects, wire
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, NotFound, PermissionDenied
from dsec_schemas.fields import new_id
from dsec_schemas.home import ACCESS_FILE, Access, home
from dsec_schemas.inbox import Inbox, Unanswered as Unanswered
from dsec_schemas.rights import Holder, claims
from dsec_schemas.sandboxes import Get, Stop, shard_named

T = TypeVar("T")
M = TypeVar("M", bound=wire.Model)

PATIENCE = 90.0
"""How long a request is repeated while nothing answers. That outlasts a restart, and a node being declared lost."""

STRANDED = 6.0
"""After so long with no answer to any request, try another server: this one may be cut off from the rest."""

BYTES_IN_FLIGHT = 16 << 20
"""NATS cuts off whoever falls 64 MiB behind, so a client keeps its share of large requests below that."""


def abandon(task: asyncio.Future[Any]) -> None:
    """Cancel it; if it has failed already, that no longer matters."""
    task.cancel()
    task.add_done_callback(lambda _: task.cancelled() or task.exception())


def find_access(url: str | None = None, token: str | None = None, ca: str | None = None) -> Access:
    url, token = url or os.environ.get("DSEC_URL"), token or os.environ.get("DSEC_TOKEN")
    ca = ca or os.environ.get("DSEC_CA")
    if url:
        if not token:
            raise InvalidRequest(f"connecting to {url} needs a token: set DSEC_TOKEN (`dsec env` prints it)")
        return Access(url=url, token=token.strip(), ca=ca)
    path = home() / ACCESS_FILE
    try:
        local = wire.decode(Access, path.read_bytes())
    except PermissionError:
        raise PermissionDenied(f"{path} is another user's; set DSEC_URL and DSEC_TOKEN from their `dsec env`") from None
    except OSError:
        raise InfrastructureError(
            f"no cluster is running in {home()}; start one with `dsec up`, or set DSEC_URL and DSEC_TOKEN"
        ) from None
    return Access(url=local.url, token=(token or local.token).strip(), ca=local.ca or ca)


class Link:
    """One NATS connection, which belongs to one event loop."""

    def __init__(self, access: Access, holder: Holder, scope: str, tasks: set[asyncio.Task[Any]]) -> None:
        self.loop = asyncio.get_running_loop()
        self.name = new_id()
        self.tasks = tasks
        """Tidying up, which goes on over the next link if this one ends."""
        self.bulk = asyncio.Semaphore(BYTES_IN_FLIGHT // wire.CHUNK)
        self._access, self._role = access, holder.role
        self._nats = Client()
        self._inbox = Inbox(self._nats, scope, holder.id)
        self._last_error: Exception | None = None
        self._refused = False
        self._answered, self._unanswered_since = 0.0, math.inf
        self._over = asyncio.Event()
        self.ended = False
        """A server has turned it away. A new link then asks every server, and learns whether the token is void."""
        self.opened = self.loop.create_task(self._open())

    async def _open(self) -> None:
        url, servers = self._access.url, dialing.servers(self._access.url)
        try:
            await self._nats.connect(
                servers,
                tls=dialing.tls(url, self._access.ca),
                **dialing.login(self._access.token),
                error_cb=self._note,
                reconnected_cb=self._resend_all,
                disconnected_cb=self._end_if_expired,
                closed_cb=self._end,
                reconnect_time_wait=0,
                max_reconnect_attempts=1,  # so that a wrong address fails at once
                pending_size=4 * BYTES_IN_FLIGHT,
                connect_timeout=10 if len(servers) == 1 else 3,
                ping_interval=2,
                max_outstanding_pings=2,
            )
        except (TimeoutError, nats.errors.Error, OSError, ValueError) as error:
            cause = self._last_error or error
            if self._refused:
                why = "it has expired or been revoked, or is another cluster's"
                raise PermissionDenied(f"the cluster at {url} does not accept this token: {why}") from None
            if isinstance(cause, ssl.SSLError):
                hint = "set DSEC_CA to the certificate of the cluster's authority"
                raise InfrastructureError(f"cannot trust the server at {url} ({cause}); {hint}") from None
            raise InfrastructureError(f"no cluster answers at {url} ({cause}); is `dsec up` running?") from None
        self._nats.options.update(max_reconnect_attempts=-1, reconnect_time_wait=0.1, connect_timeout=2)
        dialing.fail_over_quickly(self._nats)
        self._canary = self.loop.create_task(self._end_with_the_loop())

    async def _end_with_the_loop(self) -> None:
        """`asyncio.run` ends by cancelling every task, nats-py's too. Tidying up after that needs a new link."""
        try:
            await self._over.wait()
        finally:
            await self._end()

    async def _note(self, error: Exception) -> None:
        """nats-py tells of a server's refusals here alone."""
        self._last_error, text = error, str(error).lower()
        if subject := text.partition("permissions violation for publish to ")[2].strip('"'):
            cause = f"a {self._role} token may not publish on {subject}"
            hint = "; adding, tagging and removing images takes a build or admin token" * (".images." in subject)
            self._inbox.fail(subject, PermissionDenied(cause + hint))
        elif "authorization violation" in text or "authentication expired" in text:
            self._refused = True
            await self._leave()

    async def _leave(self) -> None:
        if self.opened.done() and not self.ended:
            await self._end()
            self.tasks.add(self.loop.create_task(self._nats.close()))

    async def _end_if_expired(self) -> None:
        """In a token's last second a server takes it and drops it again, which nats-py's reconnecting trips over."""
        if time.time() >= claims(self._access.token).get("exp", math.inf):
            await self._leave()

    async def _end(self) -> None:
        self.ended = True
        self._over.set()
        await self._resend_all()

    async def _resend_all(self) -> None:
        self._inbox.give_up_all()

    async def request(self, subject: str, payload: bytes, timeout: float) -> bytes:
        began = time.monotonic()
        try:
            reply = await self._inbox.request(subject, payload, timeout)
        except Unanswered:
            self._unanswered_since = min(self._unanswered_since, max(began, self._answered))
            if time.monotonic() - self._unanswered_since > STRANDED and len(self._nats.servers) > 1:
                self._unanswered_since, self._answered = math.inf, time.monotonic()
                await self._nats.force_reconnect()
            raise
        self._unanswered_since, self._answered = math.inf, time.monotonic()
        return reply

    async def close(self) -> None:
        if self.tasks:
            for late in (await asyncio.wait(self.tasks, timeout=2))[1]:
                late.cancel()
        await self._resend_all()
        with contextlib.suppress(Error, nats.errors.Error, OSError):
            if not self.opened.cancelled():
                await self.opened
                await self._nats.close()


class Connection:
    """Connects on first use, and again in a forked process or another event loop."""

    def __init__(
        self, url: str | None = None, token: str | None = None, ca: str | None = None, role: str | None = None
    ) -> None:
        self._access = find_access(url, token, ca)
        self.holder = Holder.of(self._access.token)
        if (role := role or self.holder.role) not in (self.holder.role, "run"):
            raise InvalidRequest(f"a {self.holder.role} token can act in its own role or as 'run', not as {role!r}")
        self.project = subjects.scope(self.holder.project, role)
        """The scope that it acts in: see `subjects.scope`."""
        self._links: dict[asyncio.AbstractEventLoop, Link] = {}
        self._closers: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}
        self._sequence = itertools.count(1)
        self._closed = False
        self.claims: WeakValueDictionary[str, Any] = WeakValueDictionary()
        """By sandbox id, the channel that holds its key."""

    @functools.cached_property
    def scopes(self) -> list["Connection"]:
        """Itself, and for a build or admin token a connection that acts where the project's run tokens do."""
        if self.project == self.holder.scopes[-1]:
            return [self]
        return [self, Connection(self._access.url, self._access.token, self._access.ca, "run")]

    async def anywhere(self, find: Callable[["Connection"], Awaitable[T]]) -> T:
        """What `find` gives in the first of `scopes` where it does not raise `NotFound`."""
        try:
            return await find(self)
        except NotFound:
            for connection in self.scopes[1:]:
                with contextlib.suppress(NotFound):
                    return await find(connection)
            raise

    async def link(self) -> Link:
        if self._closed:
            raise InvalidRequest("the client is closed")
        loop = asyncio.get_running_loop()
        if not (link := self._links.get(loop)) or link.ended:
            self._links = {other: link for other, link in self._links.items() if not other.is_closed()}
            self._closers = {other: closer for other, closer in self._closers.items() if not other.is_closed()}
            tasks = link.tasks if link else set()
            link = self._links[loop] = Link(self._access, self.holder, self.project, tasks)
            if loop not in self._closers:
                await anext(self._closers.setdefault(loop, self._close_with_the_loop()))
        try:
            link.opened.result() if link.opened.done() else await asyncio.shield(link.opened)
        except Error:
            self._links.pop(loop, None)
            raise
        return link

    async def _close_with_the_loop(self) -> AsyncGenerator[None, None]:
        """`asyncio.run` waits for no task that a cancelled one starts to tidy up, but it does close each generator."""
        try:
            yield
        finally:
            await asyncio.sleep(0)  # the caller's own generators are closed beside this one
            while link := self._links.get(loop := asyncio.get_running_loop()):
                await link.close()
                if self._links.get(loop) is link:
                    del self._links[loop]

    async def operation_id(self) -> str:
        return f"{(await self.link()).name}-{next(self._sequence)}"

    async def send(
        self,
        subject: str,
        payload: bytes,
        timeout: float = 10,
        check: Callable[[], Awaitable[object]] | None = None,
    ) -> bytes:
        """The reply's bytes. `check` runs after each silence, and may raise to end the attempts."""

        async def attempt() -> bytes:
            link = await self.link()
            if len(payload) < 1 << 16:
                return await link.request(subject, payload, timeout)
            async with link.bulk:
                return await link.request(subject, payload, timeout)

        try:
            return await attempt()
        except Unanswered:
            pass
        import tenacity  # most processes never need it

        began = time.monotonic()
        retries = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Unanswered),
            wait=tenacity.wait_random_exponential(0.02, 0.5),
            stop=tenacity.stop_after_delay(PATIENCE),
            reraise=True,
        )

        async def again() -> bytes:
            if check:
                await check()
            return await attempt()

        try:
            return await retries(again)
        except Unanswered as error:
            raise InfrastructureError(f"{subject}: {error}, for {time.monotonic() - began:.0f} s") from None

    async def ask(
        self, subject: str, request: wire.Model, reply: type[M], data: bytes = b"", *, timeout: float = 10
    ) -> tuple[M, bytes]:
        return wire.decode_reply(reply, await self.send(subject, wire.encode(request, data), timeout))

    async def lifecycle_data(self, verb: str, request: wire.Model, reply: type[M]) -> tuple[M, bytes]:
        if isinstance(request, Get | Stop) and (shard := shard_named(request.id)) is not None:
            verb = f"{shard}.{verb}"
        return await self.ask(subjects.lifecycle(self.project, verb), request, reply, timeout=7)

    async def lifecycle(self, verb: str, request: wire.Model, reply: type[M]) -> M:
        return (await self.lifecycle_data(verb, request, reply))[0]

    def later(self, work: Coroutine[Any, Any, object]) -> None:
        """Tidy up without making the caller wait. If that fails, the platform's own expiry does it."""

        def done(task: asyncio.Task[object]) -> None:
            tasks.discard(task)
            if not task.cancelled():
                task.exception()

        link = self._links.get(asyncio.get_running_loop())
        tasks = link.tasks if link else set()
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)

    async def close(self) -> None:
        for connection in self.scopes:
            if link := connection._links.get(asyncio.get_running_loop()):
                await link.close()
            connection._closed = True
