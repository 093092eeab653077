"""The warning for an API that other machines can reach without a key."""

import ipaddress
import socket

from tandem.cluster.config import AppConfig
from tandem.cluster.listener import url_of


def exposure_warnings(config: AppConfig, behind_proxy: bool) -> list[str]:
    """It blocks. `behind_proxy` is for a replica that Serve's proxy also routes to."""
    if config.api_key_file:
        return []
    remedy = "api_key_file" if behind_proxy else "--api-key"
    return [
        f"{url_of(*address)} is open beyond this machine with no API key: whoever reaches it can use the model. "
        f"Give {remedy}, or listen on 127.0.0.1."
        for address in (config.listen, _proxy_address() if behind_proxy else None)
        if address and not _is_loopback(address[0])
    ]


def _proxy_address() -> tuple[str, int] | None:
    from ray.serve.context import _get_global_client  # Serve has no public way to ask from a replica.

    client = _get_global_client()
    assert client
    if client.get_serve_details()["proxy_location"] == "Disabled":
        return None
    return client.http_config.host, client.http_config.port


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
