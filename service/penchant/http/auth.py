"""Who may ask: API keys, and the checks that keep a foreign web page out."""

import hashlib
import hmac
import os
from enum import IntEnum
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path

from penchant.errors import UserError
from penchant.serving.refusals import Refusal
from penchant.serving.settings import Settings, listed

LONGEST_HOST = 260
CLUSTER_SUFFIXES = (".svc", ".cluster.local")

Headers = dict[bytes, bytes]


class Access(IntEnum):
    SCORE = 1
    FULL = 2  # reads histories, writes and deletes


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._digests = [
            (hashlib.sha256(key.encode()).digest(), access)
            for access, variable, file in (
                (Access.SCORE, "PENCHANT_SCORING_KEYS", settings.scoring_keys_file),
                (Access.FULL, "PENCHANT_API_KEYS", settings.api_keys_file),
            )
            for key in listed(os.environ.get(variable, "")) + _keys_in(file)
        ]
        self.has_keys = bool(self._digests)
        self._exposed = not _is_loopback(settings.host)
        self._in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ
        self._allowed_hosts = set(listed(settings.allowed_hosts.lower()))
        self._loopback_only = not self.has_keys and not settings.allow_anonymous
        if self._exposed and self._loopback_only:
            raise UserError(
                f"--host {settings.host} lets other machines read and delete histories. "
                "Set PENCHANT_API_KEYS, or pass --allow-anonymous"
            )
        self._check_host = lru_cache(256)(self._check_host_anew)

    def check_site(self, headers: Headers, local_address: str) -> None:
        host = headers.get(b"host", b"localhost")
        self._check_host(host[:LONGEST_HOST], local_address)
        if (origin := headers.get(b"origin")) is not None:
            page = origin.partition(b"://")[2]
            if page != host and _host_name(page) not in self._allowed_hosts:
                raise Refusal("foreign_origin", "Origin: pages of other sites may not call this server")

    def check_key(self, needed: Access, headers: Headers) -> Access:
        """What the caller may do, which is at least what is needed."""
        if not self.has_keys:
            return Access.FULL
        granted = self._granted(headers.get(b"authorization", b""))
        if granted < needed:
            raise Refusal("weak_key", "this key may only score. Use one of PENCHANT_API_KEYS")
        return granted

    def _granted(self, authorization: bytes) -> Access:
        scheme, _, key = authorization.partition(b" ")
        # Digests are all of one length and all are compared, so the time says nothing about any key.
        digest = hashlib.sha256(key.strip()).digest()
        matches = [access for known, access in self._digests if hmac.compare_digest(known, digest)]
        if not matches or scheme.lower() != b"bearer":
            raise Refusal("no_key", "send a valid API key, as `Authorization: Bearer KEY`")
        return max(matches)

    def _check_host_anew(self, host: bytes, local_address: str) -> None:
        # By the connection too: another ASGI server may run the application, on an address of its choice.
        from_outside = _is_address(local_address) and not _is_loopback(local_address)
        if from_outside and self._loopback_only:
            raise Refusal(
                "no_key", "set PENCHANT_API_KEYS or PENCHANT_ALLOW_ANONYMOUS to serve other machines"
            )
        if len(host) == LONGEST_HOST or not self._is_ours(_host_name(host), local_address, from_outside):
            raise Refusal("foreign_host", "Host: not a name of this server. Add it to --allowed-hosts")

    def _is_ours(self, name: str, local_address: str, from_outside: bool) -> bool:
        """A foreign page can point its own domain at this server, so names anyone can own are refused."""
        if name in ("localhost", local_address) or name.endswith(".localhost") or _is_address(name):
            return True
        if name in self._allowed_hosts or "*" in self._allowed_hosts:
            return True
        return (self._exposed or from_outside) and (
            self.has_keys
            or "." not in name
            or name.endswith(CLUSTER_SUFFIXES)
            # `service.namespace` looks like any domain. A browser comes by port-forward, on loopback.
            or (self._in_cluster and from_outside)
        )


def _keys_in(file: Path | None) -> list[str]:
    if file is None:
        return []
    try:
        keys = listed(file.read_text(encoding="utf-8-sig", errors="replace").replace("\n", ","))
    except OSError as error:
        raise UserError(f"cannot read the keys in {file}: {error.strerror}") from error
    if not keys:
        raise UserError(f"{file} holds no key. Write one key a line")
    return keys


def _host_name(host: bytes) -> str:
    text = host.decode("latin-1").lower()
    return text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0].removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _is_loopback(host: str) -> bool:
    return host == "localhost" or (_is_address(host) and ip_address(host).is_loopback)
