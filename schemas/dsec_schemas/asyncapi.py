"""What clients may say on the bus, as an AsyncAPI 3.0 document. Its schemas and subjects come from the code."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

from pydantic.json_schema import models_json_schema

from dsec_schemas import (
    events,
    images,
    nodes,
    operations as ops,
    overview,
    preview,
    project_requests as projects,
    rollouts,
    sandboxes,
    subjects,
    trajectories,
    usage,
)
from dsec_schemas.wire import Empty, Failure, Model

Verbs = dict[str, tuple[type[Model], type[Model]]]
"""Each verb's request and reply."""

LIFECYCLE: Verbs = {
    "wait": (sandboxes.Wait, sandboxes.Outcomes),
    "cancel": (sandboxes.Cancel, Empty),
    "get": (sandboxes.Get, sandboxes.Info),
    "list": (sandboxes.List, sandboxes.Listing),
    "stop": (sandboxes.Stop, Empty),
    "layers": (Empty, images.Mount),
    "top": (usage.Survey, usage.Top),
    "overview": (overview.AskOverview, overview.Overview),
    "members": (overview.AskMembers, overview.Members),
    "trajectory": (trajectories.ReadSteps, trajectories.StepPage),
    "blob": (trajectories.ReadSteps, Empty),
    "events": (events.ReadEvents, events.EventPage),
}
SANDBOX: Verbs = {
    "start": (ops.Start, ops.Progress),
    "read": (ops.Read, ops.Progress),
    "write": (ops.Write, ops.Written),
    "control": (ops.Control, Empty),
    "release": (ops.Release, Empty),
    "pause": (ops.Request, ops.Pause),
    "resume": (ops.Request, Empty),
    "stop": (ops.Request, Empty),
    "usage": (Empty, usage.Usage),
    "peek": (Empty, preview.Preview),
    "processes": (ops.Request, ops.Processes),
    "lifetime": (ops.SetLifetime, ops.Life),
    "claim": (ops.Takeover, trajectories.Claim),
}
IMAGES: Verbs = {
    "resolve": (images.Resolve, images.Resolved),
    "get": (images.ImageRequest, images.ImageInfo),
    "list": (images.ListImages, images.ImageList),
    "remove": (images.ImageRequest, Empty),
    "put": (images.PutImage, images.ImageInfo),
    "find": (images.FindLayer, images.Converted),
    "step": (images.Step, images.Converted),
    "claim": (images.Claim, images.Granted),
    "worker": (Empty, images.Worker),
}
NODE_IMAGES: Verbs = {
    "begin": (images.BeginUpload, images.Progress),
    "write": (images.Transfer, Empty),
    "finish": (images.Transfer, images.Converted),
    "export": (images.BeginDownload, Empty),
    "read": (images.Transfer, images.Progress),
    "abort": (images.Transfer, Empty),
    "prefetch": (images.Chore, images.Progress),
    "gc": (images.Chore, images.Progress),
}
ROLLOUTS: Verbs = {
    "find": (rollouts.Find, rollouts.Found),
    "start": (rollouts.Rollout, Empty),
    **dict.fromkeys(("attach", "beat", "detach"), (rollouts.Trainer, Empty)),
    "requests": (rollouts.Poll, rollouts.Requests),
    "finished": (rollouts.Poll, rollouts.Finished),
    "body": (rollouts.Body, Empty),
    "answer": (rollouts.Answer, rollouts.Held),
    "acknowledge": (rollouts.Acknowledge, Empty),
}
NODE: Verbs = {
    "drain": (nodes.Drain, nodes.Draining),
    **dict.fromkeys(("undrain", "progress"), (Empty, nodes.Draining)),
}
_PROJECT_REPLIES: dict[str, type[Model]] = {
    "list": projects.ProjectPage,
    "tokens": projects.TokenPage,
    "issue": projects.NewToken,
}
PROJECTS: Verbs = {verb: (request, _PROJECT_REPLIES.get(verb, Empty)) for verb, request in projects.VERBS.items()}

SCOPE = "{scope}"
SERVICES: dict[str, tuple[Callable[[str], str], Verbs]] = {
    "lifecycle": (lambda verb: subjects.lifecycle(SCOPE, verb), LIFECYCLE),
    "sandbox": (lambda verb: subjects.sandbox(SCOPE, "{sandbox}", verb), SANDBOX),
    "images": (lambda verb: subjects.images(SCOPE, verb), IMAGES),
    "node_images": (lambda verb: subjects.images(SCOPE, f"{{node}}.{verb}"), NODE_IMAGES),
    "rollouts": (lambda verb: subjects.rollouts(SCOPE, verb), ROLLOUTS),
    "projects": (lambda verb: subjects.projects(SCOPE, "{token}", verb), PROJECTS),
    "nodes": (lambda verb: subjects.nodes(subjects.NO_NODE, verb), {"list": (Empty, nodes.Nodes)}),
    "node": (lambda verb: subjects.nodes("{node}", verb), NODE),
}
PARAMETERS = {
    "scope": "The project, with `--run` added for a run token.",
    "sandbox": "A sandbox's id.",
    "node": "A node's name.",
    "token": "The id of the caller's token.",
    "shard": f"From 0 to {sandboxes.SHARDS - 1}.",
}
ABOUT = (
    "A message is one JSON object. Raw data, if there is any, follows it after a newline. A reply goes to a subject "
    "under the token's inbox. Clients read events through `lifecycle.events`."
)


class Channel(NamedTuple):
    name: str
    subject: str
    action: str
    """The cluster's."""
    message: type[Model]
    replies: tuple[type[Model], ...] = ()


def channels() -> Iterator[Channel]:
    yield Channel("create", subjects.create(SCOPE), "receive", sandboxes.Create)
    for service, (subject, verbs) in SERVICES.items():
        for verb, (request, reply) in verbs.items():
            yield Channel(f"{service}.{verb}", subject(verb), "receive", request, (reply, Failure))
    for event in get_args(events.AnyEvent):
        kind = event.model_fields["type"].default
        yield Channel(f"event.{kind}", subjects.event(SCOPE, "{shard}", event.writer, "{node}", kind), "send", event)


def document(version: str) -> dict[str, Any]:
    models = dict.fromkeys(model for channel in channels() for model in (channel.message, *channel.replies))
    references, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    described: dict[str, Any] = {}
    operations: dict[str, Any] = {}

    def describe(name: str, subject: str | None, *messages: type[Model]) -> dict[str, Any]:
        described[name] = {
            "address": subject,
            "parameters": {part: {"description": PARAMETERS[part]} for part in re.findall(r"{(\w+)}", subject or "")},
            "messages": {model.__name__: {"payload": references[model, "validation"]} for model in messages},
        }
        return {"channel": {"$ref": f"#/channels/{name}"}}

    for name, subject, action, message, replies in channels():
        operations[name] = {"action": action, **describe(name, subject, message)}
        if replies:
            operations[name]["reply"] = describe(f"{name}.reply", None, *replies)
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "dsec", "version": version, "description": ABOUT},
        "defaultContentType": "application/json",
        "channels": described,
        "operations": operations,
        "components": {"schemas": schemas["$defs"]},
    }
