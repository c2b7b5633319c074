"""A request's progress on this worker. All of it can be rebuilt from the request and its tokens."""

from splitfire.protocol.keys import page_key, root_key
from splitfire.protocol.request import Request


class Sequence:
    def __init__(self, request: Request, space: bytes, page_size: int, arrived_s: float) -> None:
        self.request = request
        self.tokens = request.prompt + request.generated  # committed ones only
        self.limit = len(request.prompt) + request.max_tokens
        self.computed = 0  # tokens whose KV is committed
        self.ahead = 0  # at most this many more are being computed by steps in flight
        self.scored = 0  # prompt logprobs reported so far
        self.slot: int | None = None
        self.pages: list[int] = []
        self.pages_sent = 0  # how many of them the device's page table has
        self.published = 0  # how many of them have been offered to the prefix cache
        self.keys: list[bytes] = []
        self.awaits: bytes | None = None  # the key of a page that another sequence is about to compute
        self.done = False
        self.arrived_s = arrived_s
        self.queued_s: float | None = None
        self.cached_tokens = 0
        self._page_size = page_size
        self._root = root_key(space, request.salt)

    @property
    def planned(self) -> int:
        """An upper bound on the KV length once the steps in flight end. Only the device knows which drafts held."""
        return self.computed + self.ahead

    @property
    def unscored(self) -> int:
        """How many prompt logprobs are still owed."""
        return len(self.request.prompt) - 1 - self.scored if self.request.score_prompt else 0

    @property
    def reusable_pages(self) -> int:
        """How many pages may come from the cache: a position whose logits are needed has to be computed."""
        return (self.scored if self.unscored else len(self.tokens) - 1) // self._page_size

    def hash_full_pages(self) -> None:
        size = self._page_size
        for start in range(len(self.keys) * size, len(self.tokens) - size + 1, size):
            self.keys.append(page_key(self.keys[-1] if self.keys else self._root, self.tokens[start : start + size]))
