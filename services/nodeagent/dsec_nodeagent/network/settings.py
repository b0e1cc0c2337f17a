"""What the operator decides: the named services, and which closed addresses a rule may reach."""

from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, PlainValidator, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from dsec_schemas.errors import InfrastructureError
from dsec_schemas.fields import Environment
from dsec_schemas.network import Addresses, Domain, destination
from dsec_schemas.wire import Model


def _destination(text: Any) -> Domain | Addresses:
    return destination(str(text))


Destination = Annotated[Domain | Addresses, PlainValidator(_destination)]


class NamedService(Model):
    hosts: list[Destination] = []
    env: Environment = {}
    """For commands in a sandbox that may reach it."""


def _web(*names: str) -> NamedService:
    return NamedService.model_validate({"hosts": [f"{name}:{port}" for name in names for port in (80, 443)]})


BUILT_IN = {
    "pypi": _web("pypi.org", "*.pypi.org", "pypi.python.org", "files.pythonhosted.org", "*.pythonhosted.org"),
    "npm": _web("registry.npmjs.org", "registry.yarnpkg.com"),
    "apt": _web(
        *("deb.debian.org", "*.deb.debian.org", "security.debian.org", "archive.debian.org"),
        *("archive.ubuntu.com", "*.archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com"),
    ),
}


class NetworkSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DSEC_")

    url: str = ""
    """The bus."""
    network_services: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]{0,62}$")], NamedService] = {}
    """Beside the built-in ones, or in their place."""
    network_open: list[Destination] = []
    """Reachable although not public, for a sandbox whose rules name them."""
    network_closed: list[Destination] = []
    """Public, yet closed like private addresses."""
    pypi_index: str = Field("https://pypi.org/simple/", pattern=r"^https?://[^/]")
    """What the mirror reads."""

    @classmethod
    def load(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:  # without the value, which may hold a password
            first = error.errors()[0]
            cause = f"DSEC_{str(first['loc'][0]).upper() if first['loc'] else 'PYPI_INDEX'}: {first['msg']}"
        except SettingsError as error:
            cause = f"{error}; it takes JSON"
        raise InfrastructureError(f"the node's network settings are wrong: {cause}")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.pypi_hosts  # noqa: B018  # it raises if the index's host is not one that a rule could name
        return self

    @property
    def services(self) -> dict[str, NamedService]:
        return BUILT_IN | self.network_services

    @property
    def pypi_hosts(self) -> list[Domain | Addresses]:
        """Every way around the mirror that is known."""
        index = urlsplit(self.pypi_index)
        hosts = [*BUILT_IN["pypi"].hosts, *self.services["pypi"].hosts]
        return [*hosts, destination(f"{index.hostname}:{index.port or (443 if index.scheme == 'https' else 80)}")]
