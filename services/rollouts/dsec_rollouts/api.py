"""What clients ask of the service."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import TypeVar
from weakref import WeakValueDictionary

from nats.aio.msg import Msg

from dsec.channel import Channel
from dsec.connection import Connection
from dsec.sandbox import AsyncSandbox
from dsec_common import metrics
from dsec_common.bus import Reply
from dsec_common.service import background
from dsec_common.settings import Settings
from dsec_rollouts.job import Board, Job
from dsec_rollouts.loop import Loop
from dsec_rollouts.records import Records
from dsec_schemas import rollouts, subjects, wire
from dsec_schemas.errors import Error, InvalidRequest, NotFound, Superseded
from dsec_schemas.operations import Record
from dsec_schemas.sandboxes import LONG_POLL

T = TypeVar("T")

_FROM_A_TRAINER: dict[str, type[rollouts.Trainer]] = {
    "attach": rollouts.Trainer,
    "beat": rollouts.Trainer,
    "detach": rollouts.Trainer,
    "requests": rollouts.Poll,
    "finished": rollouts.Poll,
    "body": rollouts.Body,
    "answer": rollouts.Answer,
    "acknowledge": rollouts.Acknowledge,
}


class Api:
    def __init__(self, settings: Settings, records: Records) -> None:
        self._settings, self._records = settings, records
        self._connections: dict[str, Connection] = {}
        self._jobs: dict[tuple[str, str], Job] = {}
        self._locks: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()
        metrics.gauge("rollout_jobs", "Jobs with a hosted rollout or a trainer.", lambda: len(self._jobs))

    def _connection(self, project: str) -> Connection:
        """The bus lets it drive this scope's sandboxes, and nothing else: less than any caller may do."""
        if project not in self._connections:
            from dsec_common.authority import Authority  # loads libsodium

            token = Authority(self._settings.home).deputy(project)
            self._connections[project] = Connection(self._settings.url, token, self._settings.ca)
        return self._connections[project]

    def _lock(self, *name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    @contextlib.contextmanager
    def _job(self, project: str, name: str) -> Iterator[Job]:
        if not (job := self._jobs.get((project, name))):
            job = self._jobs[project, name] = Job(lambda: self._jobs.pop((project, name), None))
        job.users += 1
        try:
            yield job
        finally:
            job.users -= 1
            job.forget_if_empty()

    async def recover(self) -> None:
        async for project, rollout in self._records.open_rollouts():
            with self._job(project, rollout.job) as job:
                job.renew()  # its trainer, if it has one, gets the time to speak up
                if rollout.outcome:
                    job.finish(rollout)
                else:
                    self._host(project, job, rollout, resumed=True)

    def _host(self, project: str, job: Job, rollout: rollouts.Rollout, *, resumed: bool) -> None:
        connection = self._connection(project)
        loop = job.loops[rollout.id] = Loop(connection, job, rollout, resumed)

        async def run() -> None:
            finished = rollout.model_copy(update={"outcome": await loop.run(), "program": None})
            await self._records.save(project, finished)
            try:
                with contextlib.suppress(Error):  # acknowledging stops it too
                    await AsyncSandbox(connection, rollout.worker).stop()
            finally:
                job.finish(finished)

        background(run(), vital=True)

    async def handle(self, message: Msg) -> Reply:
        project, verb = subjects.project_of(message.subject), message.subject.rpartition(".")[2]
        if verb == "find":
            return rollouts.Found(found=await self._records.knows(project, wire.decode(rollouts.Find, message.data).id))
        if verb == "start":
            await self._start(project, wire.decode(rollouts.Rollout, message.data))
            return wire.Empty()
        if verb not in _FROM_A_TRAINER:
            raise InvalidRequest(f"rollouts has no request {verb!r}; it has find, start, {', '.join(_FROM_A_TRAINER)}")
        request, data = wire.decode_with_data(_FROM_A_TRAINER[verb], message.data)
        with self._job(project, request.job) as job:
            if verb == "attach" or not job.trainer:
                await self._settle_trainer(project, job, request if verb == "attach" else None, request.job)
            _require_current(job, request)
            if verb == "detach":
                job.detach()
            elif verb in ("attach", "beat"):
                job.renew()
            match request:
                case rollouts.Poll() if verb == "requests":
                    return await _requests(job, request)
                case rollouts.Poll():
                    cursor, items = _cut(request, await _poll(job, job.finished, request))
                    return rollouts.Finished(cursor=cursor, running=len(job.loops), items=items)
                case rollouts.Answer():
                    loop = job.loops.get(request.rollout)
                    return rollouts.Held(size=await loop.turns.answer(request, data) if loop else request.size)
                case rollouts.Body():
                    loop = job.loops.get(request.rollout)
                    if not (question := loop and await loop.turns.pending(request.number)):
                        raise NotFound(f"request {request.number} of rollout {request.rollout} is no longer pending")
                    return wire.Empty(), question.body[request.offset : request.offset + wire.CHUNK]
                case rollouts.Acknowledge():
                    await self._acknowledge(project, job, request)
        return wire.Empty()

    async def _settle_trainer(self, project: str, job: Job, new: rollouts.Trainer | None, name: str) -> None:
        async with self._lock(project, "job", name):
            if new:
                await self._records.attach(project, new)
            job.trainer = new.trainer if new else job.trainer or await self._records.trainer(project, name)
            job.wake_polls()

    async def _start(self, project: str, rollout: rollouts.Rollout) -> None:
        if not rollout.program or rollout.outcome or rollout.id == rollout.worker:
            raise InvalidRequest("a new rollout has a program, two different sandboxes and no outcome")
        async with self._lock(project, "rollout", rollout.id):
            if await self._records.knows(project, rollout.id):
                return
            # A keyed sandbox that was never used would be made anew by a replay, and get a second rollout.
            await Channel(self._connection(project), rollout.id).run(Record(name="worker"), f'"{rollout.worker}"')
            await self._records.save(project, rollout)
            with self._job(project, rollout.job) as job:
                self._host(project, job, rollout, resumed=False)

    async def _acknowledge(self, project: str, job: Job, request: rollouts.Acknowledge) -> None:
        async with self._lock(project, "rollout", request.rollout):
            if rollout := job.finished.get(request.rollout):
                sandboxes = [AsyncSandbox(self._connection(project), one) for one in (rollout.id, rollout.worker)]
                await asyncio.gather(*(sandbox.stop() for sandbox in sandboxes))
                await self._records.close(project, rollout.id)
                job.finished.remove(rollout.id)
            elif request.rollout in job.loops:
                raise InvalidRequest(f"rollout {request.rollout} has not finished")
            elif not await self._records.is_done(project, request.rollout):
                raise NotFound(f"job {request.job} has no rollout {request.rollout}")


def _require_current(job: Job, request: rollouts.Trainer) -> None:
    if job.trainer not in (None, request.trainer):
        raise Superseded(f"a newer trainer has attached to job {request.job}")


async def _poll(job: Job, board: Board[T], poll: rollouts.Poll) -> list[tuple[str, T]]:
    await board.changes.until(
        lambda: board.after(poll.cursor, 1) or not job.loops or job.trainer not in (None, poll.trainer),
        min(poll.wait, LONG_POLL),
    )
    _require_current(job, poll)
    return board.after(poll.cursor, min(poll.limit, rollouts.PAGE))


def _cut(poll: rollouts.Poll, found: list[tuple[str, T]]) -> tuple[str, list[T]]:
    return found[-1][0] if found else poll.cursor, [item for _, item in found]


async def _requests(job: Job, poll: rollouts.Poll) -> Reply:
    found, room, bodies = await _poll(job, job.questions, poll), wire.CHUNK // 2, []
    for _, question in found:
        bodies.append(question.body[:room])
        if (room := room - len(question.body)) <= 0:
            break
    cursor, questions = _cut(poll, found[: len(bodies)])
    items = [question.pending for question in questions]
    return rollouts.Requests(cursor=cursor, running=len(job.loops), items=items), b"".join(bodies)
