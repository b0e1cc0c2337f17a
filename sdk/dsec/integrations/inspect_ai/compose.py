"""A compose file with one service. What a sandbox cannot honour is refused by name, never dropped."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import dotenv
import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from dsec.building import words
from dsec.integrations import shared
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import parse_size

MAX_FILE, MAX_VALUES = 1 << 20, 100_000
"""Bytes, and values once aliases are followed."""

_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6}
_SPAN = re.compile(r"(\d+(?:\.\d+)?)(h|ms|us|m|s)")


def _duration(value: Any) -> Any:
    if isinstance(value, str) and value and not _SPAN.sub("", value):
        return sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(value))
    return value


def _bytes(value: Any) -> int:
    """To Docker, `gb` is binary too."""
    return parse_size(re.sub(r"(?i)(?<=[kmgt])b\s*$", "", value) if isinstance(value, str) else value)


def _pairs(value: Any) -> Any:
    if isinstance(value, list):
        return {name: text if equals else None for name, equals, text in (str(item).partition("=") for item in value)}
    return value


Duration = Annotated[float, BeforeValidator(_duration), Field(ge=0)]
Bytes = Annotated[int, BeforeValidator(_bytes)]
Variables = Annotated[dict[str, str | None], BeforeValidator(_pairs)]
Argv = Annotated[list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_extensions(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if key == "x-dsec" or not str(key).startswith("x-")}


class Build(Section):
    context: str = "."
    dockerfile: str | None = None
    args: Variables = {}
    target: str | None = None
    no_cache: bool = False
    pull: Any = None


class Healthcheck(Section):
    test: Annotated[
        list[str], BeforeValidator(lambda test: ["CMD-SHELL", test] if isinstance(test, str) else test)
    ] = []
    interval: Duration = 30
    timeout: Duration = 30
    start_period: Duration = 0
    start_interval: Duration = 5
    retries: int = 3
    disable: bool = False

    @property
    def argv(self) -> list[str]:
        kind, *rest = ["NONE"] if self.disable or not self.test else self.test
        return {"NONE": [], "CMD": rest, "CMD-SHELL": ["/bin/sh", "-c", " ".join(rest)]}.get(kind, self.test)


class Limits(Section):
    cpus: float | None = None
    memory: Bytes | None = None
    pids: int | None = None


class Resources(Section):
    limits: Limits | None = None
    reservations: Limits | None = None


class Deploy(Section):
    resources: Resources | None = None


class Extension(BaseModel):
    """`x-dsec`. Its other fields are options of `Client.create`."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    build_network: list[str] = [*shared.BUILD_NETWORK]


class Service(Section):
    image: str | None = None
    build: Annotated[Build | None, BeforeValidator(lambda it: {"context": it} if isinstance(it, str) else it)] = None
    command: Argv | None = None
    entrypoint: Argv | None = None
    working_dir: str | None = None
    user: str | None = None
    environment: Variables | None = None
    env_file: Annotated[list[str], BeforeValidator(lambda it: [it] if isinstance(it, str) else it)] = []
    healthcheck: Healthcheck | None = None
    network_mode: Literal["none", "bridge", "default"] | None = None
    networks: Variables | dict[str, Any] = {}
    cpus: float | None = None
    mem_limit: Bytes | None = None
    pids_limit: int | None = None
    deploy: Deploy | None = None
    dsec: Extension | None = Field(None, alias="x-dsec")

    @model_validator(mode="before")
    @classmethod
    def _without_the_harmless(cls, data: Any) -> Any:
        harmless = "expose hostname init labels mem_reservation memswap_limit platform pull_policy restart shm_size"
        dropped = [*harmless.split(), "stdin_open", "stop_grace_period", "stop_signal", "tty"]
        return {key: value for key, value in data.items() if key not in dropped} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _has_an_image(self) -> "Service":
        if not (self.image or self.build):
            raise ValueError("a service needs an image or a build")
        return self

    def options(self) -> dict[str, Any]:
        """For `Client.create`."""
        limits = (self.deploy and self.deploy.resources and self.deploy.resources.limits) or Limits()
        pids = self.pids_limit or limits.pids
        options = {
            "cpu": self.cpus or limits.cpus,
            "memory": self.mem_limit or limits.memory,
            "pids": 65536 if pids == -1 else pids,
            "cwd": self.working_dir,
            "user": self.user,
            "env": self.environment,
            "network": [] if self.network_mode == "none" else ["public"],
        }
        return shared.merged(options, (self.dsec and self.dsec.model_extra) or {})


class Network(Section):
    """Any other key, such as `external` or `driver_opts`, may be what keeps the service off the internet."""

    internal: bool = False
    driver: Literal["bridge"] | None = None
    name: Any = None
    labels: Any = None


class Compose(Section):
    services: dict[str, Service]
    networks: dict[str, Network | None] = {}
    volumes: Any = None
    name: Any = None
    version: Any = None


def read(path: Path, variables: Mapping[str, str]) -> tuple[str, Service]:
    """The service and its name. `variables` come before those of the `.env` beside the file."""
    try:
        with path.open("rb") as file:
            if len(data := file.read(MAX_FILE + 1)) > MAX_FILE:
                raise InvalidRequest(f"a compose file has at most {MAX_FILE:,} bytes")
        beside = _env_file(path.parent / ".env") if (path.parent / ".env").is_file() else {}
        return parse(yaml.load(data, _Loader), path.parent, {**beside, **variables})
    except (OSError, UnicodeError, RecursionError, yaml.YAMLError, InvalidRequest) as error:
        raise InvalidRequest(f"{path}: {error}") from None


def parse(document: Any, directory: Path, variables: Mapping[str, str]) -> tuple[str, Service]:
    """Afterwards the service stands alone: its paths are absolute, and its variables have values."""
    try:
        compose = Compose.model_validate(_interpolated(document, variables))
    except ValidationError as error:
        causes = [
            f"{'.'.join(map(str, item['loc'])) or 'the file'}: "
            + ("dsec does not support this" if item["type"] == "extra_forbidden" else item["msg"])
            for item in error.errors()[:5]
        ]
        raise InvalidRequest("; ".join(causes)) from None
    if len(compose.services) != 1:
        raise InvalidRequest(f"dsec runs exactly one service, and this has {', '.join(compose.services) or 'none'}")
    ((name, service),) = compose.services.items()

    def filled(given: Mapping[str, str | None]) -> dict[str, str | None]:
        values = {key: variables.get(key) if value is None else value for key, value in given.items()}
        return {key: value for key, value in values.items() if value is not None}

    from_files = {key: value for file in service.env_file for key, value in _env_file(directory / file).items()}
    service.environment = filled(from_files | (service.environment or {}))
    if build := service.build:
        build.context, build.args = str((directory / build.context).resolve()), filled(build.args)
    if undefined := service.networks.keys() - compose.networks.keys() - {"default"}:
        raise InvalidRequest(f"services.{name}.networks: {', '.join(sorted(undefined))} is not under `networks`")
    if all((network := compose.networks.get(one)) and network.internal for one in service.networks or ["default"]):
        service.network_mode = "none"
    return name, service


class _Loader(yaml.SafeLoader):
    """Only `null` and merges are special. `VERSION: 3.10` and `ANSWER: no` stay the text that was written."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _env_file(path: Path) -> dict[str, str]:
    with path.open(encoding="utf-8-sig") as file:
        return {name: value for name, value in dotenv.dotenv_values(stream=file).items() if value is not None}


def _interpolated(document: Any, variables: Mapping[str, str]) -> Any:
    left = MAX_VALUES

    def visit(value: Any) -> Any:
        nonlocal left
        if (left := left - 1) < 0:
            raise InvalidRequest(f"a compose file has at most {MAX_VALUES:,} values")
        if isinstance(value, dict):
            return {key: visit(item) for key, item in value.items()}
        if isinstance(value, list):
            return [visit(item) for item in value]
        if isinstance(value, str) and "$" in value:  # as in a Dockerfile, but the only escape is `$$`
            return words.expand(value.replace("$$", "\0$"), variables, "\0", quotes=False)
        return value

    return visit(document)
