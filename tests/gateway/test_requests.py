"""Tokens, limits and bad requests."""

import asyncio
import gzip
import socket
import struct
from types import SimpleNamespace

import e2b
import pytest
from e2b import Sandbox
from hypothesis import given, settings, strategies as st

from dsec_gateway import bodies
from dsec_gateway.e2b.messages import Page
from dsec_gateway.e2b.rules import Network, rules
from dsec_gateway.errors import Refusal
from dsec_schemas.fields import MIB, new_id
from dsec_schemas.gateway import api_key
from tests.waiting import eventually

START, STAT = "/process.Process/Start", "/filesystem.Filesystem/Stat"
JSON, STREAM = "application/json", "application/connect+json"
FORM = "multipart/form-data; boundary=b"


@pytest.mark.parametrize("key", ["", "e2b_00", api_key("a.b.c")])
def test_every_call_needs_a_token(http, key):
    for path in ("/v2/sandboxes", "/run_code", "/v3/templates", "/files", START, STAT):
        assert http.post(path, headers={"X-API-Key": key}, json={}).status_code == 401, path


def test_a_token_reaches_its_own_project_until_it_is_revoked(client, http, sandbox):
    project = client.projects.create(f"e2b-{new_id()}", sandboxes=1)
    token = client.tokens.create("run", project=project.name)
    key = api_key(token.token)
    with pytest.raises(e2b.NotFoundException):
        Sandbox.connect(sandbox.sandbox_id, api_key=key)
    theirs = {"X-Access-Token": key, "E2b-Sandbox-Id": sandbox.sandbox_id}
    assert http.get("/files", params={"path": "/etc/passwd"}, headers=theirs).status_code == 502
    with Sandbox.create(api_key=key) as own:
        assert own.commands.run("whoami").stdout == "user\n"
        assert [info.sandbox_id for info in Sandbox.list(api_key=key).next_items()] == [own.sandbox_id]
        with pytest.raises(e2b.RateLimitException, match="quota"):
            Sandbox.create(api_key=key)
    assert http.post("/v3/templates", headers={"X-API-Key": key}, json={"name": "t"}).status_code == 403
    client.tokens.revoke(token.id)
    eventually(lambda: http.get("/v2/sandboxes", headers={"X-API-Key": key}).status_code == 401)


def test_malformed_and_oversized_requests(http, sandbox):
    cases = [
        ("/v2/sandboxes", JSON, b'{"timeout": -1}', 400, "timeout"),
        ("/v2/sandboxes", JSON, b'{"envVars": {"A=": ""}}', 400, "'='"),
        ("/v2/sandboxes", JSON, b'{"templateID": "missing"}', 404, "missing"),
        ("/v2/sandboxes", JSON, b" " * (MIB + 1), 413, "at most"),
        ("/sandboxes/a.b/timeout", JSON, b"{}", 404, "id"),
        ("/v3/templates", JSON, b'{"name": "a b"}', 400, "name"),
        ("/nowhere", JSON, b"", 404, "/nowhere"),
        (STAT, JSON, b"[", 400, "JSON"),
        (STAT, JSON, b'{"path": "\\u0000"}', 400, "NUL"),
        (STAT, "application/proto", b"", 415, JSON),
        (START, STREAM, b"", 400, "no message"),
        (START, STREAM, b"\0\0\0\0\x09{", 400, "middle"),
        (START, STREAM, b"\0\0\0\0\x02{}", 400, "process"),
        (START, STREAM, struct.pack(">BI", 0, 2**31), 413, "at most"),
        ("/files", "application/octet-stream", b"", 400, "path"),
        ("/files?path=a", "text/plain", b"", 415, "octet-stream"),
        ("/files?path=a", "multipart/form-data", b"", 400, "boundary"),
        ("/files?path=a", FORM, b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\ncut', 400, "multipart"),
    ]
    for path, kind, body, status, cause in cases:
        answer = http.post(path, content=body, headers={"Content-Type": kind, "E2b-Sandbox-Id": sandbox.sandbox_id})
        assert answer.status_code == status and cause in answer.json()["message"], (path, body[:40], answer.text)
    for body, status in ((gzip.compress(b" " * 2 * MIB), 413), (b"not gzip", 400)):
        answer = http.post("/v2/sandboxes", content=body, headers={"Content-Encoding": "gzip"})
        assert answer.status_code == status
    assert answer.headers["Connection"] == "close"
    assert http.get("/v2/sandboxes?limit=0").status_code == 400
    for edge in ("0001-01-01T00:00:00", "0001-01-01T00:00:00+10:00", "9999-12-31T23:59:59"):
        assert http.get("/v2/sandboxes", params={"startedAfter": edge}).status_code == 200


def test_no_token_reaches_the_log_or_an_error(cluster, http):
    key = http.headers["X-API-Key"]
    assert http.get(f"/t/{key}/run_code").json()["message"] == "dsec's gateway has no GET /t/TOKEN/run_code"
    for head in (f"POST /t/{key}/run_code?image=a b HTTP/1.1", f"GET / HTTP/1.1\r\nX-API-Key: {key}\x01"):
        with socket.create_connection((http.base_url.host, http.base_url.port), timeout=30) as peer:
            peer.sendall(f"{head}\r\nHost: a\r\n\r\n".encode())
            assert peer.recv(100).split()[1] == b"400"

    def logged():
        return "".join(path.read_text() for path in (cluster.home / "logs").glob("*gateway*"))

    eventually(lambda: logged().count("not valid HTTP") >= 2)
    assert key[:40] not in logged()


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(2, 12), st.booleans(), st.booleans()), max_size=12))
def test_bodies_in_use_stay_within_their_allowance(callers):
    """The requests are stand-ins. Some state no length, some are too long, and some callers leave."""
    held = []

    async def ask(allowance, size, stated):
        pieces = asyncio.Queue()
        for piece in (b"{}".ljust(size), b""):
            pieces.put_nowait(piece)
        content = SimpleNamespace(readany=pieces.get)
        request = SimpleNamespace(headers={}, content_length=size if stated else None, content=content)
        async with allowance.parse(request, bodies.Body, 10):
            held.append(size)
            try:
                await asyncio.sleep(0)
                return sum(held)
            finally:
                held.remove(size)

    async def main():
        allowance = bodies.Allowance(20)
        tasks = [asyncio.create_task(ask(allowance, size, stated)) for size, stated, _ in callers]
        await asyncio.sleep(0)
        for task, (_, _, leaves) in zip(tasks, callers, strict=True):
            if leaves:
                task.cancel()
        ends = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 10)
        for end, (size, _, leaves) in zip(ends, callers, strict=True):
            assert leaves or (end.status == 413 if size > 10 else end <= 20)
        assert max(await asyncio.gather(ask(allowance, 10, True), ask(allowance, 10, True))) == 20

    asyncio.run(main())


@pytest.mark.parametrize(
    ("fields", "default", "expected"),
    [
        ({}, [], []),
        ({}, ["pypi"], ["pypi"]),
        ({"allow_internet_access": True}, [], ["public"]),
        ({"allow_internet_access": False}, ["public"], []),
        ({"allow_out": ["a.invalid"], "deny_out": ["0.0.0.0/0"]}, ["public"], ["a.invalid"]),
        ({"allow_out": ["0.0.0.0/0", "::/0"]}, [], ["public"]),
        ({"deny_out": ["192.0.2.1"]}, [], []),
        ({"deny_out": ["192.0.2.1"]}, ["public"], None),
        ({"egress_proxy": {"address": "a.invalid"}}, [], None),
    ],
)
def test_network_settings_never_allow_more_than_was_asked(fields, default, expected):
    if expected is None:
        with pytest.raises(Refusal, match="dsec has no"):
            rules(Network(**fields), default)
    else:
        assert rules(Network(**fields), default) == expected


@settings(derandomize=True, database=None)
@given(st.sets(st.text("abc", min_size=1)), st.integers(1, 4), st.booleans())
def test_pages_hold_each_item_once_though_earlier_ones_vanish(keys, limit, reverse):
    left, seen, headers = {key: key for key in keys}, [], {"X-Next-Token": None}
    while headers:
        page, headers = Page(limit=limit, next_token=headers["X-Next-Token"]).of(left, reverse=reverse)
        seen += [left.pop(key) for key in page]
    assert seen == sorted(keys, reverse=reverse)
