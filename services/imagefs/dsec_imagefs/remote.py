"""The store as the event loop uses it: in threads, with retries, deadlines and typed errors."""

import asyncio
import errno
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_before_delay, wait_random_exponential

from dsec_common import metrics
from dsec_imagefs import events
from dsec_imagefs.log import Log
from dsec_imagefs.stores import Span, Store
from dsec_schemas.errors import InfrastructureError, QuotaExceeded
from dsec_schemas.subjects import SYSTEM

FAILED = metrics.Counter("store_failures", "Calls to the layer store that were given up.")
T = TypeVar("T")
_SLOW_CALL = 600
"""Seconds for one attempt to write a blob or list the store."""
_KNOWN_DOWN = 5
"""For this long after giving up, a read has one short attempt. The kernel repeats each read that failed."""


class Damage(OSError):
    def __init__(self, key: str) -> None:
        super().__init__(f"the object {key} is corrupt; add the image again to repair it")
        self.key = key


def _passing(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno != errno.ENOSPC


def _still_corrupt(state: RetryCallState) -> bool:
    return state.attempt_number >= 3 and bool(state.outcome and isinstance(state.outcome.exception(), Damage))


class Remote:
    def __init__(self, store: Store, log: Log, timeout: float, *, copy: bool = False) -> None:
        """What is missing or corrupt in a `copy` of the cluster's store says nothing of the original."""
        self._store, self._log, self._timeout, self._copy = store, log, timeout, copy
        self._threads = ThreadPoolExecutor(64, "store")
        self._gave_up = float("-inf")
        self._present: set[str] = set()

    async def read(self, spans: Sequence[Span], verify: Callable[[list[bytes]], T]) -> T:
        """`verify` runs in the reading thread, and raises `Damage` to have the read tried again."""
        placed = [Span(self._key(key), offset, length) for key, offset, length in spans]
        down = time.monotonic() < self._gave_up + _KNOWN_DOWN
        patience, each = (0, self._timeout / 6) if down else (self._timeout, self._timeout * 2 / 3)
        try:
            return await self._call("read", lambda: verify(self._store.read(placed)), patience, each)
        except InfrastructureError as error:
            self._gave_up = time.monotonic()
            if isinstance(cause := error.__cause__, Damage):
                await self._report({cause.key})
            elif isinstance(cause, FileNotFoundError):
                await self._report({span.key for span in spans})
            raise

    async def has(self, key: str) -> bool:
        def probe() -> bool:
            try:
                return bool(self._store.read([Span(self._key(key), 0, 1)]))
            except FileNotFoundError:
                return False

        if key not in self._present and await self._call("read", probe, 0, self._timeout / 6):
            self._present.add(key)
        return key in self._present

    async def put(self, key: str, data: bytes) -> None:
        if not self._log.catalog.layers:  # later, a missing folder means that the store is not mounted
            await self._call("write to", lambda: self._store.prepare(self._log.folder), self._timeout)
        await self._call("write to", lambda: self._store.put(self._key(key), data), self._timeout)

    async def sizes(self) -> dict[str, int]:
        found = await self._call("list", lambda: self._store.sizes(self._log.folder), self._timeout)
        return {key.partition("/")[2]: size for key, size in found.items()}

    async def delete(self, key: str) -> None:
        await self._call("delete from", lambda: self._store.delete(self._key(key)), self._timeout)

    def _key(self, key: str) -> str:
        return f"{self._log.folder}/{key}"

    async def _report(self, keys: set[str]) -> None:
        if self._copy:
            self._present -= keys
            return
        for key in keys - self._log.catalog.damaged:
            await self._log.append(SYSTEM, events.Damaged(key=key))

    async def _call(self, verb: str, call: Callable[[], T], patience: float, each: float = _SLOW_CALL) -> T:
        async def once() -> T:
            async with asyncio.timeout(each):
                return await asyncio.get_running_loop().run_in_executor(self._threads, call)

        try:
            try:
                return await once()  # tenacity costs more than a local read, so it joins after a failure
            except OSError as error:
                if not (patience and _passing(error)):
                    raise
                spent = each if isinstance(error, TimeoutError) else 0
            wait = wait_random_exponential(0.05, max=1)
            deadline = stop_before_delay(patience - spent)
            return await AsyncRetrying(
                retry=retry_if_exception(_passing),
                stop=lambda state: deadline(state) or _still_corrupt(state),
                wait=wait,
                reraise=True,
            )(once)
        except OSError as error:
            FAILED.add()
            kind = QuotaExceeded if error.errno == errno.ENOSPC else InfrastructureError
            raise kind(f"cannot {verb} the layer store: {str(error) or 'it does not answer'}") from error
