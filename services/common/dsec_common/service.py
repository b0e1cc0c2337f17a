"""Running a service process: logs, the event loop, readiness and a clean end."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import uvloop

from dsec_common.settings import Settings

log = logging.getLogger(__name__)
T = TypeVar("T")
_tasks: set[asyncio.Task[Any]] = set()


def run(service: Callable[[Settings], AbstractAsyncContextManager[object]]) -> None:
    """Enter `service`, report ready, and leave it on SIGTERM.

    Ready is one byte on the descriptor `DSEC_READY_FD`, for whoever started the process.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    ready = os.environ.pop("DSEC_READY_FD", None)
    if ready:
        os.set_inheritable(int(ready), False)

    async def main() -> None:
        stop = asyncio.Event()
        async with service(Settings()):
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            gc.freeze()  # start-up's objects live for ever: keep them out of every later collection
            if ready:
                with open(int(ready), "wb") as pipe:
                    pipe.write(b"1")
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
