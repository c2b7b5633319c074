"""Turns the images of a conversation into those of a request: fetches, checks and hashes them, but decodes none."""

import asyncio
import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cachetools import LRUCache

from splitfire.api.job import Job
from splitfire.api.pictures import file_source
from splitfire.fair_pool import stop_if_cancelled
from splitfire.gateway.requests.image_urls import ImageUrls
from splitfire.protocol.request import Image
from splitfire.sizes import format_size
from splitfire.text.conversation import Conversation
from splitfire.text.encoder import EncodedPrompt
from splitfire.text.image_parts import ImagePart, image_error
from splitfire.text.image_tokens import Expansion, ImageTokens
from splitfire.vision.files import ImageFile, inspect

MAX_TOTAL_BYTES = 64 << 20  # of a request's files; a body has room for less, so only fetched files can reach it
MAX_SENT_BYTES = 256 << 20  # the same, times the request's choices, each of which is sent to the worker with them
MEMORY_BYTES = 256 << 20
_ENTRY_BYTES = 600  # what a cached file costs beside its data
_FETCHES_AT_ONCE = 8
FETCHING_REQUESTS = 32  # of one API key; each holds its files until it has them all
FETCHING_S = 60.0  # for all of a request's URLs


@dataclass(frozen=True)
class CheckedImage:
    origin: str
    file: ImageFile
    digest: bytes  # as in `Image`
    expansion: Expansion


class ImageReader:
    """Remembers the files that it has checked, so that an image that is sent again costs only a hash.

    Any thread may call `check` and `place`.
    """

    def __init__(self, tokens: ImageTokens, hosts: Sequence[str] = ()) -> None:
        """`hosts` are those from which an image's URL may be fetched."""
        self.fingerprint = tokens.fingerprint
        self._tokens = tokens
        self._urls = ImageUrls(hosts)
        self._places_of_tenants: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._files: LRUCache[tuple[str, bytes], ImageFile] = LRUCache(MEMORY_BYTES, _size)

    async def close(self) -> None:
        await self._urls.close()

    async def fetch(self, parts: Sequence[ImagePart], salt: str, tenant: str) -> None:
        """Fetch the files of the parts that are URLs. The first failure stops the other fetches."""
        deadline_s = asyncio.get_running_loop().time() + FETCHING_S
        # Every request that is ahead of this one has an earlier deadline, so the wait ends in time.
        async with self._places_of_tenants.setdefault(tenant, asyncio.Semaphore(FETCHING_REQUESTS)):
            await self._fetch_all(parts, salt, tenant, deadline_s)

    async def _fetch_all(self, parts: Sequence[ImagePart], salt: str, tenant: str, deadline_s: float) -> None:
        waiting = iter([part for part in parts if part.url])
        total_bytes = 0

        async def fetch_waiting() -> None:
            nonlocal total_bytes
            for part in waiting:
                assert part.url
                try:
                    async with asyncio.timeout_at(deadline_s):
                        data = await self._urls.fetch(part.url, salt, tenant)
                except TimeoutError:
                    reason = f"was not fetched within the {FETCHING_S:g} s that a request's URLs have: send data URLs"
                    raise image_error(part.origin, reason) from None
                except ValueError as error:
                    raise image_error(part.origin, error) from None
                total_bytes += len(data)
                _check_total(total_bytes, part.origin)
                part.key, part.read = await asyncio.to_thread(file_source, data)

        tasks = [asyncio.create_task(fetch_waiting()) for _ in range(_FETCHES_AT_ONCE)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def check(self, parts: Sequence[ImagePart], salt: str, choices: int = 1) -> list[CheckedImage]:
        """Check the images in a prompt. Raises RequestError, which names the first that is bad or past a limit."""
        checked = []
        total_bytes = 0
        for part in parts:
            stop_if_cancelled()
            try:
                file = self._file(part, salt)
                expansion = self._tokens.expansion(file.width, file.height)
            except ValueError as error:
                raise image_error(part.origin, error) from None
            total_bytes += len(file.data)
            _check_total(total_bytes, part.origin, choices)
            digest = hashlib.sha256(self.fingerprint.encode() + file.digest).digest()
            checked.append(CheckedImage(part.origin, file, digest, expansion))
        return checked

    def place(
        self, checked: Sequence[CheckedImage], prompt: EncodedPrompt, context: int
    ) -> tuple[EncodedPrompt, list[Image]]:
        """Return the prompt with the images' tokens in it, and the images as a worker takes them."""
        prompt, all_runs = self._tokens.expand(prompt, [image.expansion for image in checked], context)
        images = [
            Image(image.digest, image.file.data, runs, image.expansion.columns, image.origin)
            for image, runs in zip(checked, all_runs, strict=True)
        ]
        return prompt, images

    def _file(self, part: ImagePart, salt: str) -> ImageFile:
        with self._lock:
            file = self._files.get((salt, part.key))
        if file is None:
            assert part.read, "a URL is fetched first"
            file = inspect(part.read())
            with self._lock:
                self._files[salt, part.key] = file
        part.read = lambda: file.data  # The conversation is kept until its answer ends, but need not keep the base64.
        return file


def images_to_fetch(job: Job) -> list[ImagePart]:
    conversations = [prompt for prompt in job.prompts[:1] if isinstance(prompt, Conversation)]
    return [part for conversation in conversations for part in conversation.images if not part.read]


def _check_total(total_bytes: int, origin: str, choices: int = 1) -> None:
    if total_bytes > MAX_TOTAL_BYTES:
        limit = format_size(MAX_TOTAL_BYTES)
        raise image_error(origin, f"takes the request's images past {limit} in all: leave out older images")
    if total_bytes * choices > MAX_SENT_BYTES:
        raise image_error(origin, f"takes the size of the images, times n, past {format_size(MAX_SENT_BYTES)}: lower n")


def _size(file: ImageFile) -> int:
    return _ENTRY_BYTES + len(file.data)
