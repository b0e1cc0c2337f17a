"""The credentials that let another host take part, each as one line of text.

A node's holds a service's login and the authority to trust. A control host's holds all the cluster's keys.
"""

import base64
import dataclasses
import json
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from dsec_cluster import ClusterError, bus, credentials, tls
from dsec_cluster.state import Options, State, make_directory, write_private
from dsec_schemas import stored
from dsec_schemas.home import ACCESS_FILE

PREFIX = "dsec1."
MAX_SIZE = 2**20


@dataclass
class Credential:
    login: str = ""
    """For a node's services."""
    tls: bool = False
    ca: str | None = None
    keys: dict[str, str] = field(default_factory=dict)
    """The files of the home's keys directory, by name."""

    def __str__(self) -> str:
        packed = zlib.compress(json.dumps(dataclasses.asdict(self)).encode())
        return PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def parse(text: str) -> Credential:
    text = "".join(text.split())  # a terminal or a mail may have broken the line
    if (other := re.match(r"dsec(\d{1,9})\.", text)) and other[0] != PREFIX:
        raise ClusterError(str(stored.other_format("the credential", int(other[1]))))
    try:
        unpacker = zlib.decompressobj()
        record = unpacker.decompress(base64.urlsafe_b64decode(text.removeprefix(PREFIX) + "=="), MAX_SIZE)
        if text.startswith(PREFIX) and unpacker.eof:
            return Credential(**json.loads(record))
    except (ValueError, TypeError, zlib.error):
        pass
    raise ClusterError("that is not a whole credential; `dsec node credential` prints one on a control host")


def read_keys(keys_dir: Path) -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted(keys_dir.iterdir()) if not path.name.startswith(".")}


def adopt_keys(keys_dir: Path, keys: dict[str, str]) -> None:
    if not keys:
        raise ClusterError("that is a node's credential; a control host needs `dsec node credential --control`")
    make_directory(keys_dir)
    ours = read_keys(keys_dir)
    if any(ours.get(name, text) != text for name, text in keys.items()):
        raise ClusterError(f"{keys_dir.parent} holds another cluster's keys; set DSEC_HOME to a new directory")
    for name in keys.keys() - ours.keys():
        write_private(keys_dir / Path(name).name, keys[name])


def issue(home: Path, control: bool) -> Credential:
    """A control host's credential may come before the first start, because three hosts need it to start at all."""
    started = State.load(home)
    state = started or State(home, "", Options())
    if state.options.join or not (control or state.keys_dir.is_dir()):
        raise ClusterError(f"{home} has no cluster's keys; run this where `dsec up` runs")
    make_directory(state.keys_dir)
    granted = credentials.prepare(state)
    if not started:
        (home / ACCESS_FILE).unlink()  # it has no address yet
    if control:
        bus.route_password(state.keys_dir)
        tls.authority(state.keys_dir)
        return Credential(keys=read_keys(state.keys_dir))
    ca = state.ca if started else tls.authority(state.keys_dir)
    secure = not started or tls.wanted(state.options)
    return Credential(granted.node, secure, Path(ca).read_text() if ca else None)
