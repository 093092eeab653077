"""Checks for an API that would be open without a key."""

from tandem.cluster.config import AppConfig
from tandem.cluster.process.listener import is_loopback, url_of


def exposure_warnings(config: AppConfig, behind_proxy: bool) -> list[str]:
    """It blocks. `behind_proxy` is for a replica that Serve's proxy also routes to."""
    if config.api_key_file:
        return []
    remedy = "api_key_file" if behind_proxy else "--api-key"
    return [
        f"{url_of(*address)} is open beyond this machine with no API key: whoever reaches it can use the model. "
        f"Give {remedy}, or listen on 127.0.0.1."
        for address in (config.listen, _proxy_address() if behind_proxy else None)
        if address and not is_loopback(address[0])
    ]


def _proxy_address() -> tuple[str, int] | None:
    from ray.serve.context import _get_global_client  # Serve has no public way to ask from a replica.

    client = _get_global_client()
    assert client
    if client.get_serve_details()["proxy_location"] == "Disabled":
        return None
    return client.http_config.host, client.http_config.port


def proxy_host(behind_proxy: bool) -> str:
    """Returns the address on which Serve's proxy listens, or loopback if there is no proxy. It blocks."""
    address = _proxy_address() if behind_proxy else None
    return address[0] if address else "127.0.0.1"
