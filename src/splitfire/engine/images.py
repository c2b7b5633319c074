"""Turns images into embeddings on the leader, a portion at a time, between the steps of the engine's loop.

The scheduler says which images are needed, and how much of a step each request may spend on them. Files are decoded on
threads. Only one image is in the tower at a time, which bounds the tower's memory on the device. Requests take turns in
it, an image each.
"""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor

from splitfire.kv.memory import Fence, wait_for
from splitfire.models.decoder import Decoder
from splitfire.protocol.request import Image
from splitfire.scheduler.images import Encoding, EncodingWork
from splitfire.towers.base import Work
from splitfire.vision.files import decode

log = logging.getLogger(__name__)

# A hit often ends inside the last image of the turn before, and a pre-empted request needs its images again.
_KEPT_BYTES = 256 << 20
_DECODING_THREADS = 2
_NO_MEMORY = "the GPU has no memory left to encode an image: free some, or lower --kv-memory"
_TOWER_FAILED = "the vision tower could not encode an image, and the worker's log says why"


class ImageEncoder:
    """Embeddings are kept in host memory. Their copies are ordered with the steps, so the host never waits for one."""

    def __init__(self, model: Decoder) -> None:
        assert model.tower and model.vision
        self.encoded = 0  # images so far
        self.wake: Callable[[], None] = lambda: None  # called on any thread, when a file has been decoded
        self._tower = model.tower
        self._vision = model.vision
        self._streams = model.kernels.streams
        self._multiplier = model.config.embedding_multiplier
        # The multiply-adds that take as long as one prompt token, for which each weight is multiplied once.
        self._token_work = max(1.0, model.bytes_read_for_one_token / model.kernels.weight_dtype.itemsize)
        self._threads = ThreadPoolExecutor(_DECODING_THREADS, "image")
        self._kept: LRUCache[tuple[str, bytes], Tensor] = LRUCache(_KEPT_BYTES, lambda tensor: tensor.nbytes)
        self._queue: deque[Encoding] = deque()  # each request's next image, in the order of their turns in the tower
        self._under_way: Work | None = None  # on the first of those
        self._last: Fence = None

    @torch.inference_mode()
    def advance(self, asked: list[EncodingWork]) -> int:
        """Launch the work that the scheduler has asked for. Return its worth in tokens, or 0 if nothing has changed."""
        launched = 0.0
        for encodings, tokens in asked:
            for encoding in encodings:
                launched += self._begin(encoding)
            end = launched + tokens
            for encoding in encodings:
                while launched < end and _is_decoded(encoding):
                    launched += self._work_toward(encoding)
        if launched:
            wait_for(self._last)  # a host that ran far ahead would hold up the steps of requests that arrive meanwhile
            self._last = self._streams.record_event()
        return round(launched)

    def _begin(self, encoding: Encoding) -> bool:
        """Look for the image's embeddings, and return whether they were found. Otherwise see that it is decoded."""
        if encoding.embeddings is not None:
            return False
        encoding.embeddings = self._kept.get(_key(encoding))
        if encoding.embeddings is None and encoding.pixels is None:
            encoding.pixels = self._threads.submit(self._tiles, encoding)
            encoding.pixels.add_done_callback(lambda _: self.wake())
        return encoding.embeddings is not None

    def _tiles(self, encoding: Encoding) -> list[NDArray[np.uint8]]:
        if not encoding.is_wanted:
            return []
        picture = decode(encoding.image.data)
        if self._vision.layout(*picture.size).tokens != encoding.image.tokens:
            raise ValueError("is damaged, since its size is not the one in its header")
        return [np.array(tile) for tile in self._vision.tiles(picture)]

    def _work_toward(self, wanted: Encoding) -> float:
        """Launch one portion of work, and return its worth in tokens. Images that have waited longer come first."""
        if wanted not in self._queue:
            self._queue.append(wanted)
        while not _is_decoded(self._queue[0]):  # it has been encoded, or its request has stopped
            self._queue.popleft()
            self._under_way = None
        encoding = self._queue[0]
        if not self._under_way:
            if self._begin(encoding):
                return 1
            if error := encoding.pixels.exception():
                encoding.failure = "refused", _describe(encoding.image, error)
                return 1
            self._under_way = self._encode(encoding.pixels.result())
        try:
            return max(1, next(self._under_way) / self._token_work)
        except StopIteration as finished:
            self._keep(encoding, finished.value)
        except torch.OutOfMemoryError:
            encoding.failure = "error", _NO_MEMORY
        except Exception:  # The tower changes nothing that steps use, so the other requests can go on.
            log.exception("The vision tower failed on an image of %d tokens", encoding.image.tokens)
            encoding.failure = "error", _TOWER_FAILED
        self._queue.popleft()
        self._under_way = None
        return 1

    def _encode(self, tiles: list[NDArray[np.uint8]]) -> Work:
        embeddings = yield from self._tower.encode(tiles)
        # The model multiplies every embedding by this, but means it only for those of text.
        return self._streams.download(embeddings.div_(self._multiplier))

    def _keep(self, encoding: Encoding, embeddings: Tensor) -> None:
        self.encoded += 1
        encoding.embeddings = embeddings
        encoding.pixels = None
        if embeddings.nbytes <= _KEPT_BYTES:
            self._kept[_key(encoding)] = embeddings


def _is_decoded(encoding: Encoding) -> bool:
    """Tell whether an image waits only for the tower."""
    is_open = encoding.is_wanted and encoding.embeddings is None and not encoding.failure
    return is_open and encoding.pixels.done()


def _key(encoding: Encoding) -> tuple[str, bytes]:
    return encoding.request.salt, encoding.image.digest


def _describe(image: Image, error: BaseException) -> str:
    reason = str(error) if isinstance(error, ValueError) else f"cannot be decoded: {error!r}"
    return f"the image at {image.origin} {reason}"
