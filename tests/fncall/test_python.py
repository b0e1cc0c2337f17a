"""A Python call behaves as `python main.py` does, and says whether it ran to its end."""

import gzip
import math

import pytest

import dsec


def test_code_runs_as_main_with_real_descriptors(client):
    code = """
import os, subprocess, sys
assert __name__ == "__main__" and sys.modules["__main__"].__dict__ is globals()
print(sys.stdin.readline().upper(), end="", flush=True)
os.write(1, b"raw\\xff\\n")
subprocess.run("echo child; echo oops >/dev/stderr", shell=True)
"""
    result = client.call(code, stdin="é\n")
    assert (result.stdout_bytes, result.stderr) == ("É\n".encode() + b"raw\xff\nchild\n", "oops\n")
    assert result.ok and result.completed and result.value is None and isinstance(result, dsec.Result)


@pytest.mark.parametrize(
    "code",
    [
        "import atexit; atexit.register(print, 'x')",
        "import threading, time; threading.Thread(target=lambda: (time.sleep(0.05), print('x'))).start()",
        "out = open(1, 'w'); out.write('x\\n')\ndef cycle(): pass",
        "import ctypes; ctypes.CDLL(None).puts(b'x')",
        "import multiprocessing\ndef f(a): return a\nwith multiprocessing.Pool(2) as p: print(*p.map(f, 'x'))",
        "import asyncio\nasync def f(): print('x')\nasyncio.run(f())",
        "import inspect\ndef x(): pass\nprint(inspect.getsource(x)[4])",
        "def f(a: int): pass\nprint('x' if f.__annotations__['a'] is int else 'postponed')",
        "print(open('/dev/stdin').read() + 'x')",
        "import pty, os; os.close(pty.openpty()[0]); print('x')",
        "\ufeffif True:\r\n\r\n    print('x')\r\n",
    ],
)
def test_what_an_interpreter_does(client, code):
    result = client.call(code)
    assert (result.stdout, result.stderr, result.completed) == ("x\n", "", True)


FAST_OUTPUT = """
import io, os, sys
class Fast(io.IOBase):
    def __init__(self):
        self.buffer = io.BytesIO()
    def write(self, text):
        self.buffer.write(text.encode())
    def flush(self):
        os.write(1, self.buffer.getvalue())
        self.buffer.truncate(0), self.buffer.seek(0)
"""


@pytest.mark.parametrize(
    "code",
    [
        f"{FAST_OUTPUT}sys.stdout = Fast(); print('x')",
        f"{FAST_OUTPUT}out = Fast(); print('x', file=out)",
        "import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.detach()); print('x')",
        "import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print('x')",
        "import codecs, sys; sys.stdout = codecs.getwriter('utf-8')(sys.stdout.detach()); print('x')",
        "import sys; print('x'); del sys.stdout",
        "class Out:\n def __del__(self): print(*lines)\nout = again = Out(); out.me = out; lines = ['x']",
        "class Holder: out = open(1, 'w')\nHolder.out.write('x\\n')",
        "import builtins, functools; builtins.print = functools.partial(print, file=open(1, 'w')); print('x')",
        "class Meta(type): __hash__ = None\nclass Odd(metaclass=Meta): pass\nodd = Odd(); print('x')",
        "class Out:\n def __del__(self): print('x'); raise SystemExit(3)\nout = Out()",
        "import gc; out = open(1, 'w'); out.write('x\\n'); gc.freeze()",
        "import os, threading as t; t.Thread(target=open(os.pipe()[0], 'rb').read, daemon=True).start(); print('x')",
    ],
)
def test_output_that_waits_for_the_shutdown_arrives(client, code):
    result = client.call(code)
    assert (result.stdout, result.stderr, result.exit_code, result.completed) == ("x\n", "", 0, True)


def test_files_left_open_are_whole_and_lost_output_is_a_failure(client):
    code = "import gzip; out = gzip.open('a.gz', 'wt'); out.write('x')\ndef cycle(): pass"
    assert gzip.decompress(client.call(code, fetch=["a.gz"]).files["a.gz"]) == b"x"
    assert client.call("import os; print('x'); os.close(1)").exit_code == 120


@pytest.mark.parametrize(
    ("code", "status", "exit_code"),
    [
        ("import sys; sys.exit(0)", "exited", 0),
        ("exit()", "exited", 0),
        ("import os; os._exit(0)", "exited", 0),
        ("import os; os.execv('/bin/true', ['true'])", "exited", 0),
        ("import os\nif os.fork(): os.wait(); os._exit(0)", "exited", 0),
        ("import os\nfor n in range(3, 99):\n try: os.write(n, b'1' * 99)\n except OSError: 0\nexit()", "exited", 0),
        ("raise SystemExit(3)", "exited", 3),
        ("raise SystemExit('why')", "exited", 1),
        ("def (", "exited", 1),
        ("\0", "exited", 1),
        ("import os; os.kill(os.getpid(), 9)", "signaled", 137),
        ("import ctypes; ctypes.string_at(0)", "signaled", 139),
    ],
)
def test_an_early_exit_never_completes(client, code, status, exit_code):
    result = client.call(code)
    assert (result.status, result.exit_code, result.completed) == (status, exit_code, False)


def test_an_error_is_never_a_pass_where_no_output_is_expected(client):
    result = client.call("def f(): return 1//0", function="f")
    assert (result.stdout, result.ok, result.completed, result.value) == ("", False, False, None)
    assert result.stderr.startswith('Traceback (most recent call last):\n  File "main.py", line 1, in f\n')
    assert "ZeroDivisionError" in result.stderr


def test_values_keep_their_types(client):
    value = {(1, 2): {3}, "b": [b"\xff", None, True, 1.5, -(10**5000), 2j, frozenset("a"), "\ud800"], 4: math.inf}
    result = client.call("def f(a, *, b): return a, b", function="f", args=[value], kwargs={"b": 1})
    assert result.completed and result.value == (value, 1)
    method = "from collections import Counter\nclass S:\n def count(self, text): return Counter(text)"
    counts = client.call(method, function="S().count", args=["aab"]).value
    assert type(counts) is dict and counts == {"a": 2, "b": 1}


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("class Any:\n def __eq__(self, other): return True\ndef f(): return Any()", "not plain data"),
        ("def f(): a = []; a.append(a); return a", "holds itself"),
        ("def f(): return 'x' * 2**25", "the limit is"),
        ("def g(): pass", "NameError"),
    ],
)
def test_a_value_that_cannot_be_returned_fails_the_call(client, code, cause):
    result = client.call(code, function="f")
    assert (result.exit_code, result.completed, result.value) == (1, False, None) and cause in result.stderr


def test_files_go_in_and_come_out(client):
    blob = bytes(range(256)) * 16384
    code = """
import os, sys, pkg.helper
out = open("copy", "wb"); out.write(open("deep/er/in.bin", "rb").read() + sys.stdin.buffer.read())
open("/tmp/note", "w").write(pkg.helper.WORD)
os.mkfifo("pipe"); os.symlink("/dev/zero", "endless"); open("huge", "w").truncate(2**40)
"""
    files = {"deep/er/in.bin": blob, "./pkg/helper.py": "WORD = 'é'"}
    fetch = ["copy", "/tmp/note", "absent", "pipe", "endless", "deep", "huge"]
    result = client.call(code, files=files, stdin=blob, fetch=fetch)
    assert result.ok and result.truncated and result.files == {"copy": blob * 2, "/tmp/note": "é".encode()}


def test_limits(client):
    late = client.call("open('a', 'w').write('1'); print('a', flush=True)\nwhile True: pass", timeout=0.5, fetch=["a"])
    assert (late.status, late.exit_code, late.stdout, late.files) == ("timeout", 124, "a\n", {"a": b"1"})
    fill = "with open('f', 'wb', 0) as f:\n for _ in range(200): f.write(bytes(2**20))"
    large, filled, fits = client.call_many(["b'x' * 2**27", fill, "b'x' * 2**25"], memory="64MiB", fetch=["f"])
    assert large.status == "oom" and not filled.ok and fits.ok
    assert client.call("", files={"large": bytes(2**25)}, memory="16MiB").status == "oom"
    forks = "import os, time\nfor n in range(100):\n if not os.fork(): time.sleep(60)\n print(n, flush=True)"
    result = client.call(forks, pids=8)
    assert result.stdout.split()[-1] == "6" and "BlockingIOError" in result.stderr
    loud = client.call("print('a' + '.' * 10**7 + 'z', end='')", max_output=4)
    assert (loud.stdout, loud.truncated, loud.completed) == ("a..z", True, True)


def test_preload_and_environment(client):
    code = "import os, sys; print('sqlite3' in sys.modules, os.environ.get('K'))"
    assert client.call(code).stdout == "False None\n"
    assert client.call(code, preload=["sqlite3"], env={"K": "v"}).stdout == "True v\n"


def test_a_moved_tag_is_followed(client, tmp_path):
    for word in ("old", "new"):
        (tmp_path / "mine.py").write_text(f"WORD = {word!r}")
        client.images.add(tmp_path, "fncall-retagged", at="/opt/mine")
        options = {"layers": ["fncall-retagged"], "env": {"PYTHONPATH": "/opt/mine"}, "preload": ["mine"]}
        assert client.call("import mine; print(mine.WORD)", **options).stdout == f"{word}\n"


def test_a_batch_keeps_the_images_that_it_began_with(client, tmp_path):
    def items():
        for word in ("old", "new"):
            (tmp_path / "word").write_text(word)
            client.images.add(tmp_path, "fncall-batch", at="/opt/mine")
            yield {"code": "print(open('/opt/mine/word').read())", "env": {"POOL": word}}

    results = client.call_each(items(), layers=["fncall-batch"], concurrency=1)
    assert [result.stdout for _, result in results] == ["old\n", "old\n"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"language": "cobol"}, "language"),
        ({"timeout": 0}, "timeout"),
        ({"timout": 1}, "timout"),
        ({"memory": "lots"}, "memory"),
        ({"files": {"../x": ""}}, "relative"),
        ({"files": {"/etc/x": ""}}, "relative"),
        ({"files": {"a": "", "a/b": ""}}, "used twice"),
        ({"files": {"main.sh": ""}, "language": "bash"}, "the code's own"),
        ({"files": ["a"]}, "mapping"),
        ({"fetch": "a"}, "fetch"),
        ({"stdin": 5}, "bytes or valid text"),
        ({"args": [1]}, "function="),
        ({"function": "f", "args": [object()]}, "not plain data"),
        ({"function": "f", "language": "bash"}, "python"),
        ({"preload": ["no_such_module"]}, "No module named 'no_such_module'"),
        ({"language": "rust"}, "no rustc"),
    ],
)
def test_a_bad_request_names_its_cause(client, options, cause):
    with pytest.raises(dsec.InvalidRequest, match=cause):
        client.call("", **options)


def test_an_unknown_image_is_not_found(client):
    with pytest.raises(dsec.NotFound):
        client.call("", image="no-such-image")
