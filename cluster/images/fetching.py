"""Fetches the images that a request names by URL, without letting a client reach the server's own network."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from typing import Any

import aiohttp

from tandem.cluster.images.decoding import ImageError

MAX_FILE_BYTES = 10 << 20
FETCH_SECONDS = 10

AddressRule = Callable[[str], bool]

_MAX_REDIRECTS = 5
_GLOBAL_UNICAST, _NAT64 = ipaddress.ip_network("2000::/3"), ipaddress.ip_network("64:ff9b::/96")
# Older Pythons take part of the first for global. The second is Azure's address for a virtual machine's host.
_NOT_PUBLIC = [ipaddress.ip_network(each) for each in ("192.0.0.0/24", "168.63.129.16/32")]


def is_public(address: str) -> bool:
    """Return whether a numeric address is on the internet. An IPv6 address that wraps an IPv4 one counts as that."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:  # The system would also read such spellings as 127.1 and 0x7f000001.
        return False
    if isinstance(parsed, ipaddress.IPv6Address):
        if parsed.ipv4_mapped or parsed in _NAT64:
            return is_public(str(ipaddress.IPv4Address(parsed.packed[-4:])))
        return parsed in _GLOBAL_UNICAST and parsed.is_global and not (parsed.sixtofour or parsed.teredo)
    return parsed.is_global and not parsed.is_multicast and not any(parsed in each for each in _NOT_PUBLIC)


async def fetch(url: str, allows: AddressRule) -> bytes:
    """Return the file. The rule is applied to the very address of each connection, also after a redirect."""
    refused = False

    def checked_socket(found: tuple[Any, ...]) -> socket.socket:
        nonlocal refused
        family, kind, protocol, _, (address, *_) = found
        if not allows(address):
            refused = True
            raise PermissionError(f"{address} is not a public address")
        return socket.socket(family, kind, protocol)

    connector = aiohttp.TCPConnector(socket_factory=checked_socket)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, auto_decompress=False) as session,
            asyncio.timeout(FETCH_SECONDS),
            session.get(url, headers={"Accept-Encoding": "identity"}, max_redirects=_MAX_REDIRECTS) as response,
        ):
            return await _read(response)
    except ImageError:
        raise
    except TimeoutError:
        raise ImageError(f"was not fetched within {FETCH_SECONDS} seconds") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        cause = "its host has no public address (see --media-allow-private-urls)" if refused else type(error).__name__
        raise ImageError(f"cannot be fetched: {cause}") from None


async def _read(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise ImageError(f"cannot be fetched: its server answered with status {response.status}")
    file = bytearray()
    async for chunk in response.content.iter_any():
        file += chunk
        if max(len(file), response.content_length or 0) > MAX_FILE_BYTES:
            raise ImageError(f"is larger than {MAX_FILE_BYTES >> 20} MiB, which is the limit for a URL")
    return bytes(file)
