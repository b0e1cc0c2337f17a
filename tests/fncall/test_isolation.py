"""A call sees nothing of another. Each test has a pool of its own, so one lane serves its calls while it may."""

import time

import pytest

import dsec
from tests import host
from tests.waiting import eventually

LOOK = """
import builtins, json, os, resource, socket, sys
def describe(path):
    info = os.stat(path)
    return info.st_mode, info.st_uid, info.st_mtime < 1e6, os.listxattr(path), os.path.isdir(path) and os.listdir(path)
def look():
    paths = "/ /tmp /call /dev /dev/shm /dev/null /dev/pts/ptmx /etc/passwd /proc/self/exe /proc/self/net/dev"
    return {
        "files": [describe(path) for path in paths.split()],
        "passwd": open("/etc/passwd").read(),
        "processes": sum(name.isdigit() for name in os.listdir("/proc")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "network": [open(f"/proc/net/{name}").read() for name in ("dev", "tcp", "unix", "snmp")],
        "ipc": open("/proc/sysvipc/shm").read(),
        "python": (json.dumps(1), hasattr(builtins, "mark"), "sqlite3" in sys.modules, sorted(os.environ)),
        "process": (os.getcwd(), os.umask(0), os.nice(0), resource.getrlimit(resource.RLIMIT_NOFILE)),
    }
"""

CHANGES = {
    "files": "open('/tmp/x', 'w').close(); open('x', 'w').close(); open('/etc/passwd', 'a').write('x')",
    "a removed file": "os.remove('/etc/passwd')",
    "shared memory": "open('/dev/shm/x', 'w').close()",
    "the root's mode": "os.chmod('/', 0o700)",
    "the root's time": "os.utime('/', (1, 1))",
    "modules": "import builtins, json, sqlite3; json.dumps = repr; builtins.mark = 1; os.environ['MARK'] = '1'",
    "the process": "import resource; os.umask(7); os.nice(5); resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))",
    "a daemon": "import subprocess; subprocess.Popen(['sleep', '60'], start_new_session=True)",
    "a connection": "import socket as s; a = s.create_server(('127.0.0.1', 80)); s.create_connection(a.getsockname())",
}

REFUSED = [
    "os.chmod('/proc/self/exe', 0o700)",
    "os.chmod('/dev/null', 0o600)",
    "os.chmod('/proc/self/net/dev', 0o400)",
    "open('/dev/x', 'w')",
    "os.kill(os.getppid(), 0)",
    "os.setpriority(os.PRIO_PROCESS, os.getppid(), 5)",
    "import resource; resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (5, 5))",
    "open(f'/proc/{os.getppid()}/mem', 'rb')",
    "os.setuid(524286)",
    "os.chroot('/tmp')",
    "import ctypes\nif ctypes.CDLL(None).shmget(0, 4096, 0o1600) < 0: raise OSError",
]


@pytest.fixture
def call(client, request):
    def call(code, **options):
        result = client.call(code, env={"POOL": request.node.name}, **options)
        time.sleep(0.05)  # a call that comes before its lane is ready again gets a new one, which proves nothing
        return result

    return call


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_left_of_an_earlier_call(call, change):
    before = call(LOOK, function="look")
    assert before.completed and before.value["processes"] == 1, before.stderr
    assert call(f"import os\n{CHANGES[change]}").completed
    assert call(LOOK, function="look").value == before.value


def test_what_later_calls_share_cannot_be_changed(call):
    for attempt in REFUSED:
        lines = "".join(f"    {line}\n" for line in attempt.splitlines())
        assert call(f"import os\ntry:\n{lines}except OSError:\n    print('refused')").stdout == "refused\n", attempt


def test_lanes_are_used_again_and_each_call_has_its_own_seed(call):
    code = "import random, socket; open('x', 'x'); print(socket.gethostname(), random.random())"
    lanes, numbers = zip(*(call(code).stdout.split() for _ in range(12)), strict=True)
    assert len(set(lanes)) < 6 and len(set(numbers)) == 12


@pytest.mark.parametrize("module", ["numpy.random", "torch", "sympy.core.random"])
def test_a_preloaded_generator_is_seeded_anew(client, call, tmp_path, module):
    """The module is a stand-in with the library's `seed`."""
    (path := tmp_path / f"{module.replace('.', '/')}.py").parent.mkdir(parents=True, exist_ok=True)
    path.write_text("from random import Random; rng = Random(); seed = rng.seed")
    client.images.add(tmp_path, "fncall-seeds", at="/usr/lib/python3/dist-packages")
    code = f"from {module} import rng; print(rng.random())"
    assert len({float(call(code, layers=["fncall-seeds"], preload=[module]).stdout) for _ in range(3)}) == 3


def test_no_data_of_an_earlier_call_is_in_memory(call):
    search = """
import re
found = False
with open("/proc/self/mem", "rb", 0) as memory:
    for start, end in re.findall(r"(?m)^(\\w+)-(\\w+) rw", open("/proc/self/maps").read()):
        memory.seek(int(start, 16))
        found |= bool(re.search(rb"secret-\\d{6}", memory.read(int(end, 16) - int(start, 16))))
print(found)
"""
    secret = "secret-123456"
    assert (
        call(f"# {secret}\n{search}\ndef f(a): return a", function="f", args=[secret], stdin=secret).stdout == "True\n"
    )
    assert call(search).stdout == "False\n"


@pytest.mark.parametrize("language", ["python", "bash"])
def test_concurrent_calls_share_nothing(client, language):
    script = """
import os, socket, time
listener = socket.create_server(("127.0.0.1", 8000))
open("/tmp/mine", "x"), open("/dev/shm/mine", "x")
began = time.time()
time.sleep(1)
print(began, open("/proc/self/uid_map").read().split()[1], len(os.popen("pgrep python").readlines()))
"""
    code = script if language == "python" else f"python3 - <<'END'\n{script}\nEND"
    first, second = (result.stdout.split() for result in client.call_many([code] * 2, language=language))
    assert abs(float(first[0]) - float(second[0])) < 1
    assert first[1] != second[1] and first[2] == second[2] == "1"


def test_what_a_call_started_ends_with_it(client):
    assert client.call("import subprocess; subprocess.Popen(['sleep', '7771'], start_new_session=True)").completed
    assert client.call("setsid sleep 7772 & sleep 0.1", language="bash").ok
    eventually(lambda: not host.running("7771") and not host.running("7772"))


def test_a_module_that_would_join_calls_is_not_preloaded(client, tmp_path):
    (tmp_path / "shares.py").write_text("import mmap; BOARD = mmap.mmap(-1, 4096)")
    (tmp_path / "reads.py").write_text("import mmap; BOARD = mmap.mmap(-1, 4096, prot=mmap.PROT_READ)")
    (tmp_path / "opens.py").write_text("import os; FD = os.open('/etc/passwd', os.O_RDONLY)")
    client.images.add(tmp_path, "fncall-sharing", at="/opt/mine")
    options = {"layers": ["fncall-sharing"], "env": {"PYTHONPATH": "/opt/mine"}}
    for module in ("shares", "reads"):
        with pytest.raises(dsec.InvalidRequest, match="shared memory"):
            client.call("", preload=[module], **options)
    assert (
        "Bad file descriptor"
        in client.call("import os, opens; os.read(opens.FD, 1)", preload=["opens"], **options).stderr
    )
