"""Two gateways behind one port, over TLS, with the settings that the manual gives."""

import json
import os
import subprocess
import sys
from pathlib import Path

import certifi

from tests.gateway.test_javascript import PROGRAM as JAVASCRIPT, modules  # noqa: F401

PYTHON = """
import os, e2b, requests
e2b.Template.build(e2b.Template(file_context_path=".").from_image("python").copy("a", "/a"), "secure")
with e2b.Sandbox.create("secure") as sandbox:
    print(sandbox.commands.run("cat /a").stdout, sandbox.files.read("/a"))
print(requests.post(os.environ["DSEC_RUN_CODE_URL"], json={"code": "print(42)"}).json()["run_result"]["stdout"])
"""


def test_every_client_works_over_tls(start_cluster, modules, tmp_path):  # noqa: F811
    printed = json.loads(start_cluster("--tls", "--replicas", "2").cli("env", "--json", check=True).stdout)
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "DSEC_RUN_CODE_URL"):
        assert printed[name].startswith("https://127.0.0.1:")
    (trusted := tmp_path / "trusted.pem").write_bytes(
        b"".join(Path(it).read_bytes() for it in (certifi.where(), printed["DSEC_CA"]))
    )
    (tmp_path / "a").write_text("41")
    trust = {"SSL_CERT_FILE": trusted, "REQUESTS_CA_BUNDLE": trusted, "NODE_EXTRA_CA_CERTS": printed["DSEC_CA"]}

    def run(*argv, cwd):
        done = subprocess.run(
            argv, cwd=cwd, env=os.environ | printed | trust, capture_output=True, text=True, timeout=90
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert run(sys.executable, "-c", PYTHON, cwd=tmp_path).split() == ["41", "41", "42"]
    assert json.loads(run("node", "-e", JAVASCRIPT, cwd=modules))["output"] == "1\né"
