"""pip, apt, git, npm and curl, with no configuration; the PyPI mirror; and builds."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import dsec
from tests.network.lab import INDEX
from tests.network.probes import connect, expect, refusals
from tests.waiting import eventually

PIP = "pip install -q --disable-pip-version-check --retries 0"
FETCH = """
import os, sys, urllib.error, urllib.request
for path in sys.argv[1:]:
    try:
        print(urllib.request.urlopen(os.environ["PIP_INDEX_URL"] + path).status)
    except urllib.error.HTTPError as error:
        print(error.code)
"""


def fetch(sandbox, *paths):
    return [int(line) for line in sandbox.run(["python", "-c", FETCH, *paths]).stdout.split()]


def layer_of(client, directory, program):
    """One of this machine's programs, with its own libraries."""
    if not (path := shutil.which(program)):
        pytest.skip(f"{program} is not installed")
    (directory / "opt").mkdir()
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", path], text=True))
    for file in (path, *libraries):
        shutil.copy(file, directory / "opt")
    loader = next(Path(file).name for file in libraries if "/ld-" in file)
    (script := directory / "usr/local/bin" / program).parent.mkdir(parents=True)
    script.write_text(f'#!/bin/sh\nexec /opt/{loader} --library-path /opt /opt/{program} "$@"\n')
    script.chmod(0o755)
    return client.images.add(directory, program).name


def test_pip_installs_through_the_mirror(client):
    with client.create(network=["pypi"]) as sb:
        result = sb.run(f"{PIP} lib answer && python -m lib && python -m answer")
        assert (result.stdout, result.stderr) == ("2.0\n1.0\n", "")
        assert fetch(sb, "Lib/", "absent/", "lib/lib-1.0-py3-none-any.whl.metadata", "../hello") == [200, 404, 200, 404]
        expect(sb, {"index.test:80": "open", "web.test:80": "unknown"})


def test_releases_after_a_date_are_hidden_and_so_are_those_without_one(client):
    with client.create(network=["pypi:before=2024-06-01"]) as sb:
        assert sb.run(f"{PIP} lib && python -m lib").stdout == "1.0\n"
        assert refusals(sb) == []
        late = "lib-2.0-py3-none-any.whl"
        assert fetch(sb, f"lib/{late}", f"lib/{late}.metadata", f"answer/../lib/{late}", "answer/") == [404] * 4
        assert eventually(lambda: refusals(sb)) == [f"the file {late}: the rules hide it"]


def test_a_hidden_package_is_not_to_be_had_from_the_upstream_either(client):
    with client.create(network=["public", "pypi", "index.test"]) as sb:
        assert fetch(sb, "answer/") == [200]
        resolved = sb.run("getent ahostsv4 index.test").stdout.split()[0]
        sb.set_network(["public", "pypi", "index.test:80", "pypi:hide=Answer"])
        paths = ["answer/", "ANSWER/", "answer/answer-1.0-py3-none-any.whl", "lib/answer-1.0-py3-none-any.whl", "lib/"]
        assert fetch(sb, *paths) == [404, 404, 404, 404, 200]
        assert connect(sb, "index.test:80") == ["unknown"]
        assert connect(sb, f"{resolved}:80", f"{INDEX}:80", "alias-of-index.test:80") == ["refused"] * 3
        assert "the package answer: the rules hide it" in refusals(sb)


def test_apt_and_git(client):
    with client.create(network=["apt", "web.test:80"]) as sb:
        sb.files.write("/etc/apt/sources.list", "deb [trusted=yes] http://deb.debian.org/debian ./\n")
        result = sb.run("apt-get update && apt-get install -y greeting && git clone -q http://web.test/repo/.git /r")
        assert result.ok, result.stderr
        assert sb.run("cat /greeting /r/hello").stdout == "from apthello"
        assert refusals(sb) == []


def test_npm(client, tmp_path):
    if not (npm := shutil.which("npm")):
        pytest.skip("npm is not installed")
    program = Path(npm).resolve()
    shared = Path("/usr/share/nodejs")  # where Debian keeps the parts of node and npm
    for tree in [shared] if program.is_relative_to(shared) else [program.parents[1]]:
        shutil.copytree(tree, tmp_path / tree.relative_to("/"), ignore_dangling_symlinks=True)
    with client.create(layers=[layer_of(client, tmp_path, "node")], network=["npm"], cwd="/app") as sb:
        result = sb.run(f"node {program} install pad")
        assert result.ok, result.stderr
        assert '"1.0.0"' in sb.files.read_text("/app/node_modules/pad/package.json")


def test_curl_cannot_ask_an_allowed_server_for_another_of_its_names(client, site, tmp_path):
    with client.create(layers=[layer_of(client, tmp_path, "curl")], network=["web.test"]) as sb:
        sb.files.write("/cert.pem", (site / "cert.pem").read_bytes())
        assert sb.run("curl -s --cacert /cert.pem https://web.test/hello http://web.test/hello").stdout == "hello" * 2
        for scheme in ("https", "http"):
            result = sb.run(f"curl -sk --connect-to ::web.test: {scheme}://neighbour.test/hello")
            assert (result.ok, result.stdout) == (False, "")
        assert refusals(sb) == [
            f"web.test:{port}: it asked for neighbour.test; no rule allows it" for port in (443, 80)
        ]


def test_a_build_has_the_same_rules(cluster, client, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        "FROM python\nRUN git clone -q http://web.test/repo/.git /r\nRUN --network=none ! getent hosts web.test\n"
    )
    cluster.cli("image", "build", tmp_path, "-t", "cloned", "--network", "web.test:80", "--network", "pypi", check=True)
    with client.create("cloned") as sb:
        assert sb.run("cat /r/hello /etc/resolv.conf; echo $PIP_INDEX_URL").stdout == "hello\n"
    with pytest.raises(dsec.InvalidRequest, match="only what --network allows"):
        client.images.build(tmp_path, "cloned", network=["other.test"])
