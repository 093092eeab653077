"""A guard that keeps a shard on loopback from sending DNS queries.

torch's store looks up the name of the address that it connects to, ::ffff:127.0.0.1, which /etc/hosts seldom has.
The query would leave the machine, and where nothing answers, each start would wait for it to time out.
"""

import ctypes
import ipaddress


def keep_lookups_local(host: str) -> None:
    """Resolve names only from /etc/hosts from now on, if `host` is on loopback. Only glibc supports this."""
    configure = getattr(ctypes.CDLL(None), "__nss_configure_lookup", None)
    if configure and ipaddress.ip_address(host).is_loopback:
        configure(b"hosts", b"files")
