"""The trainer's side of a job's hosted loops."""

import asyncio
import contextlib
import inspect
import json
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from dsec.blocking import Blocking, Forwarded, blocking, iterating, wait
from dsec.connection import Connection, abandon
from dsec.rollouts.records import ModelRequest, Rollout, read_rollout
from dsec_schemas import rollouts, subjects, wire
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, NotFound
from dsec_schemas.fields import new_id
from dsec_schemas.sandboxes import LONG_POLL

M = TypeVar("M", bound=wire.Model)
Model = Callable[[ModelRequest], Any]
FINISHED_AT_ONCE = 32


class ModelError(Exception):
    """An answer, returned or raised, that reaches the program as an HTTP error: a prompt that is too long, say."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def _waits(timeout: float | None) -> Iterator[float]:
    """How long each poll may take, until `timeout` is over."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        yield max(0, min(LONG_POLL, deadline - time.monotonic()))
        if time.monotonic() >= deadline:
            return


class AsyncTrainer:
    """Attached until it is closed, superseded, or silent for a few seconds. It gets each open item once."""

    def __init__(self, connection: Connection, job: str) -> None:
        self._connection, self.job, self._id = connection, job, new_id()
        self._cursors = {"requests": "", "finished": ""}
        self._polling = {verb: asyncio.Lock() for verb in self._cursors}
        self._unanswered: set[tuple[str, int]] = set()
        self._collected: set[str] = set()

    def __repr__(self) -> str:
        return f"AsyncTrainer({self.job!r})"

    async def _ask(
        self, verb: str, model: type[rollouts.Trainer], reply: type[M], data: bytes = b"", **fields: Any
    ) -> tuple[M, bytes]:
        request = wire.build(model, job=self.job, trainer=self._id, **fields)
        subject = subjects.rollouts(self._connection.project, verb)
        timeout = rollouts.LEASE / 2 if verb == "beat" else LONG_POLL + 1
        return await self._connection.ask(subject, request, reply, data, timeout=timeout)

    async def _attach(self) -> None:
        await self._ask("attach", rollouts.Trainer, wire.Empty)
        self._beating = asyncio.create_task(self._beat())

    async def _beat(self) -> None:
        with contextlib.suppress(Error):  # superseded, or the client is closed
            while True:
                await asyncio.sleep(rollouts.LEASE / 5)
                with contextlib.suppress(InfrastructureError):
                    await self._ask("beat", rollouts.Trainer, wire.Empty)

    async def _poll(self, verb: str, page: type[M], limit: int, seconds: float) -> tuple[M, bytes]:
        return await self._ask(verb, rollouts.Poll, page, cursor=self._cursors[verb], limit=limit, wait=seconds)

    async def requests(self, limit: int = rollouts.PAGE, *, timeout: float | None = None) -> list[ModelRequest]:
        """The next requests to the model, oldest first. Empty after `timeout`, or once no rollout is running."""
        async with self._polling["requests"]:
            for seconds in _waits(timeout):
                page, data = await self._poll("requests", rollouts.Requests, limit, seconds)
                found, offset = [], 0
                for item in page.items:
                    body, offset = data[offset : offset + item.size], offset + item.size
                    if (item.rollout, item.number) not in self._unanswered:
                        with contextlib.suppress(NotFound):  # its rollout has ended meanwhile
                            found.append(await self._request(item, body))
                self._cursors["requests"] = page.cursor
                self._unanswered.update((request.rollout, request.number) for request in found)
                if found or not page.running:
                    return found
        return []

    async def _request(self, item: rollouts.Pending, body: bytes) -> ModelRequest:
        while len(body) < item.size:
            where = {"rollout": item.rollout, "number": item.number, "offset": len(body)}
            body += (await self._ask("body", rollouts.Body, wire.Empty, b"", **where))[1]
        return ModelRequest(item.rollout, item.key, item.number, item.path, json.loads(body))

    async def answer(self, request: ModelRequest, answer: Any) -> None:
        """Answer with text, an assistant's message, a whole response (a dict or `openai`'s object) or a `ModelError`.

        The reply is in the log when this returns, unless the request had been answered or its rollout has ended.
        """
        if isinstance(answer, ModelError):
            status, reply = answer.status, {"error": {"message": str(answer), "type": "error", "code": answer.code}}
        else:
            status, reply = 200, request.reply(answer)
        try:
            data = json.dumps(reply, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"an answer is plain JSON data: {error}") from None
        if len(data) > rollouts.MAX_REPLY:
            raise InvalidRequest(f"the answer has {len(data):,} bytes as JSON; the limit is {rollouts.MAX_REPLY:,}")
        fields = {"rollout": request.rollout, "number": request.number, "size": len(data), "status": status}
        offset = 0
        while offset < len(data):
            part = data[offset : offset + wire.CHUNK]
            offset = (await self._ask("answer", rollouts.Answer, rollouts.Held, part, offset=offset, **fields))[0].size
        self._unanswered.discard((request.rollout, request.number))

    async def finished(self, *, timeout: float | None = None) -> list[Rollout]:
        """The next rollouts that have ended and are not acknowledged. Empty after `timeout`, or if no more can come."""
        async with self._polling["finished"]:
            for seconds in _waits(timeout):
                page, _ = await self._poll("finished", rollouts.Finished, FINISHED_AT_ONCE, seconds)
                new = [item for item in page.items if item.id not in self._collected]
                found = await asyncio.gather(*(read_rollout(self._connection, item) for item in new))
                self._cursors["finished"] = page.cursor
                self._collected.update(item.id for item in new)
                if found or not (page.items or page.running):
                    return found
        return []

    async def acknowledge(self, rollout: Rollout | str) -> None:
        """Say that it is safely stored. That stops its sandbox, and no trainer is given it again."""
        rollout_id = rollout if isinstance(rollout, str) else rollout.id
        await self._ask("acknowledge", rollouts.Acknowledge, wire.Empty, rollout=rollout_id)

    async def serve(self, model: Model, *, concurrency: int = 256) -> AsyncGenerator[Rollout, None]:
        """Answer every request with `model(request)`, and give each rollout as it ends, until none is left.

        Answering goes on while the caller handles a rollout. If `model` raises, so does this, and the request waits.
        """
        if concurrency < 1:
            raise InvalidRequest("concurrency is at least 1")
        answering, given = asyncio.create_task(self._answer_all(model, concurrency)), set(self._collected)
        try:
            while True:
                collecting = asyncio.create_task(self.finished())
                try:
                    await asyncio.wait([answering, collecting], return_when=asyncio.FIRST_COMPLETED)
                    if answering.done():
                        answering.result()
                finally:
                    abandon(collecting)
                if not collecting.result():
                    return
                for rollout in collecting.result():
                    given.add(rollout.id)
                    yield rollout
        finally:  # what was taken and never handed on is still open
            abandon(answering)
            self._cursors = dict.fromkeys(self._cursors, "")
            self._unanswered.clear()
            self._collected &= given

    async def _answer_all(self, model: Model, concurrency: int) -> None:
        slots = asyncio.Semaphore(concurrency)

        async def one(request: ModelRequest) -> None:
            try:
                answer = model(request)
                answer = await answer if inspect.isawaitable(answer) else answer
            except ModelError as error:
                answer = error
            except Exception as error:  # an inference server's refusal of this one request, such as a long prompt
                if (status := getattr(error, "status_code", None)) not in (400, 413, 422):
                    raise
                answer = ModelError(str(error), status=status, code=getattr(error, "code", None))
            await self.answer(request, answer)
            slots.release()

        try:
            async with asyncio.TaskGroup() as group:
                while True:
                    if not (requests := await self.requests(concurrency)):
                        await asyncio.sleep(0.1)  # none is running, but the caller may start more
                    for request in requests:
                        await slots.acquire()
                        group.create_task(one(request))
        except ExceptionGroup as errors:
            failure = errors.exceptions[0]
        raise failure

    async def close(self) -> None:
        """Detach. The job's loops pause as each comes to need the model."""
        abandon(self._beating)
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(rollouts.LEASE):
                await self._ask("detach", rollouts.Trainer, wire.Empty)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Trainer(Blocking[AsyncTrainer]):
    job = Forwarded[str]()
    requests = blocking(AsyncTrainer.requests)
    answer = blocking(AsyncTrainer.answer)
    finished = blocking(AsyncTrainer.finished)
    acknowledge = blocking(AsyncTrainer.acknowledge)
    close = blocking(AsyncTrainer.close)
    _serve = iterating(Rollout, AsyncTrainer.serve)

    def serve(self, model: Model, *, concurrency: int = 64) -> Iterator[Rollout]:
        """Like `AsyncTrainer.serve`. `model` is called on up to `concurrency` threads."""
        pool = ThreadPoolExecutor(max(1, concurrency), "dsec-model")
        try:
            yield from self._serve(
                lambda request: asyncio.wrap_future(pool.submit(model, request)), concurrency=concurrency
            )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        wait(self.aio.close())
