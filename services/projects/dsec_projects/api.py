"""The requests that the projects service answers. The caller is the token that the subject names."""

import asyncio
import hashlib
import time
from dataclasses import dataclass

from nats.aio.client import Client
from nats.aio.msg import Msg

from dsec_common import bus
from dsec_common.authority import Authority
from dsec_common.projects import Projects
from dsec_projects.gate import Gate
from dsec_schemas import project_requests as requests, projects, subjects, wire
from dsec_schemas.errors import InfrastructureError, InvalidRequest, NotFound, PermissionDenied
from dsec_schemas.projects import RESOURCES, Amounts, Held, Quota, Table, Token


@dataclass
class Api:
    nats: Client
    projects: Projects
    authority: Authority
    gate: Gate

    async def handle(self, message: Msg) -> bus.Reply:
        *_, token_id, verb = message.subject.split(".")
        if verb not in requests.VERBS:
            raise InvalidRequest(f"projects has no request {verb!r}; it has {', '.join(requests.VERBS)}")
        request, table = wire.decode(requests.VERBS[verb], message.data), await self.projects.current()
        if not (caller := table.tokens.get(token_id)):
            raise PermissionDenied("this token has expired or been revoked")
        match request:
            case requests.ListProjects():
                return await self._list(table, caller, request)
            case requests.ListTokens():
                return _tokens(table, caller, request)
        assert isinstance(request, requests.Change)
        event = _event(table.admin(token_id, time.time()), request)
        if event.id not in table.outcomes:
            table.rehearse(event)  # what is bound to fail does not get to fill the log
        await self.projects.append(event)
        await self.gate.settle()
        if isinstance(event, projects.TokenIssued):
            if not (token := table.tokens.get(event.id)):
                raise NotFound("the token has been revoked already")
            return requests.NewToken(**dict(token), token=self.authority.token(token))
        return wire.Empty()

    async def _held(self) -> dict[str, Amounts]:
        lifecycle, imagefs = await asyncio.gather(
            *(bus.ask(self.nats, subjects.held(service), wire.Empty(), Held, 3) for service in ("lifecycle", "imagefs"))
        )
        for project, amounts in imagefs.projects.items():
            lifecycle.projects.setdefault(project, Amounts()).storage = amounts.storage
        return lifecycle.projects

    async def _list(self, table: Table, caller: Token, request: requests.ListProjects) -> requests.ProjectPage:
        top = table.within(caller, request.project or caller.project).name
        if caller.role != "admin" and top != caller.project:
            raise PermissionDenied(f"this needs an admin token, not a {caller.role} token")
        try:
            held = await self._held()
        except InfrastructureError:
            held = None
        used = table.totals(held or {})
        names = table.family(top) if request.below and caller.role == "admin" else [top]
        items = [
            requests.ProjectInfo(
                **dict(table.projects[name]),
                limit=Quota.model_validate({resource: table.ceiling(name, resource) for resource in RESOURCES}),
                used=None if held is None else used[name],
                nodes=sorted(node for node, holder in table.reserved.items() if holder == name),
            )
            for name in names[request.after : request.after + requests.PAGE]
        ]
        return requests.ProjectPage(items=items, more=len(names) > request.after + requests.PAGE)


def _tokens(table: Table, caller: Token, request: requests.ListTokens) -> requests.TokenPage:
    if request.own:
        return requests.TokenPage(items=[caller], more=False)
    now = time.time()
    family = set(table.family(table.within(table.admin(caller.id, now), request.project or caller.project).name))
    found = [token for token in table.tokens.values() if token.project in family and token.valid(now)]
    end = request.after + requests.PAGE
    return requests.TokenPage(items=found[request.after : end], more=len(found) > end)


def _event(caller: Token, request: requests.Change) -> projects.AnyEvent:
    """Its id depends on the caller, so that nobody gets a token by repeating another's request."""
    name = hashlib.blake2b(f"{caller.id} {request.model_dump_json()}".encode(), digest_size=8).hexdigest()
    match request:
        case requests.MakeProject():
            parent = request.parent or caller.project
            return projects.ProjectMade(id=name, by=caller.id, project=request.name, parent=parent, quota=request.quota)
        case requests.SetQuota():
            resources = [resource for resource in RESOURCES if resource in request.unlimited or request.sets(resource)]
            return projects.QuotaSet(
                id=name, by=caller.id, project=request.name, quota=request.quota, resources=resources
            )
        case requests.RemoveProject():
            return projects.ProjectRemoved(id=name, by=caller.id, project=request.name)
        case requests.Reserve():
            return projects.NodeReserved(
                id=name, by=caller.id, project=request.name or caller.project, node=request.node
            )
        case requests.IssueToken():
            return projects.TokenIssued(
                id=name,
                by=caller.id,
                project=request.project or caller.project,
                role=request.role,
                name=request.name,
                expires_at=int(time.time() + request.lifetime) + 1 if request.lifetime else None,
            )
    assert isinstance(request, requests.RevokeToken)
    return projects.TokenRevoked(id=name, by=caller.id, token=request.token)
