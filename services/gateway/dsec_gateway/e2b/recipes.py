"""A template's steps as a Dockerfile. A caller's text stays an argument: it never becomes an instruction or a flag."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from dsec import InvalidRequest
from dsec_gateway.e2b.lacking import lacking
from dsec_gateway.e2b.messages import Body
from dsec_gateway.e2b.templates import BASE, BASE_IMAGE, image_of
from dsec_schemas.images import MAX_LAYERS

UPLOADS, UPLOADED_AT = "e2b-uploads", "/uploaded"
"""The files of a COPY are an image of this name, tagged with their hash, that holds them in this directory."""
HASH = r"[0-9a-f]{16,128}"

_WORD = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:/@-]{0,511}")
_ADD_USER = """
if ! id user >/dev/null 2>&1; then useradd -m -s /bin/bash user 2>/dev/null || adduser -D user; fi
mkdir -p /etc/sudoers.d && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
"""
"""Programs for E2B count on `user`, who may use sudo where the image has it."""


class Step(Body):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: list[str] = Field(min_length=1)
    files_hash: Annotated[str, Field(pattern=f"^{HASH}$")] | None = None
    force: bool | None = None


class Recipe(Body):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: Any = None
    force: bool | None = None
    steps: list[Step] = Field([], max_length=MAX_LAYERS)
    start_cmd: str | None = None
    ready_cmd: str | None = None

    @property
    def origin(self) -> str:
        return image_of(self.from_template or self.from_image or BASE)


def _word(text: str, what: str) -> str:
    if not _WORD.fullmatch(text):
        raise InvalidRequest(f"{text[:100]!r} cannot be {what}")
    return text


def _line(text: str) -> str:
    if not text.replace("\t", " ").isprintable():
        raise InvalidRequest(f"{text[:100]!r}: paths and variables hold no line break or control character")
    return text


def _quoted(text: str) -> str:
    """Variables are expanded, as E2B does."""
    return '"' + re.sub(r'(["\\])', r"\\\1", _line(text)) + '"'


def _literal(path: str) -> str:
    return re.sub(r"""(["'\\$])""", r"\\\1", _line(path))


def _variables(values: Mapping[str, str]) -> Iterator[str]:
    for name, value in values.items():
        yield f"ENV {_word(name, 'the name of a variable')}={_quoted(value)}"


def _run(command: str) -> str:
    choose_shell = 'exec "$(command -v bash || echo sh)" -l -c "$0"'
    return f"RUN {json.dumps(['/bin/sh', '-c', choose_shell, command])}"


def _copy(step: Step, user: str) -> str:
    source, target, owner, mode = [*step.args, "", "", ""][:4]
    if not (step.files_hash and target):
        raise InvalidRequest("COPY needs a source, a target and the hash of its files")
    flags = f"--from={UPLOADS}:{step.files_hash} --chown={_word(owner or user, 'a user')}"
    flags += f" --chmod={_word(mode, 'a mode')}" if mode else ""
    return f"COPY {flags} {json.dumps([_literal(posixpath.join(UPLOADED_AT, source)), _literal(target)])}"


def _instructions(recipe: Recipe, user: str) -> Iterator[str]:
    yield f"FROM {_word(recipe.origin, 'the name of an image')}"
    if recipe.from_image and recipe.origin != BASE_IMAGE:
        yield from ("USER root", f"RUN {json.dumps(['/bin/sh', '-ec', _ADD_USER])}", "USER user")
    if recipe.from_image or recipe.origin == BASE_IMAGE:
        user = "user"
    for step in recipe.steps:
        first, *others = step.args
        match step.type:
            case "RUN" if others and others[0]:
                yield from (f"USER {_word(others[0], 'a user')}", _run(first), f"USER {user}")
            case "RUN":
                yield _run(first)
            case "COPY":
                yield _copy(step, user)
            case "ENV" if len(step.args) % 2:
                raise InvalidRequest("ENV needs a value for each name")
            case "ENV":
                yield from _variables(dict(zip(step.args[::2], step.args[1::2], strict=True)))
            case "WORKDIR":
                yield f"WORKDIR {_quoted(first)}"
            case "USER":
                yield f"USER {(user := _word(first, 'a user'))}"


def dockerfile(recipe: Recipe, user: str | None, variables: Mapping[str, str]) -> str:
    """`user` is the origin's, and `variables` come last."""
    if recipe.from_image_registry:
        raise lacking("registry logins in the gateway; import the image with `dsec image add`, and build from that")
    return "\n".join([*_instructions(recipe, _word(user or "root", "a user")), *_variables(variables), ""])
