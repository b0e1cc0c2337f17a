"""What clients ask the projects service, on `subjects.projects`. A project left out is the caller's own."""

from typing import Annotated

from pydantic import Field

from dsec_schemas.fields import Name, new_id
from dsec_schemas.projects import Amounts, Project, ProjectName, Quota, Resource, Role, Token
from dsec_schemas.wire import Message

PAGE = 500


class Change(Message):
    id: Name = Field(default_factory=new_id)
    """Sending the same request again changes nothing more, and gives the first answer."""


class MakeProject(Change):
    name: ProjectName
    parent: Name | None = None
    quota: Quota = Quota()


class SetQuota(Change):
    """Changes the limits that `quota` gives, lifts those in `unlimited`, and leaves the rest."""

    name: Name
    quota: Quota = Quota()
    unlimited: list[Resource] = []

    def sets(self, resource: Resource) -> bool:
        return self.quota.of(resource) is not None


class RemoveProject(Change):
    name: Name


class Reserve(Change):
    name: Name | None = None
    node: Name


class IssueToken(Change):
    role: Role
    project: Name | None = None
    name: Annotated[str, Field(max_length=200, pattern=r"^\P{Cc}*$")] = ""
    lifetime: Annotated[float, Field(gt=0, le=100 * 366 * 86400)] | None = None
    """Seconds."""


class NewToken(Token):
    token: str = Field(repr=False)
    """The secret, for `DSEC_TOKEN`. It is not shown again."""


class RevokeToken(Change):
    token: Name


class ListProjects(Message):
    project: Name | None = None
    below: bool = True
    after: int = Field(0, ge=0)


class ProjectInfo(Project):
    limit: Quota
    """The tightest of its own quota and those above it."""
    used: Amounts | None = None
    """By it and all below it. None while a service that counts is away."""
    nodes: list[str]
    """Reserved for it."""


class ProjectPage(Message):
    items: list[ProjectInfo]
    more: bool


class ListTokens(Message):
    project: Name | None = None
    own: bool = False
    """Only the caller's own."""
    after: int = Field(0, ge=0)


class TokenPage(Message):
    items: list[Token]
    more: bool


VERBS: dict[str, type[Message]] = {
    "list": ListProjects,
    "create": MakeProject,
    "quota": SetQuota,
    "remove": RemoveProject,
    "reserve": Reserve,
    "tokens": ListTokens,
    "issue": IssueToken,
    "revoke": RevokeToken,
}
