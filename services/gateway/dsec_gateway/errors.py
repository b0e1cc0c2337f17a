"""Errors as HTTP: a status, and `{"code": status, "message": cause}`."""

import logging
import re

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

import dsec
from dsec_gateway.bodies import reply

log = logging.getLogger(__name__)

_TOKEN_IN_PATH = re.compile(r"/t/[^/]+")
_STATUS: dict[type[Exception], int] = {
    dsec.InvalidRequest: 400,
    dsec.PermissionDenied: 403,
    dsec.NotFound: 404,
    dsec.KeyInUse: 409,
    dsec.Superseded: 409,
    dsec.QuotaExceeded: 429,
    dsec.InfrastructureError: 503,
    web.RequestPayloadError: 400,
    HttpProcessingError: 400,
    ConnectionError: 400,
}


class Refusal(Exception):
    """An answer that no error of the SDK stands for."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, Refusal):
        return error.status, str(error)
    if isinstance(error, web.HTTPException):
        return error.status, error.text or error.reason
    for kind in type(error).__mro__:
        if kind in _STATUS:
            return _STATUS[kind], str(error)
    log.error("a request failed", exc_info=error)
    return 500, "the gateway failed; its log has the cause"


def without_requests(record: logging.LogRecord) -> bool:
    """A filter for aiohttp's log, which would quote a line that it cannot parse, with any token in it."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.args, record.exc_info = "a request is not valid HTTP: %s", (type(error).__name__,), None
    return True


@web.middleware
async def answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        response = await handler(request)
    except Exception as error:
        if isinstance(error, web.HTTPException) and error.status < 400:
            raise
        status, message = explain(error)
        if request.writer.output_size > len(b"HTTP/1.1 100 Continue\r\n\r\n"):
            if request.transport:  # the answer has begun, and must not pass for a whole one
                request.transport.abort()
        elif request.match_info.http_exception:
            message = f"dsec's gateway has no {request.method} {_TOKEN_IN_PATH.sub('/t/TOKEN', request.path)[:200]}"
        response = reply({"code": status, "message": message}, status)
    if request.content.exception():  # aiohttp will close the connection, so the caller must not use it again
        response.force_close()
    return response
