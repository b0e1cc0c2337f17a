"""OpenAI's formats: checking a request and a response, and turning a whole response into a stream."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json

from dsec_rollouts.port import Response
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.rollouts import CHAT, TEXT

Json = dict[str, Any]
MODELS = {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "trainer"}]}


def _object(data: bytes | bytearray, what: str) -> Json:
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{what} must be a JSON object")
    return value


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def parse_request(path: str, data: bytes | bytearray) -> tuple[Json, Json | None]:
    """The request as the trainer gets it, and its stream's options if it asks for a stream."""
    request = _object(data, "the request")
    stream, options = request.pop("stream", None), request.pop("stream_options", None)
    if path == CHAT and not _are_objects(request.get("messages")):
        raise InvalidRequest("`messages` must be a list of objects")
    if stream and path not in (CHAT, TEXT):
        raise InvalidRequest(f"only {CHAT} and {TEXT} can stream")
    return request, (options if isinstance(options, dict) else {}) if stream else None


def parse_reply(path: str, status: int, data: bytes | bytearray) -> Json:
    reply = _object(data, f"an answer to {path}")
    if status == 200 and path in (CHAT, TEXT) and not _are_objects(reply.get("choices")):
        raise InvalidRequest("the answer's `choices` must be a list of objects")
    if status == 200 and path == CHAT:
        for message in (choice.get("message") for choice in reply["choices"]):
            if not isinstance(message, dict) or not _are_objects(message.get("tool_calls") or []):
                raise InvalidRequest("each choice needs a `message`, whose `tool_calls` are a list of objects")
    return reply


def _chunks(path: str, reply: Json, with_usage: bool) -> Iterator[Json]:
    head = {name: value for name, value in reply.items() if name not in ("choices", "usage")}
    if path == CHAT:
        head["object"] = "chat.completion.chunk"
    for index, whole in enumerate(reply["choices"]):
        choice = {"index": index} | whole
        if path == CHAT:
            delta = dict(choice.pop("message"))
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [call | {"index": position} for position, call in enumerate(calls)]
            yield head | {"choices": [choice | {"delta": delta, "finish_reason": None}]}
            choice = {"index": choice["index"], "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
        yield head | {"choices": [choice]}
    if with_usage:
        yield head | {"choices": [], "usage": reply.get("usage")}


def response(path: str, status: int, reply: Json, stream: Json | None) -> Response:
    if stream is None or status != 200:
        return Response.of(reply, status)
    events = [*map(to_json, _chunks(path, reply, bool(stream.get("include_usage")))), b"[DONE]"]
    return Response(200, b"".join(b"data: %b\n\n" % event for event in events), "text/event-stream")
