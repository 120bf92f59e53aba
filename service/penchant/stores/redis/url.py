"""The forms of a Redis URL. No message here repeats any part of one, because it may hold a password."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from penchant.errors import UserError

Address = tuple[str, int]

TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
URL = re.compile(
    r"(?P<scheme>redis(?P<tls>s)?(?:\+(?P<topology>sentinel|cluster))?)://"
    r"(?:(?P<username>[^:]*):(?P<password>.*)@)?"
    r"(?P<hosts>[^/?@]+)(?P<path>/[^?@]*)?(?:\?(?P<query>[^@]*))?"
)
HOST = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))(?::([0-9]{1,5}))?")
FORMS = {
    "standalone": ("redis://[USER:PASSWORD@]HOST[:PORT][/DB]", r"/?(?P<db>[0-9]{0,5})"),
    "sentinel": (
        "redis+sentinel://[USER:PASSWORD@]HOST[:PORT],.../NAME[/DB]",
        r"/(?P<service>[^/]+)/?(?P<db>[0-9]{0,5})",
    ),
    "cluster": ("redis+cluster://[USER:PASSWORD@]HOST[:PORT],...", r"/?(?P<db>0?)"),
}


@dataclass(frozen=True)
class RedisUrl:
    description: str
    topology: str
    hosts: list[Address]
    service: str
    db: int
    tls: dict[str, str] | None
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    sentinel_password: str | None = field(repr=False)


def parse_url(url: str) -> RedisUrl:
    parts = URL.fullmatch(url)
    topology = (parts and parts["topology"]) or "standalone"
    form, path_pattern = FORMS[topology]
    malformed = UserError(f"the store's URL is malformed: write it as {form}")
    if not parts or not (path := re.fullmatch(path_pattern, parts["path"] or "")):
        raise malformed

    hosts = []
    for text in parts["hosts"].split(","):
        if not (host := HOST.fullmatch(text)) or int(host[3] or 0) > 65535:
            raise malformed
        hosts.append((host[1] or host[2], int(host[3] or (26379 if topology == "sentinel" else 6379))))
    if topology == "standalone" and len(hosts) > 1:
        raise malformed

    options = dict(parse_qsl(parts["query"] or "", keep_blank_values=True))
    if options.keys() - set(TLS_OPTIONS if parts["tls"] else ()):
        raise UserError(
            f"the store's URL has an unknown option: only rediss URLs take any, and they are "
            f"{', '.join(TLS_OPTIONS)}"
        )
    for name, file in options.items():
        if not Path(file).is_file():
            raise UserError(f"the file that the store's URL gives as {name} does not exist")
    return RedisUrl(
        description=f"{parts['scheme']}://{parts['hosts']}{parts['path'] or ''}",
        topology=topology,
        hosts=hosts,
        service=unquote(path.groupdict().get("service", "")),
        db=int(path["db"] or 0),
        tls=options if parts["tls"] else None,
        username=unquote(parts["username"] or "") or None,
        password=unquote(parts["password"] or "") or os.environ.get("PENCHANT_STORE_PASSWORD") or None,
        sentinel_password=os.environ.get("PENCHANT_SENTINEL_PASSWORD") or None,
    )
