"""The upstream package index, by the simple repository API. Everything here blocks."""

import contextlib
import ssl
import threading
import time
from dataclasses import dataclass
from datetime import datetime
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import orjson
import requests
from requests.adapters import HTTPAdapter

from dsec_schemas.network import Hiding, moment

TIMEOUT = 30
KEPT_FOR, MAX_FILES_KEPT = 60.0, 100_000
_JSON = "application/vnd.pypi.simple.v1+json"


@dataclass(frozen=True, slots=True)
class File:
    name: str
    url: str
    hash: str
    """Such as `sha256=...`, or empty."""
    uploaded: datetime | None
    requires_python: str | None
    yanked: str | None
    metadata: str | None

    def shown(self, hiding: Hiding) -> bool:
        """A file without a date may be a late one."""
        return not hiding.before or bool(self.uploaded and self.uploaded < hiding.before)


def _date(text: str | None) -> datetime | None:
    with contextlib.suppress(ValueError):
        return moment(text or "")
    return None


def _hash(hashes: Any) -> str:
    return f"sha256={hashes['sha256']}" if isinstance(hashes, dict) and "sha256" in hashes else ""


def _from_json(item: dict[str, Any], base: str) -> File:
    yanked, metadata = item.get("yanked"), item.get("core-metadata")
    return File(
        item["filename"],
        urljoin(base, item["url"]),
        _hash(item.get("hashes")),
        _date(item.get("upload-time")),
        item.get("requires-python"),
        "" if yanked is True else yanked or None,
        (_hash(metadata) or "true") if metadata else None,
    )


class _Page(HTMLParser):
    def __init__(self, base: str) -> None:
        super().__init__()
        self._base = base
        self.files: list[File] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = {name.removeprefix("data-"): value or "" for name, value in attrs}
        if tag == "a" and "href" in found:
            url, digest = urldefrag(urljoin(self._base, found["href"]))
            name, uploaded = unquote(urlsplit(url).path.rpartition("/")[2]), _date(found.get("upload-time"))
            marks = map(found.get, ("requires-python", "yanked", "core-metadata"))
            self.files.append(File(name, url, digest, uploaded, *marks))


class Index:
    """Raises `OSError` if the upstream fails."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._session = requests.Session()
        self._session.verify = ssl.get_default_verify_paths().cafile or True
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=128, max_retries=2))
        self._kept: dict[str, tuple[float, list[File]]] = {}
        self._lock = threading.Lock()

    def files(self, package: str) -> list[File]:
        """Empty if there is no such package."""
        if (kept := self._kept.get(package)) and time.monotonic() < kept[0]:
            return kept[1]
        if files := self._read(package):
            with self._lock:
                self._kept.pop(package, None)
                self._kept[package] = time.monotonic() + KEPT_FOR, files
                excess = sum(len(files) for _, files in self._kept.values()) - MAX_FILES_KEPT
                while excess > 0:
                    excess -= len(self._kept.pop(next(iter(self._kept)))[1])
        return files

    def _read(self, package: str) -> list[File]:
        accept = {"Accept": f"{_JSON}, text/html;q=0.1"}
        response = self._session.get(f"{self._url}/{package}/", headers=accept, timeout=TIMEOUT)
        if response.status_code == 404:
            return []
        response.raise_for_status()
        try:
            if response.headers.get("Content-Type", "").startswith(_JSON):
                return [_from_json(item, response.url) for item in orjson.loads(response.content)["files"]]
            (page := _Page(response.url)).feed(response.content.decode())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise OSError(f"the page of {package} cannot be read: {error!r}") from None
        return page.files

    def open(self, url: str, method: str) -> requests.Response:
        headers = {"Accept-Encoding": "identity"}
        return self._session.request(method, url, headers=headers, stream=True, timeout=TIMEOUT)
