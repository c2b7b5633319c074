"""The plain data that passes between the scheduler and whatever moves pages beside the steps."""

from dataclasses import dataclass

from splitfire.protocol.request import Request, Sources


@dataclass(frozen=True, eq=False)
class Fetch:
    """Fill as many of `pages` as can be, in order. They come after the request's `first` pages."""

    request: Request
    sources: Sources
    space: bytes
    first: int
    pages: list[int]  # from a prefiller, the last may be a partial one
    keys: list[bytes]  # of the full ones
    following: list[int]  # the token after each of those


@dataclass(frozen=True)
class Progress:
    """How far a fetch has come."""

    pages: int = 0
    cached_tokens: int = 0  # how much of the request, from its start, nobody had to compute
    prefilled_s: float | None = None  # when a prefiller computed the last token that it was asked for
    ended: bool = False  # nothing will write to the pages any more


@dataclass(frozen=True)
class Cancel:
    fetch: Fetch


@dataclass(frozen=True, eq=False)
class Offer:
    """The next pages for whoever asked under this name."""

    name: str
    pages: list[int]
    cached_tokens: int
    last: bool


Transfer = Fetch | Cancel | Offer
