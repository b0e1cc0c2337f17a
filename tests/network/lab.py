"""Network namespaces with no uplink: hosts on a switch, or a node with a cable to a world of test hosts."""

import contextlib
import itertools
import os
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from dsec_common import linux

NODE, WEB, OTHER, INDEX, PRIVATE, OPENED = "11.1.1.1", "11.1.1.2", "11.1.1.3", "11.1.1.4", "10.9.9.1", "10.9.9.2"
HOSTS = {
    "127.0.0.1": "localhost to-loopback.test",
    NODE: "to-node.test",
    WEB: "web.test a.web.test neighbour.test deb.debian.org",
    OTHER: "other.test",
    INDEX: "index.test alias-of-index.test",
    PRIVATE: "to-private.test registry.test",
    OPENED: "opened.test",
}


class Namespace:
    def __init__(self, stack, *, network=True):
        """Of mounts, and of the network too unless told otherwise."""
        own, start = (["--net"], "ip link set lo up") if network else ([], "true")
        argv = ["unshare", *own, "--mount", "sh", "-c", f"{start} && echo && exec cat"]
        holder = stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline()
        self.pid, self.enter = holder.pid, ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
        pidfd = os.pidfd_open(holder.pid)
        stack.callback(os.close, pidfd)
        self._thread = stack.enter_context(ThreadPoolExecutor(1, "", linux.setns, (pidfd, linux.CLONE_NEWNET)))
        self._stack = stack

    def run(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)

    def call(self, function, *arguments):
        return self._thread.submit(function, *arguments).result()

    def serve(self, port, handler):
        return serve(self._stack, self.call(Server, ("", port), handler))


class Network:
    def __init__(self, stack):
        self._stack, self.switch = stack, Namespace(stack)
        self._hosts, self._tables = {}, itertools.count()
        self.switch.run("ip link add switch type bridge; ip link set switch up")

    def host(self, address):
        self._hosts[address] = host = Namespace(self._stack)
        self.switch.run(f"ip link add to{address} up master switch type veth peer name cable netns {host.pid}")
        host.run(f"ip address add {address}/24 dev cable; ip link set cable up")
        return host

    @contextlib.contextmanager
    def cut(self, address, others):
        """Packets between that host and the others vanish, by rules inside their namespaces."""
        table = f"ip cut{next(self._tables)}"
        with contextlib.ExitStack() as stack:
            for own, unheard in {address: others, **{other: [address] for other in others}}.items():
                rule = f"ip saddr {{ {', '.join(unheard)} }} drop"
                chain = f"chain arriving {{ type filter hook input priority 0; {rule}; }}"
                self._hosts[own].run(f"nft 'table {table} {{ {chain}; }}'")
                stack.callback(self._hosts[own].run, f"nft delete table {table}")
            yield


def on(host, cluster):
    """Its commands now run there."""
    command = cluster.command
    cluster.command = lambda *args: [*host.enter[:-1], *command(*args)]
    return cluster


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 1024

    def handle_error(self, *_):
        """Tests cut connections on purpose."""


def serve(stack, server):
    stack.enter_context(server)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    stack.callback(server.shutdown)
    return server


def copy(source, target):
    with contextlib.suppress(OSError):
        while block := source.recv(1 << 18):
            target.sendall(block)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


class Lab:
    def __init__(self, stack, directory):
        self._stack = stack
        self.node, self.world = Namespace(stack), Namespace(stack)
        hosts = "".join(f"{address} {names}\n" for address, names in HOSTS.items())
        for name, text in {"hosts": hosts, "resolv.conf": "", "nsswitch.conf": "hosts: files\n"}.items():
            (directory / name).write_text(text)
            self.node.run(f"mount --bind {directory / name} /etc/{name}")
        self.node.run(
            f"ip link add cable type veth peer name cable netns {self.world.pid}; ip link set cable up;"
            f"ip address add {NODE}/24 dev cable; ip address add 10.9.9.9/24 dev cable"
        )
        addresses = "".join(f"ip address add {item}/24 dev cable;" for item in (WEB, OTHER, INDEX, PRIVATE, OPENED))
        self.world.run(f"{addresses} ip link set cable up")

    def reach(self, port):
        """A port on the test's own loopback that leads to one on the node's."""

        def carry(near, *_):
            with self.node.call(socket.create_connection, ("127.0.0.1", port)) as far:
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=copy, args=(far, near), daemon=True).start()
                copy(near, far)

        return serve(self._stack, Server(("127.0.0.1", 0), carry)).server_address[1]
