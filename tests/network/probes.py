"""Programs that tests run in a sandbox."""

_CONNECT = """
import errno, socket, sys
for place in sys.argv[1:]:
    try:
        with socket.create_connection(place.split(":"), timeout=10) as peer:
            peer.sendall(b"open")
            print(peer.recv(4).decode() if place.endswith(":7") else "open")
    except socket.gaierror as error:
        print("unknown" if error.errno == socket.EAI_NONAME else "no-dns")
    except OSError as error:
        print({errno.ECONNREFUSED: "refused", errno.ENETUNREACH: "no-route"}.get(error.errno, repr(error)))
"""
_HOLD = """
import socket
peer = socket.create_connection(("web.test", 7))
while True:
    try:
        peer.sendall(b"open")
        print(peer.recv(4).decode(), flush=True)
    except OSError as error:
        print(type(error).__name__)
        break
    input()
"""


def connect(sandbox, *places):
    result = sandbox.run(["python", "-c", _CONNECT, *places])
    assert result.ok, result.stderr
    return result.stdout.splitlines()


def expect(sandbox, outcomes):
    assert dict(zip(outcomes, connect(sandbox, *outcomes), strict=True)) == outcomes


def refusals(sandbox):
    return [violation.detail for violation in sandbox.violations() if violation.kind == "network"]


class Held:
    """One open connection to web.test."""

    def __init__(self, sandbox):
        self._process = sandbox.spawn(["python", "-c", _HOLD], timeout=60)
        self._chunks = iter(self._process.stream())
        assert self._line() == "open"

    def _line(self):
        line = b""
        while not line.endswith(b"\n"):
            line += next(self._chunks).data
        return line.decode().strip()

    def state(self):
        self._process.write("\n")
        return self._line()
