import hashlib
import signal
import socket
import time
import urllib.request

import pytest

import dsec
from tests.waiting import eventually


def read_until(chunks, wanted):
    seen = b""
    while wanted not in seen:
        seen += next(chunks).data
    return seen


def test_a_conversation(sb):
    process = sb.spawn("while read line; do echo got $line; done; echo end >&2; exit 4")
    chunks = process.stream()
    for word in ("one", "two"):
        process.write(f"{word}\n")
        assert next(chunks) == ("stdout", f"got {word}\n".encode())
    process.close_stdin()
    assert list(chunks) == [("stderr", b"end\n")]
    r = process.wait()
    assert (r.stdout, r.exit_code, process.exit_code) == ("got one\ngot two\n", 4, 4)
    with pytest.raises(dsec.NotFound, match="closed"):
        process.write("more")


def test_a_slow_reader_loses_nothing(sb):
    process = sb.spawn("seq 5000000", max_output=1024)
    time.sleep(0.3)
    digest = hashlib.md5()
    for chunk in process.stream():
        digest.update(chunk.data)
    assert sb.run("seq 5000000 | md5sum").stdout.startswith(digest.hexdigest())
    assert not process.truncated
    assert process.wait().truncated


def test_signals(sb):
    process = sb.spawn("trap 'echo caught; exit 5' USR1; echo ready; while :; do sleep 0.01; done")
    read_until(process.stream(), b"ready")
    process.signal(signal.SIGUSR1)
    assert (process.wait().stdout, process.wait().exit_code) == ("ready\ncaught\n", 5)
    process = sb.spawn("setsid sleep 300 & echo $! >/p; echo ready; wait")
    read_until(process.stream(), b"ready")
    with pytest.raises(TimeoutError):
        process.wait(timeout=0.1)
    process.kill()
    assert process.wait().status == "signaled"
    eventually(lambda: not sb.run("kill -0 $(cat /p)").ok)


def test_another_client_attaches(sb, cluster):
    process = sb.spawn("echo first; cat")
    again = cluster.client().attach(sb.id).process(process.id)
    again.write("second\n")
    again.close_stdin()
    assert again.wait().stdout == "first\nsecond\n"
    with pytest.raises(dsec.NotFound):
        sb.process("nobody-1")


def test_a_terminal(sb):
    process = sb.spawn(["bash", "--norc"], pty=(30, 100), user="nobody")
    chunks = process.stream()
    process.write("stty size; tty; echo x >/dev/tty; echo d$?one\n")
    assert b"30 100\r\n/dev/pts/0\r\nx\r\n" in read_until(chunks, b"d0one")
    process.resize(40, 120)
    process.write("stty size; (echo a$?sleep; exec sleep 300)\n")
    assert b"40 120" in read_until(chunks, b"a0sleep")
    process.write("\x03")
    read_until(chunks, b"^C")
    process.write("exit 9\n")
    assert process.wait().exit_code == 9
    assert sb.spawn("wc -c", pty=True, stdin="abc").wait().stdout == "abc3\r\n"


def test_forward(sb):
    sb.files.write("/www/big", data := bytes(range(256)) * 20_000)
    server = sb.spawn("python -um http.server -d /www 8000")
    read_until(server.stream(), b"Serving")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with sb.forward(8000) as address:
        for _ in range(3):
            assert direct.open(f"{address.url}/big").read() == data
    with sb.forward(9) as closed, socket.create_connection(closed.address) as peer:
        assert peer.recv(1) == b""


def test_forward_carries_a_half_close(sb):
    code = "import socket as s; l = s.create_server(('', 7)); print('up'); c = l.accept()[0]\n"
    server = sb.spawn(["python", "-uc", code + "c.send(b'%d' % len(c.makefile('rb').read()))"])
    read_until(server.stream(), b"up")
    with socket.create_connection(sb.forward(7)) as peer:
        peer.sendall(bytes(10_000_000))
        peer.shutdown(socket.SHUT_WR)
        assert peer.makefile("rb").read() == b"10000000"


def test_streaming_resumes_a_paused_sandbox(sb):
    chunks = sb.spawn("echo one; sleep 1; echo two").stream()
    assert next(chunks).data == b"one\n"
    sb.pause()
    assert next(chunks).data == b"two\n"
