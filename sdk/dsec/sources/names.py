"""An image's name as Docker spells it: `[host[:port]/]repository[:tag][@digest]`."""

import re
from typing import NamedTuple, Self

from dsec_schemas.errors import InvalidRequest

HUB = "docker.io"

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = re.compile(r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?")
_REST = re.compile(rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?", re.ASCII)


class DockerName(NamedTuple):
    host: str
    repository: str
    tag: str
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        host, slash, rest = text.partition("/")
        if not (slash and ("." in host or ":" in host or host == "localhost")):
            host, rest = HUB, text
        if len(text) > 500 or not (_HOST.fullmatch(host) and (match := _REST.fullmatch(rest))):
            raise InvalidRequest(
                f"{text[:200]!r} is not a Docker name: write [host/]repository[:tag][@sha256:...], "
                "with the repository in lower case"
            )
        host = HUB if host.lower() in (f"index.{HUB}", f"registry-1.{HUB}") else host.lower()
        repository = f"library/{match[1]}" if host == HUB and "/" not in match[1] else match[1]
        return cls(host, repository, match[2] or "latest", match[3])

    def __str__(self) -> str:
        return f"{self.host}/{self.repository}{f'@{self.digest}' if self.digest else f':{self.tag}'}"
