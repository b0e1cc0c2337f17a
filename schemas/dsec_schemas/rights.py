"""Where each credential may publish and subscribe. These lists go in its JWT, and nats-server enforces them."""

import base64
import json
from typing import Any, NamedTuple

from dsec_schemas import subjects
from dsec_schemas.errors import PermissionDenied

Rights = dict[str, dict[str, list[str]]]

_READ_IMAGES = ("resolve", "get", "list", "worker", "*.export", "*.read", "*.abort", "*.prefetch")
"""All that running needs. A grade in place downloads the layers of its tests."""


def claims(token: str) -> Any:
    _, body, _ = token.split(".")
    return json.loads(base64.urlsafe_b64decode(f"{body}=="))


class Holder(NamedTuple):
    """Whose a token is."""

    project: str
    role: str
    id: str

    @classmethod
    def of(cls, token: str) -> "Holder":
        """What the token says of itself. That is true once a server has accepted the token."""
        try:
            return cls(*claims(token)["name"].split("."))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise PermissionDenied(
                "the cluster does not accept this token: it is not a whole dsec token (`dsec env` prints one)"
            ) from None

    @classmethod
    def of_scope(cls, scope: str, token_id: str) -> "Holder":
        return cls(subjects.owner(scope), "build" if scope == subjects.owner(scope) else "run", token_id)

    @property
    def name(self) -> str:
        return ".".join(self)

    @property
    def scopes(self) -> list[str]:
        """Its own, and then the runners' if it is not one of them."""
        return list(dict.fromkeys(subjects.scope(self.project, role) for role in (self.role, "run")))

    @property
    def runs_the_cluster(self) -> bool:
        return (self.project, self.role) == (subjects.DEFAULT_PROJECT, "admin")

    def rights(self) -> Rights:
        publish = [subjects.projects(scope, self.id, "*") for scope in self.scopes]
        for scope in self.scopes:
            publish += [
                subjects.create(scope),
                subjects.create(scope, f"{self.id}.>"),
                subjects.lifecycle(scope, ">"),
                subjects.rollouts(scope, "*"),
                subjects.sandbox(scope, "*", "*"),
                *(subjects.images(scope, verb) for verb in (_READ_IMAGES if self.role == "run" else (">",))),
            ]
        if self.runs_the_cluster:
            publish.append(subjects.nodes("*", "*"))
        return {
            "pub": {"allow": publish},
            "sub": {"allow": [f"{subjects.inbox(scope, self.id)}.>" for scope in self.scopes]},
        }


def of_deputy(scope: str, token_id: str) -> Rights:
    return {
        "pub": {"allow": [subjects.lifecycle(scope, ">"), subjects.sandbox(scope, "*", "*")]},
        "sub": {"allow": [f"{subjects.inbox(scope, token_id)}.>"]},
    }


def of_node() -> Rights:
    """A node can neither ask for a token, nor answer or overhear such a request."""
    closed = [subjects.projects("*", "*", "*"), subjects.PROJECT_EVENTS]
    return {"pub": {"deny": closed}, "sub": {"deny": [*closed, f"{subjects.inbox('*', '*')}.*.*"]}}
