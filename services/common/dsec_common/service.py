"""Running a service process: logs, metrics, the event loop, readiness and a clean end."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import uvloop

from dsec_common import logs, metrics, monitor
from dsec_common.settings import Settings

log = logging.getLogger(__name__)
T = TypeVar("T")
_tasks: set[asyncio.Task[Any]] = set()


def name() -> str:
    """`dsec_lifecycle.__main__` is lifecycle, and `dsec_nodeagent.keeper.__main__` is keeper."""
    spec = sys.modules["__main__"].__spec__
    return spec.name.removesuffix(".__main__").rpartition(".")[2].removeprefix("dsec_") if spec else "service"


def run(
    service: Callable[[Settings], AbstractAsyncContextManager[object]],
    after: Callable[[Settings, Callable[[], None]], Awaitable[None]] | None = None,
) -> None:
    """Enter `service`, report ready, and leave it on SIGTERM. `after` is awaited first, and may report ready sooner.

    Metrics and health are served at `DSEC_METRICS`, if that is set. Ready is their URL, or else "1", written to the
    descriptor `DSEC_READY_FD` for whoever started the process. A child inherits neither variable.
    """
    logs.setup(name())
    ready, address = os.environ.pop("DSEC_READY_FD", None), os.environ.pop("DSEC_METRICS", None)
    if ready:
        os.set_inheritable(int(ready), False)

    async def main() -> None:
        stop, started = asyncio.Event(), False
        metrics.checks["serving"] = lambda: started and not stop.is_set()
        url = await monitor.listen(address) if address else None

        def report() -> None:
            nonlocal started
            if not started:
                started = True
                log.info("ready", extra={"metrics": url} if url else None)
                if ready:
                    with open(int(ready), "w") as pipe:
                        pipe.write(url or "1")

        settings = Settings()
        if after:
            await after(settings, report)
        async with service(settings):
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            gc.freeze()  # start-up's objects live for ever: keep them out of every later collection
            report()
            await stop.wait()
        logging.shutdown()
        os._exit(0)  # every service survives a kill, so there is nothing to gain by unwinding its tasks

    uvloop.run(main())


def background(work: Coroutine[Any, Any, T], *, vital: bool = False) -> asyncio.Task[T]:
    """Run `work` unawaited and log its failure. A `vital` failure ends the process, which is then restarted."""

    def done(task: asyncio.Task[T]) -> None:
        _tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("%r failed", work, exc_info=error)
            if vital:
                os._exit(1)

    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(done)
    return task
