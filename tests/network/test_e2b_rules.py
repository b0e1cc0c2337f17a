"""E2B's network settings, on real connections between a sandbox and the test hosts."""

import json
import shlex
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from e2b import ALL_TRAFFIC

from tests.gateway.conftest import create, http, only_loopback  # noqa: F401
from tests.network.lab import NODE, OTHER, PRIVATE
from tests.network.probes import expect


@pytest.fixture(scope="module")
def settings(cluster, lab):
    printed = json.loads(cluster.cli("env", "--json", check=True).stdout)
    url = f"http://127.0.0.1:{lab.reach(urlsplit(printed['DSEC_HTTP_URL']).port)}"
    return printed | dict.fromkeys(("DSEC_HTTP_URL", "E2B_API_URL", "E2B_SANDBOX_URL"), url)


def probed(sandbox):
    """What `expect` needs of a sandbox."""
    return SimpleNamespace(run=lambda argv: SimpleNamespace(ok=True, **vars(sandbox.commands.run(shlex.join(argv)))))


def test_rules_are_given_replaced_and_inherited(create):  # noqa: F811
    sandbox = create(network={"allow_out": ["web.test"], "deny_out": [ALL_TRAFFIC]})
    expect(probed(sandbox), {"web.test:7": "open", "other.test:7": "unknown", f"{OTHER}:7": "refused"})
    sandbox.update_network({"allow_out": [f"{OTHER}/32"], "deny_out": [ALL_TRAFFIC]})
    (child,) = sandbox.fork()
    for one in (sandbox, child):
        expect(probed(one), {"web.test:7": "unknown", f"{OTHER}:7": "open"})
    child.kill()
    sandbox.update_network({"allow_internet_access": False})
    expect(probed(sandbox), {f"{OTHER}:7": "refused"})


def test_the_internet_is_closed_unless_asked_for(create):  # noqa: F811
    expect(probed(create()), {f"{OTHER}:7": "no-route"})
    outcomes = {"web.test:7": "open", f"{OTHER}:7": "open", f"{PRIVATE}:7": "refused", f"{NODE}:7": "refused"}
    expect(probed(create(allow_internet_access=True)), outcomes)


def test_a_denial_in_either_place_holds(client, http):  # noqa: F811
    body = {"allow_internet_access": True, "network": {"allow_internet_access": False}}
    with client.attach(http.post("/v2/sandboxes", json=body).json()["sandboxID"]) as sandbox:
        expect(sandbox, {f"{OTHER}:7": "no-route"})
        sandbox.stop()
