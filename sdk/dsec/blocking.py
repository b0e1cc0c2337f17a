"""The sync API is the async one, run on an event loop in a thread of its own.

That loop is never the caller's, so sync calls are safe from any thread and inside a running event loop.
"""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from queue import SimpleQueue
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar, cast, get_args

import uvloop

A = TypeVar("A")
T = TypeVar("T")
P = ParamSpec("P")

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    """This process's loop. A forked child has none of its parent's threads, so it gets a new one."""
    pid = os.getpid()
    if pid not in _loops:
        with _lock:
            if pid not in _loops:
                loop = uvloop.new_event_loop()
                threading.Thread(target=loop.run_forever, name="dsec", daemon=True).start()
                _loops[pid] = loop
    return _loops[pid]


def wait(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end. An interruption, such as Ctrl-C, cancels it and lets it clean up."""
    loop = _loop()
    finished: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
    cancelled: SimpleQueue[object] = SimpleQueue()
    started: list[asyncio.Task[T]] = []

    def done(task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # an interrupted caller never asks for it, which asyncio would report
        finished.put(task)

    def start() -> None:
        started.append(loop.create_task(work))
        started[0].add_done_callback(done)

    def cancel() -> None:
        if not started:
            start()
        started[0].add_done_callback(cancelled.put)
        started[0].cancel()

    try:
        loop.call_soon_threadsafe(start)
        task = finished.get()
    except BaseException:
        loop.call_soon_threadsafe(cancel)
        cancelled.get()
        raise
    return task.result()


class Blocking(Generic[A]):
    """The sync twin of the async class `A`."""

    twins: ClassVar[dict[type, type["Blocking[Any]"]]] = {}
    aio: A

    def __init__(self, aio: A) -> None:
        self.aio = aio

    def __init_subclass__(cls) -> None:
        Blocking.twins[get_args(cls.__dict__["__orig_bases__"][0])[0]] = cls

    def __repr__(self) -> str:
        return repr(self.aio).replace("Async", "", 1)


class Forwarded(Generic[T]):
    """An attribute of a twin that is its async object's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, twin: Blocking[Any] | None, owner: type) -> T:
        return cast(T, _twin(getattr(twin.aio, self._name)) if twin else self)


def _twin(value: Any) -> Any:
    if isinstance(value, list):
        return [_twin(item) for item in value]
    twin = Blocking.twins.get(type(value))
    return twin(value) if twin else value


def blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking[A], P], T]:
    """The sync form of an async method that returns plain values."""

    @functools.wraps(method)
    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wait(method(self.aio, *args, **kwargs))

    return call


def blocking_as(
    returns: type[T], method: Callable[Concatenate[A, P], Coroutine[Any, Any, Any]]
) -> Callable[Concatenate[Blocking[A], P], T]:
    """The sync form of an async method that returns handles, which become their twins, of type `returns`."""

    @functools.wraps(method)
    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return _twin(wait(method(self.aio, *args, **kwargs)))

    return call


def iterating(
    yields: type[T], method: Callable[Concatenate[A, P], AsyncGenerator[Any, None]]
) -> Callable[Concatenate[Blocking[A], P], Iterator[T]]:
    """The sync form of an async generator."""

    @functools.wraps(method)
    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self.aio, *args, **kwargs)
        try:
            while True:
                yield _twin(wait(items.__anext__()))
        except StopAsyncIteration:
            return
        finally:
            # Not waited for: the collector may close an abandoned iterator on the loop's own thread, or at exit.
            asyncio.run_coroutine_threadsafe(items.aclose(), _loop())

    return call
