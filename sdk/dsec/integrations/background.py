"""For tools that have no lasting event loop, or never close what they open: the SDK's own loop, and clean-up."""

import asyncio
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from dsec.blocking import wait
from dsec.sandbox import AsyncSandbox
from dsec_schemas.errors import Error

P = ParamSpec("P")
T = TypeVar("T")


@functools.cache
def _sdk_loop(pid: int) -> asyncio.AbstractEventLoop:
    async def running() -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    return wait(running())


def on_sdk_loop(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """A caller that wraps each call in `asyncio.run` would otherwise open a connection each time."""

    @functools.wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        loop = _sdk_loop(os.getpid())
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(method(*args, **kwargs), loop))

    return call


def stop_with(owner: object, sandbox: AsyncSandbox, loop: asyncio.AbstractEventLoop) -> Callable[[], object]:
    """Stop `sandbox` once `owner` is collected or the process exits. Returns a function that calls this off."""
    pid = os.getpid()

    def stop() -> None:
        if os.getpid() != pid:
            return
        stopping = asyncio.run_coroutine_threadsafe(sandbox.stop(), loop)
        try:
            asyncio.get_running_loop()  # the collector may run on that very loop
        except RuntimeError:
            with contextlib.suppress(Error, TimeoutError):
                stopping.result(10)

    return weakref.finalize(owner, stop).detach
