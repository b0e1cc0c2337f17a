"""`client.projects` and `client.tokens`. Changing either takes an admin token of the project, or of one above it."""

import builtins
from typing import Any, TypedDict, TypeVar, Unpack

from dsec.blocking import Blocking, blocking
from dsec.connection import Connection
from dsec_schemas import project_requests as requests, subjects, wire
from dsec_schemas.project_requests import NewToken, ProjectInfo
from dsec_schemas.projects import Role, Token
from dsec_schemas.rights import Holder

M = TypeVar("M", bound=wire.Model)
P = TypeVar("P", requests.ProjectPage, requests.TokenPage)


class QuotaOptions(TypedDict, total=False):
    """None leaves a resource to the quotas of the projects above."""

    sandboxes: int | None
    cpu: float | None
    memory: int | str | None
    storage: int | str | None


class _Desk:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def _ask(self, verb: str, reply: type[M], /, **fields: object) -> M:
        subject = subjects.projects(self._connection.project, self._connection.holder.id, verb)
        return (await self._connection.ask(subject, wire.build(requests.VERBS[verb], **fields), reply))[0]

    async def _all(self, verb: str, reply: type[P], project: str | None) -> list[Any]:
        items: list[Any] = []
        while True:
            page = await self._ask(verb, reply, project=project, after=len(items))
            items += page.items
            if not page.more:
                return items


class AsyncProjects(_Desk):
    async def create(self, name: str, *, parent: str | None = None, **quota: Unpack[QuotaOptions]) -> ProjectInfo:
        """A project under `parent`, which is by default the token's own."""
        await self._ask("create", wire.Empty, name=name, parent=parent, quota=quota)
        return await self.get(name)

    async def get(self, name: str | None = None) -> ProjectInfo:
        """Its quota and its use. Any token may ask about its own project."""
        return (await self._ask("list", requests.ProjectPage, project=name, below=False)).items[0]

    async def list(self, under: str | None = None) -> builtins.list[ProjectInfo]:
        """A project and all below it, each after its parent."""
        return await self._all("list", requests.ProjectPage, under)

    async def set_quota(self, name: str, **quota: Unpack[QuotaOptions]) -> ProjectInfo:
        """Change the limits given. A lower limit stops nothing that runs; it holds back what comes next."""
        unlimited = [resource for resource, limit in quota.items() if limit is None]
        await self._ask("quota", wire.Empty, name=name, quota=quota, unlimited=unlimited)
        return await self.get(name)

    async def reserve(self, name: str, node: str) -> None:
        """Keep a node for this project and those below it."""
        await self._ask("reserve", wire.Empty, name=name, node=node)

    async def release(self, node: str) -> None:
        """Take a node back for the token's own project. For `default`, that opens it to all."""
        await self._ask("reserve", wire.Empty, node=node)

    async def remove(self, name: str) -> None:
        """Revoke its tokens, stop its sandboxes and drop its images. The name cannot be used again."""
        await self._ask("remove", wire.Empty, name=name)


class AsyncTokens(_Desk):
    async def create(
        self, role: Role, *, project: str | None = None, name: str = "", lifetime: float | None = None
    ) -> NewToken:
        """The result's `token` is the secret. `lifetime` is in seconds, and ends no later than the caller's own."""
        return await self._ask("issue", NewToken, role=role, project=project, name=name, lifetime=lifetime)

    async def current(self) -> Token:
        """The client's own token."""
        return (await self._ask("tokens", requests.TokenPage, own=True)).items[0]

    async def list(self, project: str | None = None) -> builtins.list[Token]:
        """The valid tokens of a project and of all below it, without their secrets."""
        return await self._all("tokens", requests.TokenPage, project)

    async def revoke(self, token: str | Token) -> None:
        """By its id or its secret. Its connections are cut; its sandboxes stay with the project."""
        if isinstance(token, Token):
            token = token.id
        await self._ask("revoke", wire.Empty, token=Holder.of(token.strip()).id if token.count(".") == 2 else token)


class Projects(Blocking[AsyncProjects]):
    create = blocking(AsyncProjects.create)
    get = blocking(AsyncProjects.get)
    list = blocking(AsyncProjects.list)
    set_quota = blocking(AsyncProjects.set_quota)
    reserve = blocking(AsyncProjects.reserve)
    release = blocking(AsyncProjects.release)
    remove = blocking(AsyncProjects.remove)


class Tokens(Blocking[AsyncTokens]):
    create = blocking(AsyncTokens.create)
    current = blocking(AsyncTokens.current)
    list = blocking(AsyncTokens.list)
    revoke = blocking(AsyncTokens.revoke)
