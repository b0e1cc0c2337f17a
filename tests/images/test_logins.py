"""Logins, tokens and TLS, as the real registry checks them. Only the server that signs tokens is a stand-in."""

import base64
import json
import os
import shutil
import ssl
import subprocess
import time
from urllib.parse import parse_qsl, urlsplit

import pytest

import dsec
from benchmarks.harness.registry import private_registry
from tests.images.front import Front
from tests.images.samples import Sample, fresh

USER, PASSWORD = "ann", "pä:ss"
BCRYPT = "$2b$04$Djkgl9YyKm3KbIT8v2FVxutrUv832mvSB1Bc5j7CFpikREYyJB5mm"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


@pytest.fixture
def configure(tmp_path):
    (tmp_path / "docker").mkdir()
    return lambda **settings: (tmp_path / "docker/config.json").write_text(json.dumps(settings), "utf-8-sig")


@pytest.fixture
def image(registry, name):
    Sample([fresh(), fresh()]).push(registry, name)
    return name


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out crt -subj /CN=test -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def with_password(storage):
    (storage / "htpasswd").write_text(f"{USER}:{BCRYPT}\n")
    with private_registry(storage, auth={"htpasswd": {"realm": "r", "path": str(storage / "htpasswd")}}) as address:
        yield address


def sign(keys, scope):
    def encode(data):
        return base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).rstrip(b"=")

    kind, repository, action = scope.split(":")
    chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert((keys / "crt").read_text())).decode()]
    claims = {"iss": "test", "aud": "a, b", "exp": int(time.time()) + 300}
    claims["access"] = [{"type": kind, "name": repository, "actions": [action]}]
    signed = encode({"typ": "JWT", "alg": "RS256", "x5c": chain}) + b"." + encode(claims)
    signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", keys / "key"], input=signed)
    return (signed + b"." + encode(signature)).decode()


@pytest.fixture
def with_tokens(storage, keys):
    def issue(request):
        form = request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()
        query = dict(parse_qsl(form or urlsplit(request.path).query))
        known = request.headers["Authorization"] == f"Basic {BASIC}" or query.get("refresh_token") == "refresh"
        if query["service"] != "a, b" or not (known or issuer.public):
            return request.reply(401)
        return request.reply(
            200, json.dumps({"access_token" if form else "token": sign(keys, query["scope"])}).encode()
        )

    with Front() as issuer:
        issuer.behave, issuer.public = issue, False
        token = {"realm": f"http://{issuer.address}/token", "service": "a, b", "issuer": "test"}
        with private_registry(storage, auth={"token": token | {"rootcertbundle": str(keys / "crt")}}) as address:
            yield address, issuer


def test_a_password_from_dockers_config(client, with_password, image, configure):
    source = f"docker://{with_password}/{image}"
    with pytest.raises(dsec.PermissionDenied, match=f"there is no login.*docker login {with_password}"):
        client.images.add(source)
    configure(auths={with_password: {"auth": base64.b64encode(b"ann:wrong").decode()}})
    with pytest.raises(dsec.PermissionDenied, match="refuses the login"):
        client.images.add(source)
    configure(auths={f"https://{with_password}/v2/": {"auth": BASIC}})
    assert len(client.images.add(source).layers) == 2
    configure(auths={with_password: {"username": USER, "password": PASSWORD}})
    assert len(client.images.add(source).layers) == 2


@pytest.mark.filterwarnings("ignore:docker-credential-test")
def test_a_credential_helper(client, with_password, image, configure, tmp_path, monkeypatch):
    configure(credHelpers={with_password: "test"})
    with pytest.raises(dsec.PermissionDenied, match="docker-credential-test"):
        client.images.add(f"docker://{with_password}/{image}")
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper = tmp_path / "docker-credential-test"
    helper.write_text(f"""#!/bin/sh\n[ "$1 $(cat)" = "get {with_password}" ] && printf %s '{answer}'\n""")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert client.images.add(f"docker://{with_password}/{image}").layers


def test_a_broken_config_matters_only_where_a_login_does(client, with_tokens, image, tmp_path, configure):
    address, issuer = with_tokens
    (tmp_path / "docker/config.json").write_text("{")
    with pytest.raises(dsec.PermissionDenied, match=r"config\.json cannot be read"):
        client.images.add(f"docker://{address}/{image}")
    issuer.public = True
    assert client.images.add(f"docker://{address}/{image}").layers


@pytest.mark.parametrize("login", [{"auth": BASIC}, {"identitytoken": "refresh"}])
def test_one_token_serves_a_whole_image(client, with_tokens, image, configure, login):
    address, issuer = with_tokens
    configure(auths={address: login})
    assert client.images.add(f"docker://{address}/{image}").layers
    assert len(issuer.seen) == 1


def test_an_expired_token_is_renewed(client, front, image):
    def behave(request):
        if request.path.startswith("/token"):
            valid.append(token := os.urandom(8).hex())
            return request.reply(200, json.dumps({"token": token}).encode())
        if (token := request.headers.get("Authorization", "").removeprefix("Bearer ")) not in valid:
            return request.reply(401, headers={"WWW-Authenticate": f'Bearer realm="http://{front.address}/token"'})
        if "/manifests/" in request.path:
            valid.remove(token)
        return request.forward()

    front.behave, valid = behave, []
    assert client.images.add(f"docker://{front.address}/{image}").layers
    assert front.count("/token") == 2


def test_a_login_does_not_follow_a_redirect(client, registry, front, image, configure):
    def behave(request):
        if request.headers["Authorization"] != f"Basic {BASIC}":
            return request.reply(401, headers={"WWW-Authenticate": 'Basic realm="r"'})
        return request.reply(307, headers={"Location": f"http://{bucket.address}{request.path}"})

    configure(auths={front.address: {"auth": BASIC}})
    front.behave = behave
    with Front(registry) as bucket:
        assert client.images.add(f"docker://{front.address}/{image}").layers
    assert [headers["Authorization"] for _, headers in bucket.seen] == [None] * 4


def test_a_certificate_must_be_trusted(client, storage, keys, image, tmp_path):
    with private_registry(
        storage, http={"tls": {"certificate": str(keys / "crt"), "key": str(keys / "key")}}
    ) as address:
        with pytest.raises(dsec.InvalidRequest, match=r"CERTIFICATE_VERIFY_FAILED.*ca\.crt"):
            client.images.add(f"docker://{address}/{image}")
        (folder := tmp_path / "docker/certs.d" / address).mkdir(parents=True)
        shutil.copy(keys / "crt", folder / "ca.crt")
        assert client.images.add(f"docker://{address}/{image}").layers
