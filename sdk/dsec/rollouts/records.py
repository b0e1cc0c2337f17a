"""What a trainer is handed: requests to the model, and finished rollouts."""

import time
from dataclasses import dataclass, field
from typing import Any

from dsec import trajectory
from dsec.connection import Connection
from dsec.result import Result
from dsec_schemas import rollouts, wire
from dsec_schemas.errors import InvalidRequest, NotFound
from dsec_schemas.rollouts import CHAT, TEXT

_NO_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}


@dataclass(frozen=True)
class ModelRequest:
    rollout: str
    key: str
    """Of the agent's sandbox."""
    number: int
    path: str
    body: dict[str, Any] = field(repr=False)
    """As the program sent it, less `stream` and `stream_options`: the platform streams the whole answer."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(self.body.get("messages", ()))

    def reply(self, answer: Any) -> Any:
        """The response body for an answer: text, an assistant's message, or a whole response, which stays as it is."""
        if hasattr(answer, "model_dump"):
            answer = answer.model_dump(mode="json", exclude_unset=True)
        if not isinstance(answer, str | dict):
            raise InvalidRequest(f"an answer is text, a message or a whole response, not {type(answer).__name__}")
        if self.path not in (CHAT, TEXT) or (isinstance(answer, dict) and "choices" in answer):
            return answer
        choice: dict[str, Any] = {"index": 0, "finish_reason": "stop"}
        if self.path == TEXT:
            choice["text"] = answer
        else:
            message = {"content": answer} if isinstance(answer, str) else answer
            if not message.keys() & {"content", "tool_calls", "refusal"}:
                raise InvalidRequest("an answer that is a dict needs `content`, `tool_calls` or `choices`")
            choice["message"] = {"role": "assistant", "content": None} | message
            if message.get("tool_calls"):
                choice["finish_reason"] = "tool_calls"
        return {
            "id": f"{self.rollout}-{self.number}",
            "object": "text_completion" if self.path == TEXT else "chat.completion",
            "created": int(time.time()),
            "model": self.body.get("model", ""),
            "choices": [choice],
            "usage": _NO_USAGE,
        }


@dataclass(frozen=True)
class Turn:
    """A request to the model, and the response that the program got."""

    path: str
    request: dict[str, Any]
    response: dict[str, Any]
    status: int


@dataclass(frozen=True)
class Rollout:
    id: str
    """Also the id of the agent's sandbox, which stays, paused, until the rollout is acknowledged."""
    key: str
    worker: str
    ending: rollouts.Ending
    detail: str | None
    reward: float | None = None
    """None if the program reported none."""
    info: Any = field(default=None, repr=False)
    turns: list[Turn] = field(default_factory=list, repr=False)
    result: Result | None = field(default=None, repr=False)
    """Of the program. None if it never came to its end."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation of the last chat request that was answered, with that answer."""
        for turn in reversed(self.turns):
            if turn.path == CHAT and turn.status == 200:
                return [*turn.request["messages"], *(choice["message"] for choice in turn.response["choices"][:1])]
        return []


def _turns(stored: dict[int, rollouts.Turn]) -> list[Turn]:
    for turn in stored.values():
        if turn.shared:
            turn.request["messages"] = stored[turn.base].request["messages"][: turn.shared] + turn.request["messages"]
    return [Turn(turn.path, turn.request, turn.reply, turn.status) for _, turn in sorted(stored.items())]


async def read_rollout(connection: Connection, record: rollouts.Rollout) -> Rollout:
    """From its worker's trajectory. One that cannot be read must not stand in the way of the job's others."""
    assert record.outcome
    names = record.id, record.key, record.worker
    turns: dict[int, rollouts.Turn] = {}
    result = reward = info = None
    try:
        for stored in (await trajectory.stored_steps(connection, record.worker)).values():
            step = await trajectory.expand(connection, record.worker, stored)
            name = None if step.error else step.action.get("name")
            if stored[0].op == rollouts.PROGRAM:
                result = step.result
            elif name == rollouts.TURN:
                turn = wire.decode(rollouts.Turn, step.input)
                turns.pop(turn.number, None)  # the later one is what the program got
                turns[turn.number] = turn
            elif name == rollouts.REWARD:
                report = wire.decode(rollouts.Reward, step.input)
                reward, info = report.reward, report.info
        return Rollout(*names, record.outcome.ending, record.outcome.detail, reward, info, _turns(turns), result)
    except (InvalidRequest, NotFound, KeyError) as error:
        return Rollout(*names, "infrastructure_error", f"the worker's trajectory cannot be read: {error}")
