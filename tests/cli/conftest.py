import contextlib
import os
import select
import subprocess
import termios
import time

import pytest


@pytest.fixture
def job(client):
    """A job name of the test's own. Its sandboxes are stopped afterwards."""
    name = f"cli-{os.urandom(4).hex()}"
    yield name
    for sandbox in client.list(job=name):
        sandbox.stop()


@pytest.fixture
def sandbox(client, job):
    return client.create("python", job=job)


@pytest.fixture
def start(cluster):
    """Start `dsec ARGS` and go on. It is killed when the test ends."""
    with contextlib.ExitStack() as stack:

        def start(*args, on=cluster, wrapper=(), **options):
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            env = {**on.env, "TERM": "xterm"}
            process = stack.enter_context(subprocess.Popen([*wrapper, *on.command(*args)], env=env, **pipes | options))
            stack.callback(process.kill)
            return process

        yield start


class Terminal:
    def __init__(self):
        self.ours, self.theirs = os.openpty()
        termios.tcsetwinsize(self.ours, (30, 100))
        self.unread = b""

    def type(self, keys):
        os.write(self.ours, keys.encode())

    def expect(self, text):
        deadline = time.monotonic() + 60
        while text.encode() not in self.unread:
            assert select.select([self.ours], [], [], max(deadline - time.monotonic(), 0))[0], (text, self.unread)
            self.unread += os.read(self.ours, 65536)
        self.unread = self.unread.partition(text.encode())[2]


@pytest.fixture
def terminal(start):
    """A real terminal; `terminal.start(*args)` runs dsec in its foreground."""
    made = Terminal()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), made.theirs)
    made.start = lambda *args, **options: start(*args, wrapper=("setsid", "--ctty"), **streams, **options)
    yield made
    os.close(made.ours)
    os.close(made.theirs)
