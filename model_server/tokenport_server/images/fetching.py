"""Fetches an image from one of the hosts that the operator has named, and from no other."""

import asyncio
from collections.abc import Collection

import aiohttp
from yarl import URL

from tokenport_server.images.decoding import BadImage

_LONGEST_ADDRESS = 16_384  # yarl keeps the last addresses that it has parsed, however long
_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
# A compressed body could unpack to any size.
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "tokenport"}


def allowed_url(address: str, hosts: Collection[str]) -> URL:
    """A host without a port allows only the scheme's own."""
    if len(address) > _LONGEST_ADDRESS:
        raise BadImage(f"its address has over {_LONGEST_ADDRESS:,} characters. Base64 goes in a data: URL.")
    try:
        url = URL(address)
        name, port = (url.host_subcomponent or "").lower(), url.port
    except ValueError:
        raise BadImage("its address is not a URL.") from None
    if url.scheme not in ("http", "https") or not name:
        raise BadImage("its address is not an http or https URL, and the server opens no files. Send its bytes.")
    if f"{name}:{port}" not in hosts and not (name in hosts and url.is_default_port()):
        raise BadImage("its host is not among those that the server's --image-host allows. Send its bytes instead.")
    return url


async def fetch(address: str, hosts: Collection[str], most_bytes: int, deadline: float) -> bytes:
    """`deadline` is on the event loop's clock. Raises BadImage."""
    url = allowed_url(address, hosts)
    try:
        async with asyncio.timeout_at(deadline), aiohttp.ClientSession(auto_decompress=False) as session:
            for _ in range(1 + _MOST_REDIRECTS):
                async with session.get(url, headers=_HEADERS, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _body(response, most_bytes)
                    url = _redirected(url, response.headers["Location"], hosts)
    except TimeoutError:
        raise BadImage("fetching it took longer than the server's --image-fetch-seconds.") from None
    except (aiohttp.ClientError, ValueError):
        raise BadImage("its host could not be reached, or broke off.") from None
    raise BadImage(f"its address redirects more than {_MOST_REDIRECTS} times.")


def _redirected(url: URL, location: str, hosts: Collection[str]) -> URL:
    try:
        return allowed_url(str(url.join(URL(location))), hosts)
    except BadImage:
        raise BadImage("its address redirects to a host that the server's --image-host does not allow.") from None


async def _body(response: aiohttp.ClientResponse, most_bytes: int) -> bytes:
    if response.status != 200:
        raise BadImage(f"its host answered with the status {response.status}.")
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if max(len(body), response.content_length or 0) > most_bytes:
            raise BadImage("fetching it would pass the server's --max-fetched-size.")
    return bytes(body)
