"""SandboxFusion's `/run_code`, as one function call."""

import base64
import weakref
from typing import Any

from aiohttp import web
from pydantic import Field

from dsec import AsyncClient, CallResult, Result
from dsec_gateway import bodies
from dsec_gateway.callers import client_of
from dsec_gateway.errors import explain
from dsec_gateway.names import image_name
from dsec_schemas.fields import MIB

MAX_BODY = 64 * MIB
MAX_HELD = 4 * MAX_BODY
"""Of one project's bodies at once. Further requests wait unread."""
TAG_DELAY = 1.0
RETRY = 504
"""The only status after which verl tries again. Any other failure costs the sample its reward."""

routes = web.RouteTableDef()
_allowances = weakref.WeakValueDictionary[str, bodies.Allowance]()


class RunCode(bodies.Body):
    code: str
    language: str = "python"
    stdin: str | None = None
    compile_timeout: float = Field(10, gt=0)
    run_timeout: float = Field(10, gt=0)
    memory_limit_mb: int | None = Field(None, alias="memory_limit_MB")
    files: dict[str, bodies.Base64 | None] | None = None
    fetch_files: list[str] | None = None


def _step(result: Result | None) -> dict[str, Any] | None:
    if result is None:
        return None
    status = {"timeout": "TimeLimitExceeded", "crashed": "Error"}.get(result.status, "Finished")
    return {
        "status": status,
        "execution_time": result.duration,
        "return_code": result.exit_code if status == "Finished" else None,
        "stdout": result.stdout,
        "stderr": result.stderr,
    }


def _answer(result: CallResult) -> dict[str, Any]:
    notes = ["the code ran out of memory"] * (result.status == "oom") + ["the output was cut"] * result.truncated
    return {
        "status": "Success" if result.ok else "Failed",
        "message": "; ".join(notes),
        "compile_result": _step(result.compiler),
        "run_result": None if result.status == "compile_error" else _step(result),
        "executor_pod_name": None,
        "files": {path: base64.b64encode(data).decode() for path, data in result.files.items()},
    }


async def _call(request: web.Request) -> CallResult:
    client = await client_of(request)
    client.tag_delay = TAG_DELAY
    async with _allowances.setdefault(client.project, bodies.Allowance(MAX_HELD)).parse(
        request, RunCode, MAX_BODY
    ) as body:
        return await _run(client, body, image_name(request.query.get("image", "python")))


async def _run(client: AsyncClient, body: RunCode, image: str) -> CallResult:
    limits: dict[str, Any] = {"memory": megabytes * MIB} if (megabytes := body.memory_limit_mb or 0) > 0 else {}
    return await client.call(
        body.code,
        image=image,
        language=body.language,
        stdin=body.stdin,
        timeout=body.run_timeout,
        compile_timeout=body.compile_timeout,
        files={path: data for path, data in (body.files or {}).items() if data is not None},
        fetch=body.fetch_files,
        **limits,
    )


@routes.post("/run_code")
@routes.post("/t/{token}/run_code")
async def run_code(request: web.Request) -> web.Response:
    try:
        return bodies.reply(_answer(await _call(request)))
    except Exception as error:
        status, message = explain(error)
        status = RETRY if status in (429, 503) else status
        return bodies.reply({"status": "SandboxError", "code": status, "message": message}, status)
