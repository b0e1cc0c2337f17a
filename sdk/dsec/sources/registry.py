"""Pulling from a registry: logins and tokens, retries, rate limits, and downloads that go on where they broke."""

import base64
import contextlib
import functools
import ipaddress
import os
import random
import re
import ssl
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
import urllib3
from pydantic import BaseModel
from requests.adapters import HTTPAdapter

from dsec.image_layers import in_thread, read_ahead
from dsec.sources import Source, credentials, oci
from dsec.sources.names import HUB, DockerName
from dsec_schemas.errors import InfrastructureError, InvalidRequest, NotFound, PermissionDenied, QuotaExceeded
from dsec_schemas.wire import CHUNK

T = TypeVar("T")

INSECURE = "DSEC_INSECURE_REGISTRIES"
ATTEMPTS, FIRST_PAUSE = 6, 0.2
RATE_LIMIT_PATIENCE = 300
_TIMEOUTS = (10, 30)
"""Seconds to connect, and of silence."""
_DOCKER_TYPES = [f"application/vnd.docker.distribution.manifest.{kind}+json" for kind in ("list.v2", "v2")]
_ACCEPT = {"Accept": ", ".join([oci.INDEX, oci.MANIFEST, *_DOCKER_TYPES])}


class Passing(InfrastructureError):
    """A failure that may not happen again."""


class RateLimited(QuotaExceeded):
    pause: float | None = None
    """What the registry asked for."""


def _is_local(url: str) -> bool:
    with contextlib.suppress(ValueError):
        name = urlsplit(url).hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False


def allows_http(host: str) -> bool:
    """As in Docker: a registry on this machine, or one that the user has listed."""
    return _is_local(f"//{host}") or host in os.environ.get(INSECURE, "").lower().replace(",", " ").split()


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    backoff = min(FIRST_PAUSE * 2.0 ** (state.attempt_number - 1), 30) * random.uniform(0.5, 1.5)
    return max(error.pause or 0, backoff) if isinstance(error, RateLimited) else backoff


def _enough(state: tenacity.RetryCallState) -> bool:
    if state.outcome and isinstance(state.outcome.exception(), RateLimited):
        return state.idle_for + state.upcoming_sleep > RATE_LIMIT_PATIENCE
    return state.attempt_number >= ATTEMPTS


async def _patiently(call: Callable[[], T]) -> T:
    """Each attempt runs in a thread, and the pauses do not, so they can be cancelled."""

    async def attempt() -> T:
        return await in_thread(call)

    retry = tenacity.retry_if_exception_type((Passing, RateLimited))
    return await tenacity.AsyncRetrying(retry=retry, wait=_pause, stop=_enough, reraise=True)(attempt)


class _Transport(HTTPAdapter):
    """Also trusts the system's authorities and those in certs.d, and takes no proxy to reach this machine."""

    def __init__(self, host: str) -> None:
        self._host = host
        super().__init__()

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        authorities, own = credentials.certificates(self._host)
        try:
            for path in authorities:
                context.load_verify_locations(path)
            for path in own:
                context.load_cert_chain(path, path.with_suffix(".key"))
        except OSError as error:
            raise InvalidRequest(f"cannot use the certificate {path}: {error}") from None
        return context

    def send(self, request: Any, *args: Any, **options: Any) -> requests.Response:
        if _is_local(request.url):
            options["proxies"] = {}
        return super().send(request, *args, **options)

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {**pool, "ssl_context": self._context} if host["scheme"] == "https" else pool


@contextlib.contextmanager
def _network(host: str) -> Generator[None, None, None]:
    try:
        yield
    except requests.exceptions.SSLError as error:
        if "EOF" in str(error):
            raise Passing(f"{host} closed the connection") from None
        hint = f"put its authority in ~/.docker/certs.d/{host}/ca.crt, or for plain HTTP list it in {INSECURE}"
        raise InvalidRequest(f"no secure connection to {host} ({_root_cause(error)}); {hint}") from error
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise Passing(f"cannot reach {host}: {_root_cause(error)}") from None


def _root_cause(error: BaseException) -> str:
    """The outer messages hold the URL, which after a redirect is a signed one."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error)[:300] or type(error).__name__


def _body(response: requests.Response) -> bytes:
    with response:
        data = response.raw.read(oci.MAX_DOCUMENT + 1, decode_content=True)
    if len(data) > oci.MAX_DOCUMENT:
        raise InvalidRequest(f"the registry sent a document of more than {oci.MAX_DOCUMENT:,} bytes")
    return data


class _Token(BaseModel):
    token: str = ""
    access_token: str = ""


class Repository:
    def __init__(self, name: DockerName) -> None:
        self._name = name
        self._host = f"registry-1.{HUB}" if name.host == HUB else name.host
        self._scheme = ""
        """That of the first answer."""
        self._authorization = ""
        self.session = requests.Session()
        self.session.headers.update({"User-Agent": "dsec", "Accept-Encoding": "identity"})
        for prefix in ("https://", "http://"):
            self.session.mount(prefix, _Transport(name.host))

    async def top(self) -> oci.Manifest:
        data = await self._fetch(f"manifests/{self._name.digest or self._name.tag}")
        return oci.parse(oci.Manifest, oci.verified(data, self._name.digest or oci.digest_of(data)), "the manifest")

    async def document(self, descriptor: oci.Descriptor, *, manifest: bool) -> bytes:
        return await self._fetch(f"{'manifests' if manifest else 'blobs'}/{descriptor.digest}")

    async def blob(self, descriptor: oci.Descriptor) -> AsyncGenerator[bytes, None]:
        def begin() -> tuple[bytes, Generator[bytes, None, None]]:
            pieces = self._pieces(descriptor, offset)
            return next(pieces), pieces

        offset = 0
        while offset < descriptor.size:  # each round gains at least a piece, or raises
            first, pieces = await _patiently(begin)
            offset += len(first)
            yield first
            with contextlib.suppress(Passing):
                async with contextlib.aclosing(read_ahead(pieces)) as rest:
                    async for piece in rest:
                        offset += len(piece)
                        yield piece

    def _pieces(self, descriptor: oci.Descriptor, offset: int) -> Generator[bytes, None, None]:
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        with _network(self._host), self._get(f"blobs/{descriptor.digest}", headers) as response:
            position = offset if response.status_code == 206 else 0
            while position < descriptor.size:
                end = offset if position < offset else descriptor.size
                if not (piece := response.raw.read(min(CHUNK, end - position))):
                    raise Passing(f"{self._host} sent only {position:,} of a layer's {descriptor.size:,} bytes")
                position += len(piece)
                if position > offset:
                    yield piece

    async def _fetch(self, path: str) -> bytes:
        def fetch() -> bytes:
            with _network(self._host):
                return _body(self._get(path, _ACCEPT))

        return await _patiently(fetch)

    def _get(self, path: str, headers: dict[str, str]) -> requests.Response:
        def send(scheme: str) -> requests.Response:
            url = f"{scheme}://{self._host}/v2/{self._name.repository}/{path}"
            answer = self._send("GET", url, self._authorization, headers=headers)
            self._scheme = scheme
            return answer

        try:
            response = send(self._scheme or "https")
        except requests.ConnectionError as error:
            if self._scheme or "CERTIFICATE" in str(error) or not allows_http(self._host):
                raise
            response = send("http")
        # A challenge from wherever a redirect led is never answered with this registry's login.
        if response.status_code == 401 and not response.history:
            response.close()
            self._authorization = self._answer(response.headers.get("WWW-Authenticate", ""))
            response = send(self._scheme)
        return self._checked(response)

    def _send(self, method: str, url: str, authorization: str, **options: Any) -> requests.Response:
        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            """As `auth`, it keeps ~/.netrc out, and requests drops it on a redirect to another host."""
            request.headers.update({"Authorization": authorization} if authorization else {})
            return request

        return self.session.request(method, url, auth=authorize, stream=True, timeout=_TIMEOUTS, **options)

    @functools.cached_property
    def _login(self) -> credentials.Login:
        return credentials.find_login(self._name.host)

    def _answer(self, challenge: str) -> str:
        """The value of `Authorization` that meets a challenge."""
        login = self._login
        basic = f"Basic {base64.b64encode(f'{login.user}:{login.password}'.encode()).decode()}" if login.user else ""
        scheme, _, rest = challenge.partition(" ")
        if scheme.lower() != "bearer":
            return basic
        items = (item.partition("=") for item in urllib.request.parse_http_list(rest))
        given = {name.strip().lower(): value.strip().strip('"') for name, _, value in items}
        realm = given.get("realm", "")
        if not (realm.startswith("https://") or (realm.startswith("http://") and allows_http(self._host))):
            raise InvalidRequest(f"{self._host} hands out its tokens at {realm[:200]!r}, which is not secure")
        query = {"service": given.get("service", ""), "scope": f"repository:{self._name.repository}:pull"}
        if login.refresh_token:
            form = {"grant_type": "refresh_token", "refresh_token": login.refresh_token, "client_id": "dsec"}
            response = self._send("POST", realm, "", data=query | form, allow_redirects=False)
        else:
            response = self._send("GET", realm, basic, params=query)
        answer = oci.parse(_Token, _body(self._checked(response)), f"the token from {self._host}")
        if not re.fullmatch(r"[!-~]+", token := answer.token or answer.access_token):
            raise PermissionDenied(f"{self._host} gave no usable token")
        return f"Bearer {token}"

    def _checked(self, response: requests.Response) -> requests.Response:
        if (status := response.status_code) in (200, 206):
            return response
        with response:
            said = re.search(rb'"message"\s*:\s*"([ !#-~]{1,300})"', response.raw.read(4096, decode_content=True))
        cause = f"{self._host} answered {status} ({said[1].decode() if said else response.reason})"
        if status in (401, 403):
            login = self._login
            remedy = f"check the name, or log in with `docker login {self._name.host}`"
            who = "it refuses the login" if login.user or login.refresh_token else login.problem or "there is no login"
            raise PermissionDenied(f"{cause}: {who}; {remedy}")
        if status == 429:
            error = RateLimited(f"{cause}: its rate limit is reached; log in for a higher one, or try later")
            with contextlib.suppress(urllib3.exceptions.InvalidHeader):
                error.pause = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", ""))
            raise error
        raise (NotFound if status == 404 else Passing if status >= 500 or status == 408 else InvalidRequest)(cause)


@contextlib.asynccontextmanager
async def open_registry(reference: str, platform: oci.Platform) -> AsyncIterator[Source]:
    repository = Repository(DockerName.parse(reference))
    with repository.session:
        yield await oci.read_image(repository, await repository.top(), platform)
