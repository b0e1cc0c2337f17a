"""A store in an S3 bucket: `s3://BUCKET/PREFIX?endpoint=URL&region=NAME`. Keys come from `AWS_*` variables."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import obstore
from obstore import exceptions, store

from dsec_imagefs.stores import Span
from dsec_schemas.errors import InvalidRequest


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except exceptions.BaseError as error:
        raise OSError(str(error).partition("\n")[0]) from None
    except FileNotFoundError as error:
        if "NoSuchBucket" in str(error):
            raise OSError("its bucket does not exist") from None
        raise FileNotFoundError(str(error).partition("\n")[0]) from None


class S3Store:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        options: dict[str, Any] = dict(parse_qsl(parts.query))
        if not parts.netloc or "@" in parts.netloc or options.keys() - {"endpoint", "region"}:
            raise InvalidRequest(
                "an S3 store is s3://BUCKET/PREFIX?endpoint=URL&region=NAME; keys go in AWS_* variables"
            )
        endpoint = options.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        if endpoint and "AWS_ACCESS_KEY_ID" not in os.environ and "AWS_WEB_IDENTITY_TOKEN_FILE" not in os.environ:
            options["skip_signature"] = True  # rather than ask a cloud's metadata service for another server's keys
        with _as_os_error():
            self._bucket = store.S3Store(
                parts.netloc,
                prefix=parts.path.strip("/") or None,
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": "600s", "read_timeout": "60s"},
                retry_config={"max_retries": 0},  # the caller retries, against its own deadline
                **options,
            )
        self._threads = ThreadPoolExecutor(64, "s3")

    def prepare(self, folder: str) -> None:
        """A folder is only the start of a key."""

    def put(self, key: str, data: bytes) -> None:
        with _as_os_error():
            obstore.put(self._bucket, key, data, use_multipart=False)

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        return list(self._threads.map(self._read, spans) if len(spans) > 1 else map(self._read, spans))

    def sizes(self, folder: str) -> dict[str, int]:
        with _as_os_error():
            return {item["path"]: item["size"] for page in obstore.list(self._bucket, folder) for item in page}

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            obstore.delete(self._bucket, key)

    def _read(self, span: Span) -> bytes:
        with _as_os_error():
            try:
                return bytes(obstore.get_range(self._bucket, span.key, start=span.offset, length=span.length))
            except exceptions.GenericError as error:
                if "416 Range Not Satisfiable" in str(error):
                    return b""
                raise
