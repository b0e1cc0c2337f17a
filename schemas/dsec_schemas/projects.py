"""Projects, quotas and tokens: their events, and the fold that gives those their meaning.

Projects form a tree under `default`. A quota bounds a project together with all below it, so nothing
delegated can pass the share that it came from. The fold judges each event against the table as it then
stands, so any number of writers need no lock.
"""

import copy
import time
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dsec_schemas import stored, subjects
from dsec_schemas.errors import Error, InvalidRequest, NotFound, PermissionDenied, QuotaExceeded
from dsec_schemas.fields import Name, Size
from dsec_schemas.wire import Message, Model, Problem

ROOT = subjects.DEFAULT_PROJECT
FIRST_TOKEN = "first"
"""The id of the admin token that a new cluster has."""
MAX_DEPTH = 8
MAX_PROJECTS = 10_000
MAX_TOKENS = 8_000
"""Valid at once. The bus is told of all of them in one message."""
BRANCH_SHARE = 4
"""A project under the root, with all below it, may hold one part in this many of those two limits."""
_REMEMBERED = 10_000

Role = Literal["admin", "build", "run"]
Resource = Literal["sandboxes", "cpu", "memory", "storage"]
RESOURCES: tuple[Resource, ...] = ("sandboxes", "cpu", "memory", "storage")


def _project_name(text: str) -> str:
    if len(text) > 64 or "--" in text or text.endswith("-"):
        raise ValueError("a project's name has at most 64 characters, no '--', and does not end in '-'")
    return text


ProjectName = Annotated[Name, AfterValidator(_project_name)]


class Quota(Model):
    """The most that a project and all below it may hold at once. None leaves it to the projects above."""

    sandboxes: int | None = Field(default=None, ge=0, le=10**12)
    cpu: float | None = Field(default=None, ge=0, le=1e9)
    memory: Annotated[Size, Field(ge=0, lt=2**63)] | None = None
    storage: Annotated[Size, Field(ge=0, lt=2**63)] | None = None
    """Bytes of image layers."""

    def of(self, resource: Resource) -> float | None:
        limit: float | None = getattr(self, resource)
        return limit


class Amounts(Model):
    sandboxes: int = 0
    cpu: float = 0
    memory: int = 0
    storage: int = 0


class Held(Message):
    """What each project holds by itself, without those below it. The reply on `subjects.held`."""

    projects: dict[str, Amounts]


class Project(Model):
    name: str
    parent: str | None = None
    quota: Quota = Quota()
    created_at: float = 0


class Token(Model):
    """All about a token but its secret."""

    id: str
    project: str
    role: Role
    name: str = ""
    created_at: float = 0
    created_by: str | None = None
    """The id of the token that asked for it."""
    expires_at: float | None = None

    def valid(self, now: float) -> bool:
        return self.expires_at is None or now < self.expires_at


class Event(Message):
    id: str
    """An event that is stored twice counts once."""
    by: str
    """The id of the token that asked."""
    at: float = Field(default_factory=time.time)


class ProjectMade(Event):
    type: Literal["made"] = "made"
    project: ProjectName
    parent: str
    quota: Quota


class QuotaSet(Event):
    type: Literal["quota"] = "quota"
    project: str
    quota: Quota
    resources: list[Resource]
    """The ones to change."""


class ProjectRemoved(Event):
    """Its tokens end, its nodes go back to its parent, and its name is never used again."""

    type: Literal["removed"] = "removed"
    project: str


class NodeReserved(Event):
    """Reserving for the root frees the node."""

    type: Literal["reserved"] = "reserved"
    project: str
    node: Name


class TokenIssued(Event):
    """The token's id is the event's. It ends no later than the token that asked for it."""

    type: Literal["issued"] = "issued"
    project: str
    role: Role
    name: str
    expires_at: float | None = None


class TokenRevoked(Event):
    type: Literal["revoked"] = "revoked"
    token: str


AnyEvent = ProjectMade | QuotaSet | ProjectRemoved | NodeReserved | TokenIssued | TokenRevoked
parse = stored.Reader[AnyEvent]("an event of projects", AnyEvent, "type")


class Table:
    """Methods that take a `scope` take a subject's second part as it is: see `subjects.scope`."""

    def __init__(self) -> None:
        self.sequence = 0
        self.projects = {ROOT: Project(name=ROOT)}
        self.removed: set[str] = set()
        self.tokens = {FIRST_TOKEN: Token(id=FIRST_TOKEN, project=ROOT, role="admin", name="made by dsec up")}
        self.tokens_changed = 0
        """The sequence number of the last event that may have changed `tokens`."""
        self.reserved: dict[str, str] = {}
        """By node, the project that it is kept for."""
        self.outcomes: dict[str, Problem | None] = {}
        """Of the latest events, by id."""

    def lineage(self, scope: str) -> list[str]:
        """The project, its parent, and so on up to the root. Empty if there is no such project."""
        names, project = [], self.projects.get(subjects.owner(scope))
        while project:
            names.append(project.name)
            project = self.projects.get(project.parent or "")
        return names

    def family(self, name: str) -> list[str]:
        """The project and all below it, each after its parent."""
        found = {name: None} if name in self.projects else {}
        for project in self.projects.values():
            if project.parent in found:
                found[project.name] = None
        return list(found)

    def bounds(self, scope: str) -> list[tuple[str, Quota]]:
        """The quotas over a project, each with the project whose family it counts."""
        return [(name, self.projects[name].quota) for name in self.lineage(scope)]

    def ceiling(self, scope: str, resource: Resource) -> float | None:
        """The most that the project could hold if no other held anything."""
        limits = (quota.of(resource) for _, quota in self.bounds(scope))
        return min((limit for limit in limits if limit is not None), default=None)

    def totals(self, held: Mapping[str, Amounts]) -> dict[str, Amounts]:
        """From what each scope holds, what each project's family holds."""
        totals = {name: Amounts() for name in self.projects}
        for scope, amounts in held.items():
            for name in self.lineage(scope):
                for resource in RESOURCES:
                    setattr(totals[name], resource, getattr(totals[name], resource) + getattr(amounts, resource))
        return totals

    def apply(self, sequence: int, event: AnyEvent) -> None:
        """An event that is not allowed changes nothing, and leaves the reason in `outcomes`."""
        self.sequence = sequence
        if event.id in self.outcomes:
            return
        try:
            self._apply(event)
            self.outcomes[event.id] = None
            if isinstance(event, TokenIssued | TokenRevoked | ProjectRemoved):
                self.tokens_changed = sequence
        except Error as error:
            self.outcomes[event.id] = Problem.of(error)
        if len(self.outcomes) > _REMEMBERED:
            del self.outcomes[next(iter(self.outcomes))]

    def rehearse(self, event: AnyEvent) -> None:
        """Raises what the event would come to now, and changes nothing."""
        trial = Table()
        vars(trial).update({name: copy.copy(value) for name, value in vars(self).items()})
        trial._apply(event)

    def admin(self, token_id: str, now: float) -> Token:
        token = self.tokens.get(token_id)
        if not token or not token.valid(now):
            raise PermissionDenied("this token has expired or been revoked")
        if token.role != "admin":
            raise PermissionDenied(f"this needs an admin token, not a {token.role} token")
        return token

    def within(self, caller: Token, name: str) -> Project:
        """To a caller, a project outside its own family does not exist."""
        if name not in self.projects or caller.project not in self.lineage(name):
            raise NotFound(f"there is no project {name!r} at or under {caller.project!r}")
        return self.projects[name]

    def _apply(self, event: AnyEvent) -> None:
        caller = self.admin(event.by, event.at)
        match event:
            case ProjectMade():
                self._make(caller, event)
            case QuotaSet():
                self._set_quota(caller, event)
            case ProjectRemoved():
                self._remove(caller, self.within(caller, event.project))
            case NodeReserved():
                self._reserve(caller, event)
            case TokenIssued():
                self._issue(caller, event)
            case TokenRevoked():
                self._revoke(caller, event)

    def _make(self, caller: Token, event: ProjectMade) -> None:
        parent = self.within(caller, event.parent).name
        if event.project in self.projects or event.project in self.removed:
            raise InvalidRequest(f"the name {event.project!r} is taken; names are cluster-wide and never used again")
        if len(self.lineage(parent)) > MAX_DEPTH:
            raise InvalidRequest(f"projects nest at most {MAX_DEPTH} deep")
        self._check_share(parent, event.quota)
        self._check_count("projects", MAX_PROJECTS, parent, list(self.projects))
        self.projects[event.project] = Project(
            name=event.project, parent=parent, quota=event.quota, created_at=event.at
        )

    def _set_quota(self, caller: Token, event: QuotaSet) -> None:
        project = self.within(caller, event.project)
        changes: dict[str, float | None] = {resource: event.quota.of(resource) for resource in event.resources}
        if project.parent:
            if project.name == caller.project:
                raise PermissionDenied(f"the quota of {project.name!r} is set by an admin of a project above it")
            self._check_share(project.parent, Quota().model_copy(update=changes))
        quota = project.quota.model_copy(update=changes)
        self.projects[project.name] = project.model_copy(update={"quota": quota})

    def _check_share(self, parent: str, quota: Quota) -> None:
        for resource in RESOURCES:
            asked, most = quota.of(resource), self.ceiling(parent, resource)
            if asked is not None and most is not None and asked > most:
                raise QuotaExceeded(f"{resource}: {asked:,} is more than the {most:,} that {parent!r} has to share")

    def _check_count(self, what: str, most: int, project: str, owners: list[str]) -> None:
        if len(owners) >= most:
            raise QuotaExceeded(f"a cluster has at most {most:,} {what}")
        if project != ROOT and len(owners) >= (share := most // BRANCH_SHARE):
            family = set(self.family(branch := self.lineage(project)[-2]))
            if sum(owner in family for owner in owners) >= share:
                raise QuotaExceeded(f"{branch!r} and the projects below it have at most {share:,} {what}")

    def _remove(self, caller: Token, project: Project) -> None:
        if project.name == caller.project or not project.parent:
            raise PermissionDenied(f"{project.name!r} can be removed only by an admin of a project above it")
        if below := self.family(project.name)[1:]:
            raise InvalidRequest(f"{project.name!r} has projects below it; remove {below[-1]!r} first")
        for node in [node for node, name in self.reserved.items() if name == project.name]:
            self._hand_over(node, project.parent)
        self.tokens = {key: token for key, token in self.tokens.items() if token.project != project.name}
        del self.projects[project.name]
        self.removed.add(project.name)

    def _reserve(self, caller: Token, event: NodeReserved) -> None:
        self.within(caller, event.project)
        if caller.project not in self.lineage(self.reserved.get(event.node, ROOT)):
            raise PermissionDenied(f"node {event.node!r} is not reserved for {caller.project!r}, so it cannot give it")
        if event.project == ROOT and event.node not in self.reserved:
            raise NotFound(f"node {event.node!r} is not reserved; `dsec project ls` shows those that are")
        self._hand_over(event.node, event.project)

    def _hand_over(self, node: str, name: str) -> None:
        if name == ROOT:
            self.reserved.pop(node, None)
        else:
            self.reserved[node] = name

    def _issue(self, caller: Token, event: TokenIssued) -> None:
        self.within(caller, event.project)
        valid = {key: token for key, token in self.tokens.items() if token.valid(event.at)}
        self._check_count("tokens", MAX_TOKENS, event.project, [token.project for token in valid.values()])
        self.tokens = valid
        ends = min((end for end in (event.expires_at, caller.expires_at) if end is not None), default=None)
        self.tokens[event.id] = Token(
            id=event.id,
            project=event.project,
            role=event.role,
            name=event.name,
            created_at=event.at,
            created_by=caller.id,
            expires_at=ends,
        )

    def _revoke(self, caller: Token, event: TokenRevoked) -> None:
        token = self.tokens.get(event.token)
        if not token or caller.project not in self.lineage(token.project):
            raise NotFound(f"there is no token {event.token!r} at or under {caller.project!r}")
        lasting = (other for other in self.tokens.values() if other is not token and other.expires_at is None)
        if not any(other.project == ROOT and other.role == "admin" for other in lasting):
            raise InvalidRequest(f"this is the last admin token of {ROOT!r} that never expires; create another first")
        del self.tokens[token.id]
