"""From a user's options to a home that a supervisor can run, and a bus that services can use."""

import asyncio
import json
import math
import os
import re
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

from dsec_cluster import ClusterError, addresses, bus, charter, credentials, joining, programs, tls
from dsec_cluster.state import LOCK_FILE, Options, State, make_directory, name_of, open_private, write_private


def node_names(options: Options) -> list[str]:
    """Where there are several hosts, a node is named for its own."""
    name = options.name
    if not name and (options.join or options.peers):
        name = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0]).strip("-_")
    if name and options.nodes == 1:
        return [name]
    return [f"{name}-{number}" if name else f"n{number}" for number in range(options.nodes)]


def _require_store(agreed: charter.Charter) -> None:
    """Else the node would make an empty directory of that name, and fail all the work that it gets."""
    path = Path(agreed.store.removeprefix("file://"))
    if path.is_absolute() and not (path if agreed.store_in_home else path.parent).is_dir():
        raise ClusterError(
            f"the cluster's layer store is the directory {path}, which this host lacks; mount it here, name its "
            "place with --store, or give `dsec up` a --store that every host reaches"
        )


class Founding:
    def __init__(self, home: Path, options: Options) -> None:
        self._previous = State.load(home)
        os.close(open_private(home / LOCK_FILE, os.O_RDONLY))
        self.state = State(home, name_of(home), options, nodes=node_names(options))
        self.shared = {name: os.environ[name] for name in charter.SHARED_VARIABLES if name in os.environ}
        """Variables that are the same on every host."""
        self._login = ""

    def prepare(self, credential: str | None) -> None:
        state = self.state
        make_directory(state.home / "logs")
        shutil.rmtree(state.run_dir, ignore_errors=True)  # a copied home brings one along
        state.run_dir.mkdir(0o700)
        for node in state.nodes:
            (state.run_dir / node).mkdir(0o700)
        if state.options.join:
            variables = self._prepare_to_join(state.options.join, joining.parse(credential or ""))
        else:
            if credential:
                joining.adopt_keys(state.keys_dir, joining.parse(credential).keys)
            variables = self._prepare_to_serve(self._previous or state)
        self._write_variables(variables)
        write_private(programs.login_file(state), self._login)
        state.save()

    def _prepare_to_serve(self, previous: State) -> dict[str, dict[str, str]]:
        state, options = self.state, self.state.options
        if options.peers and not options.store:
            raise ClusterError("several hosts need a store that all of them reach: give --store")
        if options.peers and not (state.keys_dir / bus.ROUTE_PASSWORD).exists():
            raise ClusterError("--peers needs --credential, which `dsec node credential --control` prints")
        make_directory(state.keys_dir)
        state.store = options.store or str(state.home / "store")
        if not (options.store or state.nodes):  # no node makes it here, and one that joins looks for it
            make_directory(Path(state.store), 0o755)
        state.servers = addresses.plan(options, previous.servers)
        everywhere = addresses.of_bus(options, state.servers)
        state.url, state.stream_replicas = addresses.url(everywhere, tls.wanted(options)), len(everywhere)
        identity = tls.prepare(state)
        gateway = self._prepare_gateway(identity, previous.http_url) if options.replicas else {}
        granted = credentials.prepare(state)
        bus.configure(state, identity, granted.server)
        self._login = granted.node
        return {name: {programs.LOGIN: granted.control} for name in programs.CONTROL} | {"gateway": gateway}

    def _prepare_gateway(self, identity: tls.Identity | None, previous_url: str | None) -> dict[str, str]:
        state = self.state
        listen = addresses.of_gateway(state.options, state.servers, previous_url)
        if not (listen.is_loopback or identity or state.options.tls is False):
            raise ClusterError(f"tokens would reach {listen} unencrypted; add --tls, or --no-tls if that is meant")
        known_as = addresses.advertised(state.options) if listen.ip and listen.ip.is_unspecified else listen.host
        state.http_url = f"{'https' if identity else 'http'}://{addresses.Address(known_as, listen.port)}"
        variables = {"DSEC_HTTP_LISTEN": str(listen)}
        return variables | ({"DSEC_TLS_CERT": identity.certificate, "DSEC_TLS_KEY": identity.key} if identity else {})

    def _prepare_to_join(self, url: str, credential: joining.Credential) -> dict[str, dict[str, str]]:
        state = self.state
        if not credential.login:
            raise ClusterError("that credential is a control host's; `dsec node credential` prints a node's")
        if state.keys_dir.exists():
            raise ClusterError(f"{state.home} holds a cluster of its own; set DSEC_HOME to another directory")
        self._login = credential.login
        given, secure = addresses.parse_list(url), credential.tls or "tls://" in url.lower()
        state.url = addresses.url(given, secure)
        tls.trust(state, credential.ca)

        async def ask() -> charter.Charter:
            async with charter.connected(state, self._login) as client:
                await charter.require_unused(client, state.nodes)
                return await charter.fetch(client)

        agreed = asyncio.run(ask())
        if not state.options.store:
            _require_store(agreed)
        if agreed.stream_replicas > 1:
            state.url = addresses.url(list(dict.fromkeys(given + addresses.parse_list(agreed.url))), secure)
        state.store, state.stream_replicas = state.options.store or agreed.store, agreed.stream_replicas
        self.shared = agreed.variables
        return {}

    def _write_variables(self, by_name: dict[str, dict[str, str]]) -> None:
        metrics = addresses.parse(self.state.options.metrics or addresses.LOOPBACK)
        port = metrics.port or 0
        for service in programs.services(self.state):
            own = {programs.LOGIN: self._login} if service.node else dict(by_name.get(service.name, {}))
            if service.name != programs.NATS:
                own["DSEC_REPLICA"] = str(service.replica)
            if service.name not in (programs.NATS, "gateway"):
                own["DSEC_METRICS"] = f"{addresses.Address(metrics.host)}:{port}"
                port += bool(port)
            write_private(programs.variables_file(self.state, service), json.dumps(own))

    def open_bus(self, wanted: Callable[[], bool]) -> None:
        """Once this host's servers listen: returns when JetStream works, or when it is no longer `wanted`."""

        async def run() -> None:
            work = asyncio.create_task(self._open_bus())
            while wanted() and not work.done():
                await asyncio.wait([work], timeout=0.05)
            if wanted():
                await work

        if self.state.servers:
            asyncio.run(run())

    async def _open_bus(self) -> None:
        state = self.state
        if state.options.peers:
            print(f"Waiting for the other control hosts of {state.options.peers}.", flush=True)
        agreed = charter.Charter(
            url=state.url,
            store=state.store,
            stream_replicas=state.stream_replicas,
            variables=self.shared,
            store_in_home=not state.options.store,
        )
        async with charter.connected(state, self._login) as client:
            await charter.publish(client, agreed, math.inf if state.options.peers else 120)
            if state.options.peers:
                await charter.require_unused(client, state.nodes)
