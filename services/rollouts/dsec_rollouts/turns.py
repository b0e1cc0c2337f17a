"""One rollout's requests to the model. Each reply is in the worker's trajectory before the program sees it."""

import asyncio
import hashlib
from collections import deque
from dataclasses import dataclass, field

from pydantic_core import from_json, to_json

from dsec import trajectory
from dsec.channel import Channel
from dsec_common.changes import Changes
from dsec_rollouts import completions
from dsec_rollouts.job import Board
from dsec_rollouts.port import Refusal, Request, Response
from dsec_schemas import wire
from dsec_schemas.operations import Record
from dsec_schemas.rollouts import CHAT, MAX_REQUEST, TURN, Answer, Pending, Rollout, Turn

RECENT = 8
"""Answered requests that a retry may still join."""
MAX_PATH = 200
ATTEMPT = b"x-stainless-retry-count"
"""OpenAI's clients number their retries. Their time limit runs on through a pause, so they retry after a long one."""


@dataclass(eq=False)
class Question:
    pending: Pending
    digest: str
    body: bytes = b""
    attempt: int = 0
    answer: tuple[int, bytes] | None = None
    """The status and the reply, from when the trainer has given it."""
    parts: bytearray = field(default_factory=bytearray)
    given: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the answer is logged, or the rollout has ended."""


class Turns:
    def __init__(self, worker: Channel, rollout: Rollout, board: Board[Question], changes: Changes) -> None:
        self._worker, self._rollout, self._board, self._changes = worker, rollout, board, changes
        self._open: dict[int, Question] = {}
        self._answered: deque[Question] = deque()
        self._waiters: list[Question] = []
        self._previous: tuple[int, list[bytes]] = (0, [])
        self._complete = asyncio.Event()

    @property
    def waiting(self) -> int:
        """How many of the worker's requests can go no further without a trainer."""
        return sum(question.answer is None for question in self._waiters)

    def _pending(self, number: int, path: str, size: int) -> Pending:
        return Pending(rollout=self._rollout.id, key=self._rollout.key, number=number, path=path, size=size)

    async def recover(self) -> None:
        """Learn what an earlier process logged, and may not have delivered."""
        connection, worker = self._worker.connection, self._worker.sandbox_id
        for stored in (await trajectory.stored_steps(connection, worker)).values():
            step = await trajectory.expand(connection, worker, stored)
            if step.action.get("name") == TURN and not step.error:
                turn = wire.decode(Turn, step.input)
                pending, answer = self._pending(turn.number, turn.path, 0), (turn.status, to_json(turn.reply))
                self._answered.append(Question(pending, turn.digest, answer=answer))
                self._answered[-1].over.set()

    def caught_up(self) -> None:
        """Every request that was open at a restart has been asked again."""
        self._answered = deque(self._answered, RECENT)
        self._complete.set()

    def close(self) -> None:
        for number, question in self._open.items():
            self._board.remove((self._rollout.id, number))
            question.over.set()
        self._open.clear()
        self._complete.set()

    def _earlier(self, number: int, digest: str, attempt: int) -> Question | None:
        """This very request, from before a restart; or the one of which it is a retry, unless that was refused."""
        known = [*self._answered, *self._open.values()][::-1]
        if same := next((question for question in known if question.pending.number == number), None):
            return same
        retried = next(
            (question for question in known if question.digest == digest and question.attempt < attempt), None
        )
        return retried if retried and (retried.answer or (200,))[0] == 200 else None

    def _question(self, request: Request) -> tuple[Question, completions.Json | None]:
        fields, stream = completions.parse_request(request.path, request.body)
        if len(body := to_json(fields)) > MAX_REQUEST or len(request.path) > MAX_PATH:
            raise Refusal(413, f"a request to the model has at most {MAX_REQUEST:,} bytes, and a path of {MAX_PATH}")
        count = request.headers.get(ATTEMPT, b"")[:9]
        digest = hashlib.sha256(request.path.encode() + body).hexdigest()[:32]
        attempt = int(count) if count.isdigit() else 0
        if not (question := self._earlier(request.number, digest, attempt)):
            question = Question(self._pending(request.number, request.path, len(body)), digest, body)
            self._open[request.number] = question
            self._board.add((self._rollout.id, request.number), question)
        question.attempt, request.body = attempt, bytearray()
        return question, stream

    async def ask(self, request: Request) -> Response:
        """The request is pending before this first waits."""
        question, stream = self._question(request)
        self._waiters.append(question)
        self._changes.announce()
        try:
            if self._open.get(request.number) is question:
                await question.given.wait()
                await self._log(question)
            await question.over.wait()
        finally:
            self._waiters.remove(question)
        assert question.answer
        return completions.response(request.path, question.answer[0], from_json(question.answer[1]), stream)

    async def _log(self, question: Question) -> None:
        """A conversation repeats itself in every request, so only what is new in it is stored."""
        assert question.answer
        number, path, (status, reply) = question.pending.number, question.pending.path, question.answer
        request, (base, earlier) = from_json(question.body), self._previous
        messages, shared = [to_json(message) for message in request["messages"]] if path == CHAT else [], 0
        while shared < min(len(messages), len(earlier)) and messages[shared] == earlier[shared]:
            shared += 1
        if shared:
            del request["messages"][:shared]
        turn = Turn(
            number=number,
            path=path,
            digest=question.digest,
            request=request,
            base=base,
            shared=shared,
            status=status,
            reply=from_json(reply),
        )
        await self._worker.run(Record(name=TURN), turn.model_dump_json())
        self._previous = number, messages
        self._board.remove((self._rollout.id, number))
        self._answered.append(self._open.pop(number))
        question.body = b""
        question.over.set()

    async def pending(self, number: int) -> Question | None:
        await self._complete.wait()
        return self._open.get(number)

    async def answer(self, request: Answer, part: bytes) -> int:
        """Take a part of a reply. Returns how much of it is held; the last part waits for the log."""
        if not (question := await self.pending(request.number)):
            return request.size
        if question.answer is None:
            if request.offset == 0:
                question.parts.clear()
            if request.offset == len(question.parts):
                question.parts += part[: request.size - request.offset]
            if len(question.parts) < request.size:
                return len(question.parts)
            reply, question.parts = bytes(question.parts), bytearray()
            completions.parse_reply(question.pending.path, request.status, reply)
            question.answer = request.status, reply
            question.given.set()
            self._changes.announce()
        await question.over.wait()
        return request.size
