"""Sandboxes for agentic RL training and evaluation.

with dsec.Client() as client, client.create("python") as sandbox:
    print(sandbox.run("python -V").stdout)
"""

import importlib

from dsec_schemas.errors import (
    Error as Error,
    FileDenied as FileDenied,
    FileNotFound as FileNotFound,
    InfrastructureError as InfrastructureError,
    InvalidRequest as InvalidRequest,
    KeyInUse as KeyInUse,
    NotFound as NotFound,
    PermissionDenied as PermissionDenied,
    QuotaExceeded as QuotaExceeded,
    SandboxLost as SandboxLost,
    Superseded as Superseded,
    TrajectoryDiverged as TrajectoryDiverged,
    Wrecked as Wrecked,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dsec.call_result import CallResult as CallResult
    from dsec.changes import Change as Change
    from dsec.client import AsyncClient as AsyncClient, Client as Client
    from dsec.files import Entry as Entry
    from dsec.forward import AsyncForward as AsyncForward, Forward as Forward
    from dsec.grading import Grade as Grade, Violation as Violation
    from dsec.job import AsyncJob as AsyncJob, Job as Job
    from dsec.process import (
        AsyncProcess as AsyncProcess,
        AsyncShell as AsyncShell,
        Chunk as Chunk,
        Process as Process,
        Shell as Shell,
    )
    from dsec.result import Result as Result
    from dsec.rollouts.records import ModelRequest as ModelRequest, Rollout as Rollout, Turn as Turn
    from dsec.rollouts.trainer import AsyncTrainer as AsyncTrainer, ModelError as ModelError, Trainer as Trainer
    from dsec.sandbox import AsyncSandbox as AsyncSandbox, Sandbox as Sandbox
    from dsec.trajectory import Step as Step
    from dsec_schemas.images import ImageInfo as ImageInfo
    from dsec_schemas.nodes import Draining as Draining, NodeInfo as NodeInfo
    from dsec_schemas.project_requests import NewToken as NewToken, ProjectInfo as ProjectInfo
    from dsec_schemas.projects import Quota as Quota, Token as Token
    from dsec_schemas.sandboxes import Info as Info

_LAZY = {
    "dsec.client": "Client AsyncClient",
    "dsec.call_result": "CallResult",
    "dsec.changes": "Change",
    "dsec.grading": "Grade Violation",
    "dsec.job": "Job AsyncJob",
    "dsec.trajectory": "Step",
    "dsec.files": "Entry",
    "dsec.forward": "Forward AsyncForward",
    "dsec.process": "Process AsyncProcess Shell AsyncShell Chunk",
    "dsec.result": "Result",
    "dsec.rollouts.records": "ModelRequest Rollout Turn",
    "dsec.rollouts.trainer": "Trainer AsyncTrainer ModelError",
    "dsec.sandbox": "Sandbox AsyncSandbox",
    "dsec_schemas.images": "ImageInfo",
    "dsec_schemas.project_requests": "NewToken ProjectInfo",
    "dsec_schemas.nodes": "Draining NodeInfo",
    "dsec_schemas.projects": "Quota Token",
    "dsec_schemas.sandboxes": "Info",
}
"""Imported on first use, so that `import dsec` and the CLI's help are instant."""


def __getattr__(name: str) -> object:
    for module, names in _LAZY.items():
        if name in names.split():
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'dsec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *" ".join(_LAZY.values()).split()]
