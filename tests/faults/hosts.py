"""A cluster on five hosts, which are network namespaces, and the ways to harm it. Its clients have a sixth."""

import asyncio
import contextlib
import functools
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dsec
from tests.imagefs.archives import entry, symlink, tar
from tests.network.lab import Network, on

CONTROLS, NODES = ("c0", "c1", "c2"), ("n0", "n1")
ADDRESSES = {name: f"10.9.8.{number}" for number, name in enumerate((*CONTROLS, *NODES, "clients"), 1)}
NODE_TIMEOUT, QUOTA = 10, 8
PROGRAMS = ("sh", "cat", "sleep", "dd")
HELPERS = {"keeper": "dsec_nodeagent.keeper", "fuse": "dsec_imagefs.fuse", "launcher": "dsec_nodeagent.launcher"}
"""Processes that no supervisor lists, by a word of their command lines."""


def busybox(directory):
    """An image that takes no time to convert."""
    program = entry("bin/busybox", Path(shutil.which("busybox")).read_bytes(), mode=0o755)
    links = [symlink(f"bin/{name}", "busybox") for name in PROGRAMS]
    (path := directory / "busybox.tar").write_bytes(tar(program, *links))
    return path


def members(cgroup):
    return [int(pid) for top, _, _ in os.walk(cgroup) for pid in read(f"{top}/cgroup.procs").split()]


def read(path):
    """Nothing, if its process or cgroup has gone."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


class Hosts:
    def __init__(self, stack, new_cluster, directory):
        self._network = Network(stack)
        self.namespaces = {name: self._network.host(address) for name, address in ADDRESSES.items()}
        keys, credential = directory / "keys", directory / "credential"
        shared = ["--peers", ",".join(ADDRESSES[name] for name in CONTROLS), "--credential", keys, "--nodes", 0]
        shared += ["--store", directory / "store"]
        env = {"DSEC_NODE_TIMEOUT": NODE_TIMEOUT}
        self.homes = {
            name: on(self.namespaces[name], new_cluster("--listen", ADDRESSES[name], *shared, env=env))
            for name in CONTROLS
        } | {name: on(self.namespaces[name], new_cluster()) for name in NODES}
        first = self.homes[CONTROLS[0]]
        keys.write_text(first.cli("node", "credential", "--control", check=True).stdout)

        def join(name):
            self.homes[name].cli("node", "join", first.url, credential, "--name", name, "--detach", check=True)

        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: self.homes[name].up(), CONTROLS))
            credential.write_text(first.cli("node", "credential", check=True).stdout)
            list(pool.map(join, NODES))
        self.cgroups = {name: [Path(top) for top in self.state(name)["cgroups"].values()] for name in NODES}
        self.unified = {name: Path(self.state(name)["cgroups"]["unified"]) for name in NODES}
        self._token = first.token
        self.run(self._found_project(busybox(directory)))

    async def _found_project(self, image):
        async with self.operator() as root:
            await root.projects.create("faults", sandboxes=QUOTA)
            self._token = (await root.tokens.create("admin", project="faults")).token
        async with self.client() as client:
            await client.images.add(image, "busybox")

    def run(self, work):
        """Run a coroutine on the clients' host."""
        return self.namespaces["clients"].call(asyncio.run, work)

    def client(self, token=None):
        first = self.homes[CONTROLS[0]]
        return dsec.AsyncClient(first.url, token or self._token, ca=str(first.home / "ca.pem"))

    def operator(self):
        return self.client(self.homes[CONTROLS[0]].token)

    def state(self, host):
        return json.loads((self.homes[host].home / "cluster.json").read_text())

    def pids(self, host, process):
        if word := HELPERS.get(process):
            return [pid for pid in members(self.unified[host] / "services") if word in read(f"/proc/{pid}/cmdline")]
        return [item["pid"] for item in self.state(host)["services"] if item["name"] == process and item["pid"]]

    @contextlib.contextmanager
    def signalled(self, host, process, number):
        """Each process is pinned, then found again. One that is stopped goes on at the end."""
        with contextlib.ExitStack() as stack:
            for pid in self.pids(host, process):
                assert pid > 1
                with contextlib.suppress(ProcessLookupError):
                    stack.callback(os.close, pidfd := os.pidfd_open(pid))
                    if pid in self.pids(host, process):
                        signal.pidfd_send_signal(pidfd, number)
                        if number == signal.SIGSTOP:
                            stack.callback(_resume, pidfd)
            yield

    def cut(self, host, others):
        return self._network.cut(ADDRESSES[host], [ADDRESSES[other] for other in others])

    @contextlib.contextmanager
    def drained(self, node):
        """A node that is lost can be neither drained nor undrained until it has returned."""

        async def ask(draining):
            async with self.operator() as root, asyncio.timeout(100):
                while True:
                    with contextlib.suppress(dsec.NotFound):
                        order = functools.partial(root.nodes.drain, drop_processes=True, timeout=0)
                        return await (order if draining else root.nodes.undrain)(node)
                    await asyncio.sleep(0.5)

        asyncio.run(ask(True))
        yield
        asyncio.run(ask(False))

    def sandboxes(self, node, *, working=False):
        """The ids of those that are there, or only of those that run a command, which a move's idle copy does not."""
        groups = (self.unified[node] / "sandboxes" / node).glob("*/*/*/cgroup.events")

        def counts(group):
            return not working or any(read(f"/proc/{pid}/comm").strip() in PROGRAMS for pid in members(group))

        with contextlib.suppress(OSError):  # a cgroup went while it was being listed
            return [path.parent.name for path in groups if counts(path.parent)]
        return self.sandboxes(node, working=working)

    def unready(self):
        return [
            f"{item['name']} on {host}"
            for host in self.homes
            for item in self.state(host)["services"]
            if not item["ready"]
        ]


def _resume(pidfd):
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, signal.SIGCONT)
