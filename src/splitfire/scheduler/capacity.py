"""The fixed limits within which a scheduler plans its steps."""

from dataclasses import dataclass

from splitfire.protocol.groups import CacheGroups
from splitfire.sizes import cdiv


@dataclass(frozen=True)
class Capacity:
    pages: int  # KV pages on the device
    page_size: int  # tokens in a page
    slots: int  # requests that can run at once
    step_tokens: int  # tokens in one step, over all of its requests
    context: int  # tokens in one request, prompt and answer together
    drafts: int = 0  # draft tokens for one request in one step
    step_drafts: int = 0  # draft tokens in one step, over all of its requests
    looks_ahead: bool = False  # a page's last row of KV depends on the token after the page, as a draft head's does
    stages: int = 1  # pipeline stages; the running requests are dealt among that many steps
    replicas: int = 1  # data-parallel replicas, which each have all of these limits and take every step together
    paced: bool = False  # prompts get a smaller part of a step while other requests are streaming
    min_shared_pages: int = 0  # the fewest common pages worth reading once for several rows; 0 if the kernels cannot
    groups: CacheGroups | None = None  # None if every layer caches every token
    reads_images: bool = False
    whole_images: bool = False  # an image's tokens attend to each other both ways, so no row may end among them
    image_tokens: int = 0  # the part of `step_tokens` that only such an image may take, so that one always fits

    @property
    def budget_tokens(self) -> int:
        """The most tokens in a step that has no whole image."""
        return self.step_tokens - self.image_tokens

    def request_pages(self, tokens: int) -> int:
        """Return how many pages a request of that length needs."""
        return self.groups.request_pages(tokens) if self.groups else cdiv(tokens, self.page_size)

    @property
    def longest_request(self) -> int:
        """The most tokens of a request that has all of the pages to itself."""
        return self.groups.longest_request(self.pages) if self.groups else self.pages * self.page_size
