"""Real clusters for every test, each in a temporary home.

A home's logs are kept, and named in the summary, if any test failed while it was in use.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nats
import pytest

import dsec
from dsec_cluster import credentials
from dsec_common.authority import Authority
from dsec_schemas import dialing, subjects
from dsec_schemas.rights import Holder

KEPT_LOGS = []

if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a background job; every program would inherit that
    signal.signal(signal.SIGINT, signal.default_int_handler)


class Cluster:
    """A cluster run by `dsec up --detach`."""

    def __init__(self, home, up_args=(), env=None):
        self.home = home
        self.up_args = up_args
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("DSEC_")}
        self.env = {**inherited, **{name: str(value) for name, value in (env or {}).items()}}
        self.env["DSEC_HOME"] = str(home)
        self.url = self.token = None
        self._clients = contextlib.ExitStack()

    def command(self, *args):
        return [sys.executable, "-m", "dsec.cli", *map(str, args)]

    def cli(self, *args, check=False, env=None, **options):
        """Run `dsec ARGS`. `options` go to `subprocess.run`; output is text unless `text=False`."""
        options = {"text": True, "timeout": 280, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(self.command(*args), env={**self.env, **(env or {})}, capture_output=True, **options)
        assert not (check and done.returncode), f"dsec {args} exited with {done.returncode}:\n{done.stderr}"
        return done

    def up(self):
        self.cli("up", "--detach", *self.up_args, check=True)
        access = json.loads((self.home / "access.json").read_text())
        self.url, self.token = access["url"], access["token"]

    def down(self):
        try:
            self._clients.close()
        finally:
            self.cli("down", check=True)

    def client(self, token=None):
        """A new client, which is closed when the cluster stops."""
        ca = json.loads((self.home / "access.json").read_text())["ca"]
        return self._clients.enter_context(dsec.Client(url=self.url, token=token or self.token, ca=ca))

    async def bus(self, token=None, **options):
        """A plain NATS connection, with a token's rights or else a service's."""
        holder = token and Holder.of(token)
        inbox = subjects.inbox(holder.scopes[0], holder.id) if holder else subjects.inbox(subjects.SYSTEM)
        login = dialing.login(token or Authority(self.home).service())
        return await nats.connect(dialing.servers(self.url), inbox_prefix=inbox, **login, **options)

    def status(self):
        return json.loads(self.cli("status", "--json").stdout)

    def service(self, name, node=None, replica=0):
        """A service's entry in the status. Without `node`, the first of that name."""
        services = json.loads((self.home / "cluster.json").read_text())["services"]
        return next(
            item
            for item in services
            if (item["name"], item["replica"]) == (name, replica) and node in (None, item["node"])
        )

    def kill(self, name, node=None, *, replica=0, sig=signal.SIGKILL, wait=True):
        """Signal a service or the "supervisor", and return its pid.

        After SIGKILL or SIGTERM, `wait` waits until it has ended and, for a service, is ready again.
        """

        def current():
            return self.status()["supervisor"] if name == "supervisor" else self.service(name, node, replica)["pid"]

        pid = current()
        assert pid and pid > 1, f"{name} is not running"
        with open(os.pidfd_open(pid), "rb") as pidfd:
            assert current() == pid
            signal.pidfd_send_signal(pidfd.fileno(), sig)
            if wait and sig in (signal.SIGKILL, signal.SIGTERM):
                assert select.select([pidfd], [], [], 60)[0], f"{name} did not end"
                if name != "supervisor":
                    self.wait_ready(name, node, replica=replica, replacing=pid)
        return pid

    def wait_ready(self, name, node=None, *, replica=0, replacing=None):
        deadline = time.monotonic() + 60
        while not ((service := self.service(name, node, replica))["ready"] and service["pid"] != replacing):
            assert time.monotonic() < deadline, f"{name} did not come back"
            time.sleep(0.02)


@contextlib.contextmanager
def temporary(session, up_args=(), env=None, home="home"):
    base = Path(tempfile.mkdtemp(prefix="dsec-test-", dir="/var/tmp"))  # /tmp is often RAM
    cluster = Cluster(base / home, up_args, env)
    failures = session.testsfailed
    clean = False
    try:
        try:
            yield cluster
        finally:
            cluster.down()
        clean = session.testsfailed == failures
    finally:
        if not clean and (cluster.home / "logs").is_dir():
            KEPT_LOGS.append(shutil.move(cluster.home / "logs", f"{base}-logs"))
        shutil.rmtree(base, ignore_errors=True)


@pytest.fixture(scope="session")
def cluster(request):
    """The cluster that most tests share. A test that harms a cluster starts its own."""
    with temporary(request.session) as shared:
        shared.up()
        yield shared


@pytest.fixture(scope="session")
def client(cluster):
    return cluster.client()


@pytest.fixture(scope="session")
def seed(request):
    """The home of a stopped cluster that has converted the `python` image."""
    with temporary(request.session) as stopped:
        stopped.up()
        stopped.client().create("python").stop()
        stopped.down()
        yield stopped.home


def copy_images(seed, home):
    """Into a home that gets keys of its own."""
    credentials.make_secret(home)
    shutil.copytree(seed / "store", home / "store")
    shutil.copytree(*(one / f"nats/jetstream/{credentials.account(one)}/streams/dsec-images" for one in (seed, home)))


@pytest.fixture
def new_cluster(request):
    """Like `start_cluster`, but with an empty home, and the test starts it."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(temporary(request.session, args, **options))


@pytest.fixture
def start_cluster(request, new_cluster):
    """`start_cluster(*up_args, env={}, home="home")` starts a cluster that stops when the test ends.

    It already has the `python` image, unless it is given a store or `seeded=False`.
    """

    def start(*up_args, seeded=True, **options):
        started = new_cluster(*up_args, **options)
        if seeded and "--store" not in up_args and "DSEC_STORE" not in started.env:
            copy_images(request.getfixturevalue("seed"), started.home)
        started.up()
        return started

    return start


def fail_if_skipped(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


def pytest_terminal_summary(terminalreporter):
    for path in KEPT_LOGS:
        terminalreporter.write_line(f"cluster logs kept in {path}")
