"""Check the certificate of a server that Sentinel or Cluster gave by its IP address."""

import ssl
from collections.abc import Mapping
from typing import Any

from penchant.stores.redis.url import RedisUrl


def accepting_names(base: type, url: RedisUrl) -> Any:
    """A subclass of a TLS connection that also accepts a certificate for any host in `url`.

    An ordinary certificate holds DNS names only, and redis-py has no setting for the name to check.
    """
    url_names = [host for host, _ in url.hosts]
    accepted: dict[str, str] = {}  # by host, to be tried first

    class DiscoveredTlsConnection(base):
        async def _connect(self) -> None:
            names: list[Any] = list(
                dict.fromkeys([accepted.get(self.host, self.host), self.host, *url_names])
            )
            for name in names:
                self._certified_name = name
                try:
                    await super()._connect()
                except ssl.SSLCertVerificationError:
                    if name == names[-1]:
                        raise
                else:
                    accepted[self.host] = name
                    return

        def _connection_arguments(self) -> Mapping[str, Any]:
            return {**super()._connection_arguments(), "server_hostname": self._certified_name}

    return DiscoveredTlsConnection
