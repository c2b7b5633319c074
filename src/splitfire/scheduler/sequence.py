"""A request's progress on this worker. All of it can be rebuilt from the request and its tokens."""

from collections.abc import Iterable

from splitfire.protocol.keys import OPENER_TOKENS, extend_keys, image_marks, root_key
from splitfire.protocol.request import Event, Request, Sources
from splitfire.scheduler.blocks import HeldBlocks
from splitfire.scheduler.images import PromptImages
from splitfire.scheduler.state import NEXT_STATES, RequestState
from splitfire.scheduler.step import Outcome
from splitfire.scheduler.transfers import Fetch
from splitfire.sizes import cdiv


class Sequence:
    def __init__(
        self, request: Request, namespace: bytes, page_size: int, arrived_s: float, offer_from: int | None = None
    ) -> None:
        self.request = request
        self.priority = request.priority
        self.namespace = namespace
        self.state = RequestState.WAITING
        self._page_size = page_size
        self._root_key = root_key(namespace, request.salt)
        self._image_marks = image_marks(request.images, page_size)

        # A request that is only prefilled here, up to its last token, hands its pages over to another worker.
        self.hands_over = offer_from is not None
        self.offered = offer_from or 0  # pages that the other worker has, or has been offered
        self.offered_snapshot = 0  # the position of the snapshot that the other worker has, in pages

        # Tokens
        self.tokens = request.prompt + request.generated  # only the committed ones
        self.limit = len(self.tokens) if self.hands_over else len(request.prompt) + request.max_tokens
        self.computed = 0  # tokens whose KV is committed
        self.in_flight = 0  # steps in flight are computing at most this many further tokens
        self.scored = 0  # prompt logprobs reported so far
        self.images: PromptImages | None = None

        # The slot and the KV pages
        self.slot: int | None = None
        self.pages: list[int] = []
        self.pages_sent = 0  # pages that the device's page table has
        self.published = 0  # pages that have been offered to the prefix cache
        self.saved = 0  # pages that have been offered to the persistent tiers
        self.blocks: HeldBlocks | None = None  # set while it has a slot, if the model has window or recurrent layers

        # Page keys
        self.keys: list[bytes] = []  # one for each full page that has been hashed
        self.wanted: list[bytes] = []  # the keys whose pages the cache keeps for this request while it is queued
        self.awaits: bytes | None = None  # the key of a page that another sequence is about to compute
        self.shares: list[tuple[list[bytes], int]] = []  # a few other sequences' `keys`, and how many equal ours

        # KV from elsewhere
        self.sources = Sources() if request.score_prompt else request.sources  # the workers that are yet to be tried
        self.fetch: Fetch | None = None  # the fetch that may still write to `pages`
        self.hits: list[tuple[str, int]] = []  # each tier that had some of the prompt, and the token up to which
        self.matched_tokens = 0  # how far cached KV matched, whether or not there was a snapshot to go with it

        # Its place in the queue
        self.serial = 0  # how many sequences arrived before it
        self.uncached_tokens = 0  # an estimate, from when it was queued
        self.blocked_at: int | None = None  # how many sequences had arrived when it first found too few pages
        self.passes = 0  # how often a later request was put before it for having more of its prompt cached

        # History
        self.arrived_s = arrived_s
        self.queued_s: float | None = None  # how long it waited for its first admission
        self.prefilled_s: float | None = None  # when another worker ended its prefill
        self.handoff_s: float | None = None  # from then until its first step here
        self.admissions = 0
        self.failed_steps = 0  # steps that have run out of memory since its last token

    def move_to(self, state: RequestState) -> None:
        assert state in NEXT_STATES[self.state], f"a request cannot go from {self.state.name} to {state.name}"
        self.state = state

    @property
    def planned(self) -> int:
        """An upper bound on the KV length once the steps in flight end. Only the device knows which drafts held."""
        return self.computed + self.in_flight

    @property
    def unplanned(self) -> int:
        """The number of known tokens that no step has taken yet. If there is none, a step in flight is sampling one."""
        end = len(self.tokens) - 1 if self.hands_over else len(self.tokens)
        return max(1, end - self.planned)

    @property
    def demand(self) -> int:
        """How much of the steps' budgets a prompt could use now, for its own tokens and to encode its images."""
        return self.unplanned + (self.images.encoding_tokens(self.planned) if self.images else 0)

    @property
    def is_prefilling(self) -> bool:
        """Whether a sequence that is active has prompt tokens to compute here."""
        if self.state is RequestState.RUNNING:
            return len(self.tokens) - self.planned > 1
        return self.state is RequestState.ADMITTED

    @property
    def unscored(self) -> int:
        """The number of prompt logprobs that have yet to be reported."""
        return len(self.request.prompt) - 1 - self.scored if self.request.score_prompt else 0

    @property
    def reusable_pages(self) -> int:
        """The number of pages that may come from a cache. A position whose logits are needed has to be computed."""
        first_needed = self.scored if self.unscored else len(self.tokens) - 1
        return first_needed // self._page_size

    @property
    def cached_tokens(self) -> int:
        return self.hits[-1][1] if self.hits else 0

    @property
    def anchor(self) -> bytes | None:
        """The last page key that the conversation's next turn is sure to have too."""
        pages = (len(self.request.prompt) - OPENER_TOKENS) // self._page_size
        return self.keys[pages - 1] if pages > 0 else None

    def certain_after(self, count: int) -> int:
        """Return how many tokens are sure to be computed after a further row of `count` tokens, whatever is sampled."""
        end = self.planned + count
        return end if end <= len(self.tokens) else self.computed

    def take(self, outcome: Outcome) -> Event:
        """Append a row's tokens, up to any that ends the request, and return the event that reports them."""
        request = self.request
        event = Event(request.id, prompt_logprobs=outcome.prompt_logprobs)
        is_first_token = len(self.tokens) == len(request.prompt) + len(request.generated)
        if outcome.tokens and is_first_token:
            event.cached_tokens = self.cached_tokens
            event.hits = self.hits
            event.matched_tokens = self.matched_tokens if self.matched_tokens > self.cached_tokens else None
            event.queued_s = self.queued_s
            event.handoff_s = self.handoff_s
        for token in outcome.tokens:
            self.failed_steps = 0
            self.tokens.append(token)
            event.tokens.append(token)
            ends_grammar = outcome.finish and len(event.tokens) == len(outcome.tokens)
            if token in request.stop_ids or ends_grammar:
                event.finish = "stop"
            elif len(self.tokens) == self.limit:
                event.finish = "length"
            if event.finish:
                break
        event.logprobs = outcome.logprobs[: len(event.tokens)]
        self.scored += len(outcome.prompt_logprobs)
        return event

    def count_hits(self, hits: Iterable[tuple[str, int]]) -> None:
        """Record the tiers that supplied the prompt's KV, each with the token up to which it did."""
        if self.admissions != 1:  # finding its own pages again after a pre-emption is not a cache hit
            return
        for tier, end in hits:
            end = min(end, self.computed, len(self.request.prompt))
            if end > self.cached_tokens:
                other_tiers = [hit for hit in self.hits if hit[0] != tier]
                self.hits = [*other_tiers, (tier, end)]

    def count_matched(self, pages: int) -> None:
        if self.admissions == 1:
            self.matched_tokens = max(self.matched_tokens, min(pages * self._page_size, len(self.request.prompt)))

    def hash_full_pages(self) -> None:
        extend_keys(self.keys, self._root_key, self.tokens, self._page_size, self._image_marks)

    def token_after(self, pages: int) -> int:
        return self.tokens[pages * self._page_size]

    def needs_prefiller(self, missing_tokens: float) -> bool:
        """Tell whether the request has a prefill worker, and lacks enough tokens to make asking it worthwhile."""
        return bool(self.sources.prefiller) and missing_tokens > max(self._page_size, self.sources.short_tokens)

    def plan_fetch(self, host_pages: list[int], has_persistent_tiers: bool) -> Fetch | None:
        """Describe the pages to look for beyond the device's cache. The first of them are in `host_pages`."""
        first = self.published
        uses_prefiller = self.needs_prefiller(len(self.tokens) - self.computed)
        if uses_prefiller:
            end = cdiv(len(self.tokens) - 1, self._page_size)
        else:
            known_pages = max(first + len(host_pages), self.sources.held_pages)
            end = self.reusable_pages if has_persistent_tiers else min(known_pages, self.reusable_pages)
        return self.describe_fetch(end, host_pages, uses_prefiller=uses_prefiller) if end > first else None

    def describe_fetch(self, end: int, host_pages: list[int], *, uses_prefiller: bool) -> Fetch:
        """Return a fetch of the pages that the device lacks, up to the index `end`."""
        first = self.published
        sources = self.sources
        if not uses_prefiller:
            sources = Sources(holder=sources.holder, held_pages=sources.held_pages)
        keys = self.keys[first : min(end, self.reusable_pages)]
        return Fetch(
            request=self.request,
            sources=sources,
            namespace=self.namespace,
            first=first,
            pages=self.pages[first:end],
            keys=keys,
            following=[self.token_after(first + 1 + index) for index in range(len(keys))],
            host_pages=host_pages,
        )
