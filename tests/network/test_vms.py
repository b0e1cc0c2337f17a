"""A guest's packets reach the same router as a container's."""

import pytest

from tests.network.probes import Held, expect, refusals
from tests.waiting import eventually


@pytest.mark.parametrize("backend", ["microvm", "vm"])
def test_rules_hold_in_a_guest_through_a_pause(client, backend):
    with client.create("python", backend=backend, network=["web.test:7", "npm"]) as sb:
        expect(sb, {"web.test:7": "open", "web.test:80": "refused", "index.test:80": "unknown"})
        eventually(lambda: refusals(sb))
        assert sb.run("echo $NPM_CONFIG_REGISTRY").stdout == "http://registry.test/\n"
        held = Held(sb)
        sb.pause()
        assert held.state() == "open"
        sb.pause()
        sb.set_network([])
        assert held.state() != "open"
        expect(sb, {"web.test:7": "unknown"})


def test_a_guests_forks_get_the_present_rules(client):
    code = """
import os, socket, threading
data, peer = os.urandom(8 << 20), socket.create_connection(("web.test", 7))
threading.Thread(target=peer.sendall, args=[data]).start()
assert peer.makefile("rb").read(len(data)) == data
"""
    with client.create("python", backend="microvm") as sb:
        expect(sb, {"web.test:7": "no-dns"})
        sb.set_network(["web.test:7"])
        with sb.fork()[0] as allowed:
            sb.set_network([])
            assert allowed.run(["python", "-c", code], timeout=120).ok
        with sb.fork()[0] as denied:
            expect(denied, {"web.test:7": "no-dns"})
