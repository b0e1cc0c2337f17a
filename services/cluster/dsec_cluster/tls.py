"""The certificates of the bus: the operator's, or those of an authority that the cluster makes for itself."""

import os
import secrets
import ssl
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from dsec_cluster import ClusterError, addresses, programs
from dsec_cluster.state import CA_FILE, Options, State, write_private

AUTHORITY, AUTHORITY_KEY = "tls-ca.pem", "tls-ca.key"
_NEW = ("req", "-x509", "-config", os.devnull, "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc")


@dataclass
class Identity:
    certificate: str
    key: str


def wanted(options: Options) -> bool:
    if options.tls is not None:
        return options.tls
    return bool(options.tls_cert) or not addresses.listening(options).is_loopback


def _make(subject: str, extensions: list[str], *signer: str | Path) -> tuple[str, str]:
    """A new certificate and its key."""
    with tempfile.TemporaryDirectory() as directory:
        certificate, key = Path(directory, "certificate"), Path(directory, "key")
        command: list[str | Path] = ["openssl", *_NEW, "-days", "3650", "-subj", f"/CN={subject}"]
        command += ["-out", certificate, "-keyout", key]
        for extension in ("subjectKeyIdentifier=hash", *extensions):
            command += ["-addext", extension]
        try:
            done = subprocess.run([*command, *signer], env={"PATH": programs.SEARCH_PATH}, capture_output=True)
        except FileNotFoundError:
            raise ClusterError("making a certificate needs openssl 3: apt install openssl") from None
        if done.returncode:
            raise ClusterError(f"openssl could not make a certificate: {os.fsdecode(done.stderr).strip()}")
        return certificate.read_text(), key.read_text()


def authority(keys_dir: Path) -> Path:
    if not (keys_dir / AUTHORITY).exists():
        uses = ["basicConstraints=critical,CA:TRUE,pathlen:0", "keyUsage=critical,keyCertSign"]
        certificate, key = _make(f"dsec authority {secrets.token_hex(4)}", uses)
        write_private(keys_dir / AUTHORITY_KEY, key)
        write_private(keys_dir / AUTHORITY, certificate)
    return keys_dir / AUTHORITY


def _issue(state: State) -> Identity:
    """Made anew at each start, for the names that the host then has. A server is a client too, on a route."""
    hosts = {addresses.advertised(state.options), addresses.listening(state.options).host, addresses.LOOPBACK}
    if state.options.http:
        hosts.add(addresses.parse(state.options.http).host)
    names = sorted(f"{'IP' if addresses.Address(host).ip else 'DNS'}:{host}" for host in {*hosts, "localhost"})
    uses = [
        "basicConstraints=critical,CA:FALSE",
        "keyUsage=critical,digitalSignature",
        "extendedKeyUsage=serverAuth,clientAuth",
        "authorityKeyIdentifier=keyid",
        f"subjectAltName={','.join(names)}",
    ]
    made = _make("dsec server", uses, "-CA", authority(state.keys_dir), "-CAkey", state.keys_dir / AUTHORITY_KEY)
    paths = state.run_dir / "server.pem", state.run_dir / "server.key"
    for path, text in zip(paths, made, strict=True):
        write_private(path, text)
    return Identity(*map(str, paths))


def _read_authority(path: str | Path) -> str:
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, TypeError, ValueError):
        raise ClusterError(f"{path} holds no certificate in PEM form") from None
    if "PRIVATE KEY" in text:
        raise ClusterError(f"{path} holds a private key; --tls-ca goes to every client, so give the certificate alone")
    return text


def trust(state: State, text: str | None) -> None:
    """Record what this home's services and clients trust. None stands for the system's authorities."""
    path = state.home / CA_FILE
    if text:
        write_private(path, text)
    else:
        path.unlink(missing_ok=True)
    state.ca = str(path) if text else None


def prepare(state: State) -> Identity | None:
    options = state.options
    if not wanted(options):
        trust(state, None)
        return None
    if not (options.tls_cert and options.tls_key):
        trust(state, _read_authority(authority(state.keys_dir)))
        return _issue(state)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.tls_cert, options.tls_key, password="")
    except ssl.SSLError as error:
        raise ClusterError(
            f"{options.tls_cert} and {options.tls_key} are not a certificate and its unencrypted key in PEM form"
            f" ({error.reason or 'unreadable'})"
        ) from None
    trust(state, _read_authority(options.tls_ca) if options.tls_ca else None)
    return Identity(options.tls_cert, options.tls_key)
