"""Network rules, as users write them. A sandbox reaches what any of its rules allows, and nothing else."""

import contextlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import IPv4Network
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

MAX_RULES, MAX_RULE = 512, 300
PUBLIC, PYPI = "public", "pypi"
BACKENDS = ("container", "microvm", "vm")

_SERVICE = re.compile(r"[a-z][a-z0-9_-]{0,62}")
_DOMAIN = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}")
_PACKAGE = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?")
_FORMS = "write a service (pypi), a domain (example.com, *.example.com:443), an IPv4 address or range, or public"


@dataclass(frozen=True)
class Service:
    """`public`, or a name that the operator has defined."""

    name: str


@dataclass(frozen=True)
class Domain:
    name: str
    """With `*.` in front, every name below."""
    port: int | None = None

    def covers(self, name: str) -> bool:
        return name.endswith(self.name[1:]) if self.name.startswith("*") else name == self.name


@dataclass(frozen=True)
class Addresses:
    range: IPv4Network
    port: int | None = None


@dataclass(frozen=True)
class Hiding:
    """PyPI, without these packages and without the files that were uploaded from this moment on."""

    packages: frozenset[str] = frozenset()
    before: datetime | None = None


Rule = Service | Domain | Addresses | Hiding


def package_name(text: str) -> str:
    """The spelling that an index uses."""
    return re.sub(r"[-_.]+", "-", text).lower()


def moment(text: str) -> datetime:
    """From ISO 8601. Without a zone it is UTC."""
    parsed = datetime.fromisoformat(text.upper())
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def _hiding(text: str) -> Hiding:
    option, _, value = (part.strip() for part in text.partition("="))
    names = [name.strip() for name in value.split(",")]
    if option == "hide" and all(map(_PACKAGE.fullmatch, names)):
        return Hiding(packages=frozenset(map(package_name, names)))
    if option == "before":
        with contextlib.suppress(ValueError):
            return Hiding(before=moment(value))
    raise ValueError("write pypi:hide=NAME,NAME or pypi:before=YYYY-MM-DD")


def destination(text: str) -> Domain | Addresses:
    if "://" in text:
        raise ValueError("a rule names a host and a port, not a URL")
    if text.count(":") > 1:
        raise ValueError("a rule cannot name an IPv6 address; allow the host by its domain")
    host, has_port, digits = text.strip().lower().partition(":")
    if has_port and not (digits.isascii() and digits.isdigit() and 0 < int(digits) < 65536):
        raise ValueError("a port is a number from 1 to 65535")
    port = int(digits) if has_port else None
    if re.fullmatch(r"[0-9./]+", host):
        return Addresses(IPv4Network(host), port)
    if not host.isascii():
        raise ValueError("write an international domain in its xn-- form")
    if not _DOMAIN.fullmatch(host := host.removesuffix(".")):
        raise ValueError(_FORMS)
    return Domain(host, port)


def parse(text: str) -> Rule:
    """Raises `ValueError`."""
    text = text.strip().lower()
    if text.startswith(f"{PYPI}:"):
        return _hiding(text.partition(":")[2])
    return Service(text) if _SERVICE.fullmatch(text) else destination(text)


def unsupported(backend: str) -> str:
    return f'backend="{backend}" takes no network rules: it reaches only its own loopback'


def _checked(text: str) -> str:
    parse(text)
    return text.strip().lower()


def _not_text(rules: Any) -> Any:
    if isinstance(rules, str):
        raise ValueError("give a list of rules, even for one")
    return rules


Rules = Annotated[
    list[Annotated[str, Field(max_length=MAX_RULE), AfterValidator(_checked)]],
    Field(max_length=MAX_RULES),
    BeforeValidator(_not_text),
]
