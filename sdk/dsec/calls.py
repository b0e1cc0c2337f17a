"""Function calls: short programs, each run in a sandbox that nothing else has touched."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack

from dsec.blocking import Blocking, blocking, iterating
from dsec.call_pools import Pools
from dsec.call_request import POOL_IDLE, CallOptions, CaseOptions, Request
from dsec.call_result import CallResult, Results
from dsec.channel import Data
from dsec.connection import Connection, abandon
from dsec.operation import Operation
from dsec_schemas.errors import Error, InvalidRequest
from dsec_schemas.operations import Call

P = ParamSpec("P")
T = TypeVar("T")
Item = Data | Mapping[str, Any]
"""Code, or the arguments of `call`."""

CONCURRENCY = 128


class AsyncCalls:
    """The part of `AsyncClient` that makes function calls."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._pools: dict[asyncio.AbstractEventLoop, Pools] = {}
        self.tag_delay = 0.0
        """Seconds for which `call` may go on using an image whose tag has moved. It saves a request for each call."""

    def _own_pools(self) -> Pools:
        if (loop := asyncio.get_running_loop()) not in self._pools:
            self._pools = {other: pools for other, pools in self._pools.items() if not other.is_closed()}
            self._pools[loop] = Pools(self._connection)
        return self._pools[loop]

    async def _stop_pools(self) -> None:
        if pools := self._pools.pop(asyncio.get_running_loop(), None):
            await pools.stop()

    async def call(self, code: Data, **options: Unpack[CallOptions]) -> CallResult:
        """Run `code` once: by default as Python's `__main__`, in the image `python`, for 10 s and with 1 GiB."""
        return await self._call(Request.of_call({"code": code, **options}), time.monotonic() - self.tag_delay)

    async def _call(self, request: Request, since: float) -> CallResult:
        began = time.monotonic()
        group = await self._own_pools().group(request.pool, since)
        async with group.channel() as channel:
            results = Results(request.program, 1, time.monotonic() - began)
            output = await channel.run(Call(size=len(request.data)), request.data)
        (result,) = results.feed(output.stdout_bytes)
        if isinstance(result, Error):
            raise result
        group.note_queued(result.queued)
        return result

    async def call_many(
        self,
        items: Iterable[Item],
        *,
        return_exceptions: bool = False,
        concurrency: int = CONCURRENCY,
        **options: Unpack[CallOptions],
    ) -> list[Any]:
        """A result for each item, in order. An item is code, or `call`'s arguments, which win over `options`."""
        results = self.call_each(items, return_exceptions=return_exceptions, concurrency=concurrency, **options)
        found = {index: result async for index, result in results}
        return [found[index] for index in range(len(found))]

    async def call_each(
        self,
        items: Iterable[Item],
        *,
        return_exceptions: bool = False,
        concurrency: int = CONCURRENCY,
        **options: Unpack[CallOptions],
    ) -> AsyncGenerator[tuple[int, CallResult | Error], None]:
        """Like `call_many`, but gives each item's index and result as it ends. Leaving early cancels the rest.

        It takes an item only when fewer than `concurrency` are running or waiting to be handed over.
        """
        _check_batch(items, concurrency)
        since = time.monotonic()

        async def attempt(item: Item) -> CallResult:
            arguments = item if isinstance(item, Mapping) else {"code": item}
            return await self._call(Request.of_call({**options, **arguments}), since)

        waiting = enumerate(items)
        running: dict[asyncio.Task[CallResult], int] = {}
        ended: asyncio.Queue[asyncio.Task[CallResult]] = asyncio.Queue()
        try:
            while True:
                while len(running) < concurrency and (entry := next(waiting, None)):
                    running[task := asyncio.create_task(attempt(entry[1]))] = entry[0]
                    task.add_done_callback(ended.put_nowait)
                if not running:
                    return
                index = running.pop(task := await ended.get())
                if isinstance(error := task.exception(), Error):
                    error.add_note(f"in item {index}")
                yield index, error if return_exceptions and isinstance(error, Error) else task.result()
        finally:
            for task in running:
                abandon(task)

    async def call_cases(
        self,
        code: Data,
        inputs: Iterable[Data],
        *,
        stop_on_failure: bool = False,
        return_exceptions: bool = False,
        **options: Unpack[CaseOptions],
    ) -> list[Any]:
        """Compile `code` once, and run it on each input in a sandbox of its own. Limits apply to each run.

        With `stop_on_failure`, the last result is the first that is not `ok`.
        """
        found: list[CallResult | Error] = []
        results = self.call_each_case(code, inputs, return_exceptions=return_exceptions, **options)
        async with contextlib.aclosing(results):
            async for result in results:
                found.append(result)
                if stop_on_failure and (isinstance(result, Error) or not result.ok):
                    break
        return found

    async def call_each_case(
        self, code: Data, inputs: Iterable[Data], *, return_exceptions: bool = False, **options: Unpack[CaseOptions]
    ) -> AsyncGenerator[CallResult | Error, None]:
        """Like `call_cases`, but gives the results one by one, in order. Leaving early cancels the rest."""
        request, given = Request.of_cases(code, inputs, options), 0
        try:
            async with contextlib.aclosing(self._cases(request)) as results:
                async for result in results:
                    if isinstance(result, Error) and not return_exceptions:
                        raise result
                    given += 1
                    yield result
        except Error as error:
            if not return_exceptions:
                raise
            for _ in range(given, request.runs):
                yield error

    async def _cases(self, request: Request) -> AsyncGenerator[CallResult | Error, None]:
        if not request.runs:
            return
        began = time.monotonic()
        group = await self._own_pools().group(request.pool, began)
        async with group.channel() as channel:
            results = Results(request.program, request.runs, time.monotonic() - began)
            with await channel.operation(Call(size=len(request.data))) as op:
                await op.start(more_input=True, detach=True)
                await op.write(memoryview(request.data), close=True)
                holding, first = asyncio.ensure_future(_hold(op)), True
                try:
                    while not op.exit:
                        for result in results.feed((await op.read(follow=True))[0]):
                            if first and isinstance(result, CallResult):  # later cases also wait for each other
                                group.note_queued(result.queued)
                            first = False
                            yield result
                finally:
                    abandon(holding)


async def _hold(op: Operation) -> None:
    """Keep the pool from idling out while the caller is busy with a result."""
    while True:
        await asyncio.sleep(POOL_IDLE / 4)
        await op.control()


def _check_batch(items: object, concurrency: object) -> None:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InvalidRequest("items: pass a list, with code or call's arguments for each call")
    if not isinstance(concurrency, int) or concurrency < 1:
        raise InvalidRequest("concurrency: pass a whole number above 0")


def _listing(method: Callable[Concatenate[Blocking[AsyncCalls], P], T]) -> Callable[Concatenate[Any, P], T]:
    """Exhaust the iterators among its arguments first."""

    def listed(value: Any) -> Any:
        return list(value) if isinstance(value, Iterator) else value

    @functools.wraps(method)
    def call(client: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(client, *map(listed, args), **{name: listed(value) for name, value in kwargs.items()})

    return call


class Calls:
    """The same part of `Client`. A generator runs in its caller's thread, since it may block or use the SDK."""

    call = _listing(blocking(AsyncCalls.call))
    call_many = _listing(blocking(AsyncCalls.call_many))
    call_cases = _listing(blocking(AsyncCalls.call_cases))
    call_each_case = _listing(iterating(CallResult, AsyncCalls.call_each_case))
    _call_each = iterating(tuple[int, CallResult], AsyncCalls.call_each)

    def call_each(
        self: Any,
        items: Iterable[Item],
        *,
        return_exceptions: bool = False,
        concurrency: int = CONCURRENCY,
        **options: Unpack[CallOptions],
    ) -> Generator[tuple[int, CallResult], None, None]:
        """See `AsyncClient.call_each`."""
        _check_batch(items, concurrency)
        source = iter(items)
        ready = deque(itertools.islice(source, concurrency))

        def feed() -> Iterator[Item]:
            while ready:
                yield ready.popleft()

        results = self._call_each(feed(), return_exceptions=return_exceptions, concurrency=concurrency, **options)
        with contextlib.closing(results):
            for pair in results:
                yield pair
                ready.extend(itertools.islice(source, 1))
