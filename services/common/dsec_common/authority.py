"""The keys of a cluster, and the JWTs that nats-server takes as proof of rights.

Every key is derived from one secret, so any process that has the secret signs the same JWTs, byte for byte.

Each token is signed by a key of its own. The account's JWT lists the keys of the valid tokens, and a
server cuts off whoever holds a token whose key leaves the list.
"""

import base64
import functools
import hashlib
import hmac
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import nkeys

from dsec_schemas import rights, stored
from dsec_schemas.projects import MAX_TOKENS, Token

SECRET_FILE = "keys/authority"
"""In the home of each host that runs the control services."""
_HEADER = {"typ": "JWT", "alg": "ed25519-nkey"}
_UNLIMITED = -1


def _base64(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class Key:
    def __init__(self, kind: int, seed: bytes) -> None:
        self._pair = nkeys.from_seed(bytearray(nkeys.encode_seed(seed, kind)))
        self.public: str = self._pair.public_key.decode()

    def sign(self, subject: "Key", name: str, claims: dict[str, Any], **standard: object) -> str:
        body = {"iss": self.public, "sub": subject.public, "name": name, **standard, "nats": claims | {"version": 2}}
        if claims["type"] == "account":  # a server takes two with the same id for the same JWT
            body["jti"] = hashlib.sha256(_compact(body)).hexdigest()
        signed = b".".join(_base64(_compact(part)) for part in (_HEADER, body))
        return b".".join((signed, _base64(self._pair.sign(signed)))).decode()


@functools.lru_cache(2 * MAX_TOKENS)
def _derive(secret: bytes, kind: int, label: str) -> Key:
    return Key(kind, hmac.digest(secret, f"{kind} {label}".encode(), "sha256"))


class Authority:
    def __init__(self, home: Path) -> None:
        stored.check_format(str(home / SECRET_FILE), record := (home / SECRET_FILE).read_bytes())
        self._secret = bytes.fromhex(json.loads(record)["secret"])
        self._operator = _derive(self._secret, nkeys.PREFIX_BYTE_OPERATOR, "operator")
        self.account, self.system = self._account_key("dsec"), self._account_key("system")

    def _account_key(self, label: str) -> Key:
        return _derive(self._secret, nkeys.PREFIX_BYTE_ACCOUNT, label)

    def operator_jwt(self) -> str:
        return self._operator.sign(self._operator, "dsec", {"type": "operator", "system_account": self.system.public})

    def _account_jwt(self, key: Key, name: str, version: int, storage: dict[str, int], **claims: object) -> str:
        limits = dict.fromkeys(("subs", "data", "payload", "imports", "exports", "conn"), _UNLIMITED)
        account = {"type": "account", "limits": limits | storage, **claims}
        return self._operator.sign(key, name, account, iat=version + 1)

    def system_jwt(self) -> str:
        return self._account_jwt(self.system, "system", 0, {})

    def account_jwt(self, tokens: Iterable[str], version: int) -> str:
        """Between two of these, servers keep the one with the higher `version`."""
        storage = dict.fromkeys(("mem_storage", "disk_storage", "streams", "consumer"), _UNLIMITED)
        keys = [self._account_key(f"token {token}").public for token in tokens]
        return self._account_jwt(self.account, "dsec", version, storage, signing_keys=keys)

    def _user_jwt(self, signer: Key, name: str, granted: rights.Rights, expires_at: float | None = None) -> str:
        """A bearer's: whoever shows it needs no key besides."""
        claims = {"type": "user", "bearer_token": True, **dict.fromkeys(("subs", "data", "payload"), _UNLIMITED)}
        if signer not in (self.account, self.system):
            claims["issuer_account"] = self.account.public
        user = _derive(self._secret, nkeys.PREFIX_BYTE_USER, name)
        return signer.sign(user, name, claims | granted, **({"exp": int(expires_at)} if expires_at else {}))

    def token(self, token: Token) -> str:
        """The text of `DSEC_TOKEN`."""
        holder = rights.Holder(token.project, token.role, token.id)
        return self._user_jwt(self._account_key(f"token {token.id}"), holder.name, holder.rights(), token.expires_at)

    def service(self) -> str:
        return self._user_jwt(self.account, "service", {})

    def node(self) -> str:
        return self._user_jwt(self.account, "node", rights.of_node())

    def deputy(self, scope: str) -> str:
        """For a service that drives a caller's sandboxes: it can do that in this scope, and nothing else."""
        holder = rights.Holder.of_scope(scope, "deputy")
        return self._user_jwt(self.account, holder.name, rights.of_deputy(scope, holder.id))

    def system_user(self) -> str:
        """For telling the servers which tokens are valid."""
        return self._user_jwt(self.system, "system", {})
