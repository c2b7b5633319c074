"""Fetches the images that requests name by URL, from the hosts that the operator has listed and from no others."""

import asyncio
import hashlib
import ipaddress
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit
from weakref import WeakValueDictionary

import aiohttp
from cachetools import TLRUCache
from yarl import URL

from splitfire.errors import SplitfireError
from splitfire.version import VERSION
from splitfire.vision.files import MAX_BYTES, TOO_MANY_BYTES

FLAG = "--allowed-media-domains"
MAX_URL_LENGTH = 8192
MAX_REDIRECTS = 3
FETCH_TIMEOUT_S = 10.0  # for one image, with its redirects
QUEUE_TIMEOUT_S = 20.0  # for the wait until its fetch may begin
MAX_FETCHES = 16
MAX_FETCHES_FOR_TENANT = 4  # so that one API key's slow URLs do not hold up the others'
CACHE_BYTES = 128 << 20
CACHE_S = 60.0

_CURE = "send the image as a data URL"
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "Accept": "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
    "User-Agent": f"splitfire/{VERSION}",
}


class Host(NamedTuple):
    name: str
    port: int | None  # None stands for any port


class _Download(NamedTuple):
    data: bytes
    lifetime_s: float


def parse_hosts(entries: Sequence[str]) -> frozenset[Host]:
    """Read hosts as people type them: in any letter case, with a port, as a pasted URL, or several in one entry."""
    return frozenset(_parse_host(text) for entry in entries for text in entry.replace(",", " ").split())


class ImageUrls:
    """Belongs to one event loop. Each ValueError has a reason that completes the sentence "the image at ..."."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = parse_hosts(hosts)
        self._session: aiohttp.ClientSession | None = None
        self._cache: TLRUCache[bytes, _Download] = TLRUCache(
            CACHE_BYTES,
            ttu=lambda _, download, now: now + download.lifetime_s,
            getsizeof=lambda download: len(download.data) + 1024,  # an empty file's entry takes memory too
        )
        self._places = asyncio.Semaphore(MAX_FETCHES)
        # An entry of these lasts only while some fetch refers to it.
        self._places_of_tenants: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def fetch(self, url: str, salt: str, tenant: str) -> bytes:
        """Return the file. Requests with one salt share their recent downloads, and learn nothing of another salt's."""
        target = self._allowed(url.strip(), "is")
        key = hashlib.sha256(repr((salt, str(target))).encode()).digest()
        lock = self._locks.setdefault(key, asyncio.Lock())  # requests that arrive together fetch a URL once
        places_of_tenant = self._places_of_tenants.setdefault(tenant, asyncio.Semaphore(MAX_FETCHES_FOR_TENANT))
        try:
            async with asyncio.timeout(QUEUE_TIMEOUT_S) as queueing, lock:
                if download := self._cache.get(key):
                    return download.data
                async with places_of_tenant, self._places:
                    queueing.reschedule(None)
                    download = await self._download(target)
                self._cache[key] = download
                return download.data
        except TimeoutError:
            raise ValueError(f"waited {QUEUE_TIMEOUT_S:g} s behind other downloads: try again, or {_CURE}") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    def _allowed(self, text: str, verb: str) -> URL:
        """Parse a URL that may be fetched. A refusal begins with `verb`, and shows no more of the URL than its host."""
        if len(text) > MAX_URL_LENGTH:
            raise ValueError(f"{verb} a URL of over {MAX_URL_LENGTH:,} characters: shorten it, or {_CURE}")
        try:
            url = URL(text)
            name = _host_name(url)
            parts = urlsplit(text)
            # yarl would spell the escapes anew, which breaks the signature of a signed URL.
            path, query = (quote(part, safe="%/?:@!$&'()*+,;=[]") for part in (parts.path, parts.query))
        except ValueError:
            raise ValueError(f"{verb} something other than a valid http or https URL: {_CURE}") from None
        if url.user is not None or url.password is not None:
            raise ValueError(f"{verb} a URL with a user name or password, which the server does not pass on: {_CURE}")
        if not self._hosts & {Host(name, None), Host(name, url.port)}:
            place = f"a port of {name}" if any(host.name == name for host in self._hosts) else name
            raise ValueError(
                f"{verb} a URL on {place}, which this server may not fetch from: "
                f"{_CURE}, or have the operator list it in {FLAG}"
            )
        # The address is rebuilt from what was checked, so that no other parser can find another host in it.
        return URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)

    async def _download(self, url: URL) -> _Download:
        if not self._session:
            # Without `trust_env`, aiohttp reads neither .netrc nor the environment's proxies.
            self._session = aiohttp.ClientSession(headers=_HEADERS, cookie_jar=aiohttp.DummyCookieJar())
        try:
            async with asyncio.timeout(FETCH_TIMEOUT_S):
                return await self._follow(self._session, url)
        except TimeoutError:
            cause = f"it took over {FETCH_TIMEOUT_S:g} s"
        except aiohttp.ClientSSLError:
            cause = "its host's certificate is not trusted, or the host does not speak TLS"
        except aiohttp.ClientConnectorError:
            cause = "its host cannot be reached"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):  # their texts may quote the reply
            cause = "its host's reply was damaged or cut short"
        raise _not_fetched(cause)

    async def _follow(self, session: aiohttp.ClientSession, url: URL) -> _Download:
        lifetime_s = CACHE_S
        for _ in range(MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                lifetime_s = min(lifetime_s, _lifetime_s(response))
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return _Download(await _read_body(response), lifetime_s)
                try:
                    location = urljoin(str(url), response.headers["Location"])
                except ValueError:
                    raise _not_fetched("its host redirects to a URL that is not valid") from None
                url = self._allowed(location, "redirects to")
        raise _not_fetched(f"it is redirected more than {MAX_REDIRECTS} times")


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise _not_fetched(f"its host answered with status {response.status}")
    if (response.content_length or 0) > MAX_BYTES:
        raise ValueError(TOO_MANY_BYTES)
    body = bytearray()
    async for part in response.content.iter_chunked(1 << 16):  # aiohttp decompresses only as fast as this reads
        body += part
        if len(body) > MAX_BYTES:
            raise ValueError(TOO_MANY_BYTES)
    return bytes(body)


def _lifetime_s(response: aiohttp.ClientResponse) -> float:
    """Return how long a reply's host lets it be reused. A camera's latest picture, for example, may not be."""
    directives = ",".join(response.headers.getall("Cache-Control", [])).lower()
    if "no-store" in directives or "no-cache" in directives:
        return 0
    max_age = re.search(r"max-age=([0-9]{1,12})", directives)
    return int(max_age[1]) if max_age else CACHE_S


def _not_fetched(cause: str) -> ValueError:
    return ValueError(f"could not be fetched, because {cause}: check the URL, or {_CURE}")


def _host_name(url: URL) -> str:
    """Return the one spelling of an http or https URL's host. Raises ValueError if it has none."""
    name = (url.raw_host or "").removesuffix(".")
    if url.scheme not in ("http", "https"):
        raise ValueError(url.scheme)
    if re.fullmatch(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*", name):
        return name
    return ipaddress.IPv6Address(name).compressed


def _parse_host(text: str) -> Host:
    if "*" in text:
        raise SplitfireError(f"{FLAG} takes no wildcards, as in {text!r}: list each host by its full name")
    address = text
    if "://" not in text:
        is_bare_ipv6 = text.count(":") > 1 and not text.startswith("[")
        address = f"http://[{text}]" if is_bare_ipv6 else f"http://{text}"
    try:
        url = URL(address)
        return Host(_host_name(url), url.explicit_port)
    except ValueError:
        raise SplitfireError(f"{FLAG} {text!r} is not a host: write it like example.com or example.com:8443") from None
