"""A cluster in a network namespace of its own. Port 7 of every test host, and of the node, is an echo."""

import contextlib
import json
import ssl
from urllib.parse import urlsplit

import pytest

from tests.conftest import copy_images, temporary
from tests.network import sites
from tests.network.lab import OPENED, Lab, copy

SERVICES = {
    "npm": {"hosts": ["registry.test:80"], "env": {"NPM_CONFIG_REGISTRY": "http://registry.test/"}},
    "pypi": {"hosts": ["index.test:80"]},
    "on-node": {"hosts": ["to-loopback.test:7"]},
}
SETTINGS = {
    "DSEC_NETWORK_SERVICES": json.dumps(SERVICES),
    "DSEC_NETWORK_OPEN": json.dumps([f"{OPENED}:7"]),
    "DSEC_PYPI_INDEX": "http://index.test/simple",
}


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    sites.build(root := tmp_path_factory.mktemp("site"))
    return root


@pytest.fixture(scope="package")
def lab(site, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        made = Lab(stack, tmp_path_factory.mktemp("etc"))
        for namespace in (made.node, made.world):
            namespace.serve(7, lambda peer, *_: copy(peer, peer))
        made.world.serve(80, web := sites.handler(site))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(site / "cert.pem", site / "key.pem")
        made.world.serve(443, lambda peer, *rest: web(tls.wrap_socket(peer, server_side=True), *rest))
        yield made


@pytest.fixture(scope="package")
def cluster(request, lab, seed):
    with temporary(request.session, env=SETTINGS) as made:
        copy_images(seed, made.home)
        plain = made.command
        made.command = lambda *arguments: [*lab.node.enter, *plain(*arguments)]
        made.env = {name: value for name, value in made.env.items() if not name.lower().endswith("_proxy")}
        made.up()
        made.bus_port = urlsplit(made.url).port
        made.url = made.url.replace(f":{made.bus_port}", f":{lab.reach(made.bus_port)}")
        yield made


@pytest.fixture(scope="package")
def client(cluster):
    return cluster.client()
