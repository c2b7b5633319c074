"""Images are fetched only from listed hosts, and within limits. Every host here is a server that the test starts."""

import asyncio
import gzip
import inspect
import ssl
import sys
from subprocess import PIPE
from unittest import mock

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from splitfire import SplitfireError
from splitfire.gateway.requests import image_urls, images
from splitfire.gateway.requests.image_urls import Host, ImageUrls, parse_hosts
from splitfire.text.image_parts import ImagePart

from support.certificates import make_authority, make_certificate
from support.servers import ENV

SECRET = "what only the host knows"


class Site:
    """A server on loopback, which records its requests. The first part of a path names the method that answers."""

    def __init__(self):
        self.requests = []
        self.released = asyncio.Event()
        self.server = RawTestServer(self._answer, host="127.0.0.1")

    @property
    def host(self):
        return f"127.0.0.1:{self.server.port}"

    @property
    def url(self):
        return f"http://{self.host}"

    async def _answer(self, request):
        self.requests.append(request)
        return await getattr(self, request.path.split("/")[1])(request)

    async def image(self, request):
        return web.Response(body=b"image", headers={"Set-Cookie": "session=1", **request.query})

    async def redirect(self, request):
        return web.Response(status=302, headers={"Location": request.query["to"]})

    async def hops(self, request):
        left = int(request.query["left"])
        return web.Response(status=307, headers={"Location": f"?left={left - 1}" if left > 1 else "../image"})

    async def missing(self, request):
        return web.Response(status=404, reason=SECRET, text=SECRET)

    async def nonsense(self, request):
        request.transport.write(f"{SECRET}\r\n\r\n".encode())
        return web.Response()

    async def cut(self, request):
        request.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nabc")
        request.transport.close()
        return web.Response()

    async def mislabelled(self, request):
        return web.Response(text=SECRET, headers={"Content-Encoding": "gzip"})

    async def sized(self, request):
        body = bytes(int(request.query["bytes"]))
        if request.query["how"] == "gzip":
            return web.Response(body=gzip.compress(body), headers={"Content-Encoding": "gzip"})
        response = web.Response(body=body)
        if request.query["how"] == "chunked":
            response.enable_chunked_encoding()
        return response

    async def held(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"ima")
        await self.released.wait()
        await response.write(b"ge")
        return response

    async def has_seen(self, count):
        while len(self.requests) < count:  # noqa: ASYNC110
            await asyncio.sleep(0.001)


def with_sites(test):
    """Run an async test that takes `urls`, the one `site` that is listed, an `unlisted` one, and `monkeypatch`."""

    async def run(monkeypatch):
        site, unlisted = Site(), Site()
        async with site.server, unlisted.server:
            urls = ImageUrls([site.host])
            given = {"urls": urls, "site": site, "unlisted": unlisted, "monkeypatch": monkeypatch}
            await test(**{name: given[name] for name in inspect.signature(test).parameters})
            await urls.close()
        assert not unlisted.requests

    return lambda monkeypatch: asyncio.run(run(monkeypatch))


async def refusal(urls, url):
    with pytest.raises(ValueError, match=r"data URL|scale it down") as caught:
        await urls.fetch(url, "", "")
    assert SECRET not in str(caught.value)
    return str(caught.value)


def test_hosts_as_people_type_them():
    for typed, host in {
        " Images.Example.COM. ": Host("images.example.com", None),
        "example.com:8443": Host("example.com", 8443),
        "HTTPS://example.com/a/b.png?c=d": Host("example.com", None),
        "https://example.com:443": Host("example.com", 443),
        "example.com/": Host("example.com", None),
        "Bücher.example": Host("xn--bcher-kva.example", None),
        "0:0::1": Host("::1", None),
        "[::1]:81": Host("::1", 81),
    }.items():
        assert parse_hosts([typed]) == {host}
    assert {host.name for host in parse_hosts(["a.test, b.test", "", "c.test d.test,"])} == {
        f"{letter}.test" for letter in "abcd"
    }
    for typed in ("*", "*.example.com", ".example.com", "example.com:port", "ftp://example.com", "https://", "a;b"):
        with pytest.raises(SplitfireError, match="--allowed-media-domains"):
            ImageUrls([typed])


@with_sites
async def test_only_listed_hosts_are_asked(urls, site, unlisted):
    assert "--allowed-media-domains" in await refusal(ImageUrls([]), f"{site.url}/image")
    for url, reason in {
        f"{unlisted.url}/image": "a URL on a port of 127.0.0.1, which this server may not fetch from",
        f"http://localhost:{site.server.port}/image": "a URL on localhost,",
        f"http://{unlisted.host}/{site.host}": "may not fetch",
        f"http://{site.host}@{unlisted.host}/image": "user name or password",
        f"http://me:secret@{site.host}/image": "user name or password",
        f"ftp://{site.host}/image": "other than a valid http or https URL",
        "file:///no/such/image.png": "other than a valid http or https URL",
        "http://127.0.0.1:99999/image": "valid",
        "http://[::1/image": "valid",
    }.items():
        assert reason in await refusal(urls, url)
        assert not site.requests
        redirected = await refusal(urls, f"{site.url}/redirect?to={url}")
        assert "redirects to" in redirected and reason in redirected
        site.requests.clear()
    assert "over 8,192 characters" in await refusal(urls, f"{site.url}/image/{'a' * 8192}")


@with_sites
async def test_a_request_keeps_its_spelling_and_has_no_credentials(site, unlisted, monkeypatch):
    monkeypatch.setenv("http_proxy", unlisted.url)
    monkeypatch.setenv("no_proxy", "")
    urls = ImageUrls(["LocalHost"])  # any port will do; aiohttp would keep cookies for a name, but not for an address
    for typed, sent in (("a%2Fb%7E?sig=c%2Fd%3d+e#part", "a%2Fb%7E?sig=c%2Fd%3d+e"), ("my é.png", "my%20%C3%A9.png")):
        assert await urls.fetch(f" HTTP://LOCALHOST:{site.server.port}/image/{typed}\n", "", "") == b"image"
        assert site.requests[-1].raw_path == f"/image/{sent}"
        assert set(site.requests[-1].headers) == {"Host", "Accept", "Accept-Encoding", "User-Agent"}
    await urls.close()


FETCH_EACH = """
import asyncio, sys
from splitfire.gateway.requests.image_urls import ImageUrls

async def main():
    urls = ImageUrls(["127.0.0.1"])
    for url in sys.argv[1:]:
        print(*await asyncio.gather(urls.fetch(url, "", ""), return_exceptions=True))
    await urls.close()

asyncio.run(main())
"""


def test_https_needs_a_trusted_certificate_for_the_host(tmp_path):
    """aiohttp reads the trusted authorities when it is imported, so the fetches take a process."""
    trusted, other = make_authority(tmp_path), make_authority(tmp_path, "other")
    certificates = [
        make_certificate(trusted, "good"),
        make_certificate(trusted, "misnamed", "DNS:another.test"),
        make_certificate(other, "untrusted"),
    ]

    async def fetch_each():
        sites = [Site() for _ in certificates]
        for site, certificate in zip(sites, certificates, strict=True):
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(*certificate)
            await site.server.start_server(ssl=context)
        command = sys.executable, "-c", FETCH_EACH, *(f"https://{site.host}/image" for site in sites)
        env = ENV | {"SSL_CERT_FILE": str(trusted[0])}
        output, _ = await (await asyncio.create_subprocess_exec(*command, env=env, stdout=PIPE)).communicate()
        for site in sites:
            await site.server.close()
        return output.decode().splitlines(), [len(site.requests) for site in sites]

    (fetched, *refusals), requests = asyncio.run(fetch_each())
    assert (fetched, requests) == ("b'image'", [1, 0, 0])
    assert ["certificate is not trusted" in refusal for refusal in refusals] == [True, True]


@with_sites
async def test_limits_and_failures(urls, site, monkeypatch):
    assert await urls.fetch(f"{site.url}/hops?left=3", "", "") == b"image"
    assert "redirected more than 3 times" in await refusal(urls, f"{site.url}/hops?left=4")
    assert "status 404" in await refusal(urls, f"{site.url}/missing")
    for path in ("nonsense", "cut", "mislabelled"):
        assert "damaged or cut short" in await refusal(urls, f"{site.url}/{path}")
    assert "does not speak TLS" in await refusal(urls, f"https://{site.host}/image")

    monkeypatch.setattr(image_urls, "MAX_BYTES", 200_000)
    for how in ("plain", "chunked", "gzip"):
        assert await urls.fetch(f"{site.url}/sized?how={how}&bytes=200000", "", "") == bytes(200_000)
        assert "larger than the limit" in await refusal(urls, f"{site.url}/sized?how={how}&bytes=200001")

    with monkeypatch.context() as patch:
        patch.setattr(image_urls, "FETCH_TIMEOUT_S", 0.05)
        assert "it took over 0.05 s" in await refusal(urls, f"{site.url}/held")
    url = f"{site.url}/image/late"
    await site.server.close()
    await urls.close()  # which drops the connections that it has kept
    assert "cannot be reached" in await refusal(urls, url)


@with_sites
async def test_each_salt_keeps_its_downloads_for_as_long_as_the_host_allows(urls, site):
    async def fetches(path, *salts):
        site.requests.clear()
        assert set(await asyncio.gather(*(urls.fetch(f"{site.url}/{path}", salt, "") for salt in salts))) == {b"image"}
        return len(site.requests)

    assert await fetches("image", "ann", "ann", "ann") == 1
    assert await fetches("image", "ann") == 0
    assert await fetches("image", "bob") == 1
    for directive in ("no-store", "private, No-Cache", "max-age=0"):
        assert await fetches(f"image?Cache-Control={directive}", "ann", "ann") == 2
    assert await fetches("image?Cache-Control=max-age=99999", "ann", "ann") == 1
    urls._cache.expire(urls._cache.timer() + image_urls.CACHE_S)
    assert not urls._cache and not urls._locks and not urls._places_of_tenants


@with_sites
async def test_slow_downloads_hold_up_only_their_own_key_until_every_place_is_taken(urls, site, monkeypatch):
    def begin(key):
        return [asyncio.create_task(urls.fetch(f"{site.url}/held", f"{key}{salt}", key)) for salt in range(6)]

    tasks = begin("ann")
    await site.has_seen(4)
    assert await urls.fetch(f"{site.url}/image", "", "") == b"image"
    assert len(site.requests) == 4 + 1
    for key in ("bob", "cy", "di", "ed"):
        tasks += begin(key)
    await site.has_seen(16 + 1)
    monkeypatch.setattr(image_urls, "QUEUE_TIMEOUT_S", 0.05)
    assert "behind other downloads" in await refusal(urls, f"{site.url}/image/other")
    assert await urls.fetch(f"{site.url}/image", "", "") == b"image"  # a kept download needs no place
    assert len(site.requests) == 16 + 1

    tasks.pop(0).cancel()  # a client that leaves gives its place up
    await site.has_seen(16 + 2)
    site.released.set()
    assert set(await asyncio.gather(*tasks)) == {b"image"}


@with_sites
async def test_only_a_few_of_a_keys_requests_gather_files_at_once(site, monkeypatch):
    def fetch(path, key):
        part = ImagePart("messages[0]", b"", "", read=None, url=f"{site.url}/{path}")
        return asyncio.create_task(reader.fetch([part], "", key))

    monkeypatch.setattr(images, "FETCHING_REQUESTS", 1)
    reader = images.ImageReader(mock.Mock(), [site.host])
    tasks = [fetch("held", "ann"), fetch("image/later", "ann")]
    await fetch("image", "bob")
    await site.has_seen(2)
    assert {request.path for request in site.requests} == {"/held", "/image"}
    site.released.set()
    await asyncio.gather(*tasks)
    await reader.close()
