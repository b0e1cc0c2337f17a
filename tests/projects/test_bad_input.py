"""What one project sends by mistake does not hold up another."""

import json
import socket
from urllib.parse import urlsplit

from dsec_schemas import subjects


def frame(subject, reply=b"", header=b"", body=b""):
    sizes = b"%d %d" % (len(header), len(header + body)) if header else b"%d" % len(body)
    return b"%b %b %b %b\r\n%b\r\n" % (b"HPUB" if header else b"PUB", subject, reply, sizes, header + body)


def test_a_garbled_subject_or_header_holds_up_no_service(start_cluster):
    cluster = start_cluster()
    root = cluster.client()
    root.projects.create("lab")
    token = root.tokens.create("run", project="lab")
    scope, sb = subjects.scope("lab", "run"), cluster.client(token.token).create()
    inbox = f"{subjects.inbox(scope, token.id)}.x".encode()
    served = [
        subjects.create(scope, f"{token.id}.x"),
        subjects.lifecycle(scope, "list"),
        subjects.images(scope, "list"),
        subjects.rollouts(scope, "find"),
        subjects.sandbox(scope, sb.id, "usage"),
        subjects.projects(scope, token.id, "list"),
    ]
    odd_text = ["é".encode("latin-1"), b"\fx", b"\vx"]
    odd_headers = [b"x", b"NATS/1.0 \xe9\xe9\xe9\r\n\r\n", b"NATS/1.0 100 Idle Heartbeat\r\n\r\n"]
    address = urlsplit(cluster.url)
    with socket.create_connection((address.hostname, address.port), 20) as plain, plain.makefile("rb") as lines:
        plain.sendall(b"CONNECT %b\r\n" % json.dumps({"jwt": token.token, "headers": True, "verbose": False}).encode())
        for subject in map(str.encode, served):
            for text in odd_text:
                plain.sendall(frame(subject, inbox + text))
                if b".images." not in subject:  # a run token has only the verbs that exist
                    plain.sendall(frame(subject + text, inbox))
            for header in odd_headers:
                plain.sendall(frame(subject, inbox, header))
        for body in (b'{"image": "python", "memory": 1%b}' % (b"0" * 40), b'{"\\ud800": 1}', b"[" * 100_000):
            plain.sendall(frame(subjects.create(scope).encode(), body=body))
        plain.sendall(b"PING\r\n")
        while not (line := lines.readline()).startswith(b"PONG"):
            assert line.startswith((b"INFO", b"PING"))

    assert root.create(timeout=10).run("true").ok and sb.run("true").ok
    assert root.images.list() and root.projects.get("lab").used.sandboxes == 1
    answered = [event for event in cluster.client(token.token).events() if event["type"] in ("admitted", "rejected")]
    assert len(answered) == 1 + 2 * len(odd_text) + len(odd_headers) + 3
    logs = "".join(path.read_text() for path in (cluster.home / "logs").rglob("*.log"))
    assert "connected again" not in logs and "Traceback" not in logs
