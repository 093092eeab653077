"""Warns when the API is reachable from other machines without a key."""

from tandem.cluster.config import AppConfig
from tandem.cluster.process.listener import is_loopback, url_of
from tandem.cluster.ray_compat import proxy_address


def exposure_warnings(config: AppConfig, behind_proxy: bool) -> list[str]:
    """Return a warning for each open address. `behind_proxy` adds Serve's proxy. This call blocks."""
    if config.api_key_file:
        return []
    remedy = "api_key_file" if behind_proxy else "--api-key"
    return [
        f"{url_of(*address)} is open beyond this machine with no API key: whoever reaches it can use the model. "
        f"Give {remedy}, or listen on 127.0.0.1."
        for address in (config.listen, proxy_address() if behind_proxy else None)
        if address and not is_loopback(address[0])
    ]


def proxy_host(behind_proxy: bool) -> str:
    """Return the host on which Serve's proxy listens, or loopback if there is no proxy. This call blocks."""
    address = proxy_address() if behind_proxy else None
    return address[0] if address else "127.0.0.1"
