"""A Dockerfile as stages of instructions, read by BuildKit's own parser. What we lack is refused before any work."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dsec.sources import local_errors, prefixed
from dsec_schemas.errors import Error, InvalidRequest

MAX_SIZE, MAX_LINE, MAX_STAGES = 4 * 2**20, 65_000, 100
"""The parser silently stops at a line of 64 KiB."""

IGNORED = ("LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL", "HEALTHCHECK")
"""They tell an engine things that mean nothing to a sandbox."""
_FLAGS = {
    **dict.fromkeys(("ARG", "ENV", "USER", "WORKDIR", "SHELL", "CMD", "ENTRYPOINT"), ()),
    "FROM": ("platform",),
    "RUN": ("network",),
    "COPY": ("from", "chown", "chmod", "link"),
    "ADD": ("chown", "chmod", "link", "checksum"),
}
_DIRECTIVE = re.compile(r"[ \t]*#[ \t]*(syntax|escape|check)[ \t]*=[ \t]*(\S++).*\n", re.IGNORECASE)


class Heredoc(NamedTuple):
    opener: str
    """As written, such as `<<-"EOF"`."""
    name: str
    content: str

    @property
    def text(self) -> str:
        return re.sub(r"(?m)^\t+", "", self.content) if "<<-" in self.opener else self.content


class Instruction(NamedTuple):
    name: str
    words: tuple[str, ...]
    """With their quotes and variables still in them."""
    flags: dict[str, str]
    is_json: bool
    heredocs: list[Heredoc]
    line: int
    text: str


@dataclass
class Stage:
    start: Instruction
    name: str | None
    instructions: list[Instruction] = field(default_factory=list)


@dataclass
class Dockerfile:
    path: Path
    escape: str = "\\"
    arguments: list[Instruction] = field(default_factory=list)
    """The ARGs before the first FROM."""
    stages: list[Stage] = field(default_factory=list)

    @contextlib.contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Errors get the line in front, once."""
        try:
            with local_errors():
                yield
        except Error as error:
            if str(error).startswith(f"{self.path}:"):
                raise
            raise prefixed(f"{self.path}:{line}", error) from None


def read_text(path: Path) -> str:
    with open(path, encoding="utf-8-sig") as file:
        try:
            text = file.read(MAX_SIZE + 1)
        except UnicodeDecodeError:
            text = "\0"
    if "\0" in text:
        raise InvalidRequest(f"{path} is not UTF-8 text; save it as UTF-8")
    if len(text) > MAX_SIZE:
        raise InvalidRequest(f"{path} is longer than {MAX_SIZE:,} characters")
    return text


def parse(path: Path) -> Dockerfile:
    text, found, position = read_text(path), Dockerfile(path), 0
    while directive := _DIRECTIVE.match(text, position):
        position = directive.end()
        if directive[1].lower() == "escape":
            found.escape = directive[2]
    for command in _commands(path, text):
        with found.at(command.start_line):
            instruction = _instruction(command)
            if instruction.name == "FROM":
                found.stages.append(_stage(instruction, found.stages))
            elif found.stages:
                found.stages[-1].instructions.append(instruction)
            elif instruction.name == "ARG":
                found.arguments.append(instruction)
            else:
                raise InvalidRequest(f"{instruction.name} comes before the first FROM")
    if not found.stages:
        raise InvalidRequest(f"{path} has no FROM")
    return found


def _commands(path: Path, text: str) -> Any:
    try:
        import dockerfile
    except ImportError:
        raise InvalidRequest("builds need `pip install dockerfile`, which on arm64 Linux needs Go") from None
    for number, line in enumerate(text.split("\n"), 1):
        if len(line.encode()) > MAX_LINE:
            raise InvalidRequest(f"{path}:{number}: a line has at most {MAX_LINE:,} bytes")
    try:
        return dockerfile.parse_string(text)
    except dockerfile.GoParseError as error:
        hint = "; its closing word must be alone on a line, with no spaces" if "heredoc" in str(error) else ""
        raise InvalidRequest(f"{path}: {error}{hint}") from None


def _instruction(command: Any) -> Instruction:
    if not command.cmd:
        raise InvalidRequest("this line is continued, but holds no instruction")
    name, words = command.cmd.upper(), command.value
    flags = {flag: value for flag, _, value in (item.removeprefix("--").partition("=") for item in command.flags)}
    if name not in IGNORED:
        if name not in _FLAGS:
            raise InvalidRequest(f"the instruction {command.cmd[:40]!r} is not supported")
        for flag, value in flags.items():
            if flag not in _FLAGS[name]:
                raise InvalidRequest(f"{name} --{flag} is not supported")
            if flag == "network" and value not in ("none", "default"):
                raise InvalidRequest(f"RUN --network={value} is not supported")
            if flag != "link" and not value:
                raise InvalidRequest(f"{name} --{flag} needs a value, after '='")
        if name in ("COPY", "ADD") and len(words) < 2:
            raise InvalidRequest(f"{name} needs a source and a destination")
        if not words and name not in ("CMD", "ENTRYPOINT"):
            raise InvalidRequest(f"{name} needs an argument")
        if name == "SHELL" and not command.json:
            raise InvalidRequest('SHELL takes a JSON list, such as ["/bin/bash", "-c"]')
    heredocs = []
    for item in command.heredocs:
        opener = re.search(rf"""<<-?["']?{re.escape(item.name)}\b["']?""", " ".join(words))
        heredocs.append(Heredoc(opener[0] if opener else "", item.name, item.content))
    return Instruction(name, words, flags, command.json, heredocs, command.start_line, command.original.split("\n")[0])


def _stage(start: Instruction, earlier: list[Stage]) -> Stage:
    words = start.words
    if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
        raise InvalidRequest("write FROM IMAGE, or FROM IMAGE AS NAME")
    name = words[2].lower() if len(words) == 3 else None
    if name and any(stage.name == name for stage in earlier):
        raise InvalidRequest(f"two stages are named {name}")
    if len(earlier) == MAX_STAGES:
        raise InvalidRequest(f"a Dockerfile has at most {MAX_STAGES} stages")
    return Stage(start, name)
