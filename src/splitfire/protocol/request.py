"""Defines a request, which is a resumable value made of tokens, and the events that answer a request."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# "refused" is the request's fault, "error" is the engine's, and "lost" means that no worker is left to carry on.
FinishReason = Literal["stop", "length", "refused", "error", "lost"]
# These ranges are checked as a message is decoded.
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Factor = Annotated[float, Meta(ge=0, le=100)]
_Offset = Annotated[float, Meta(ge=-100, le=100)]


class Sampling(Struct, frozen=True):
    """How to choose each token. Every value is resolved and checked; the defaults change nothing."""

    seed: int = 0
    temperature: _Factor = 1.0  # 0 is greedy
    top_p: _Fraction = 1.0
    top_k: Count = 0  # 0 keeps every token
    min_p: _Fraction = 0.0
    presence_penalty: _Offset = 0.0
    frequency_penalty: _Offset = 0.0
    repetition_penalty: _Factor = 1.0
    logit_bias: tuple[tuple[Count, _Offset], ...] = ()


class ReasoningBudget(Struct, frozen=True):
    """Ends a model's reasoning for it once the reasoning has `tokens` tokens."""

    tokens: Count
    start_id: Count | None  # the first token of an answer that reasons; None if the prompt has opened the reasoning
    end_id: Count
    call_ids: list[Count] = []  # tokens that open a tool call, which ends the reasoning too


class TokenRules(Struct, frozen=True, omit_defaults=True):
    """Limits on each token that depend on the tokens generated before it. They apply beside any grammar."""

    min_tokens: Count = 0  # no stop token may come before this many tokens
    allowed_ids: list[Count] | None = None
    banned_runs: list[Annotated[list[Count], Meta(min_length=1)]] = []  # runs of tokens that may not be generated
    reasoning_budget: ReasoningBudget | None = None


class Peer(Struct, frozen=True):
    """Where a worker serves its pages."""

    instance: str  # a random id, which changes when the worker restarts
    host: str
    port: int
    machine: str  # the same for workers that may be able to map each other's memory
    tls: bool = False


class Sources(Struct, frozen=True):
    """Other workers that can spare this worker a request's prefill. Whatever they fail to give is computed here."""

    holder: Peer | None = None  # a worker that has the request's first `held_pages` pages in its cache
    held_pages: int = 0
    prefiller: Peer | None = None  # a worker that will compute all but the last token
    short_tokens: int = 0  # the prefiller is skipped if no more than this many tokens, or one page, are missing


class Tenant(Struct, frozen=True):
    """The API key that a request belongs to. Tenants share a worker in the ratio of their weights."""

    name: str = ""
    weight: Annotated[float, Meta(ge=0.01, le=1000)] = 1.0


class Image(Struct, frozen=True):
    """A picture in a prompt. The tokens of its runs are placeholders, whose embeddings come from the vision tower."""

    digest: bytes  # of the file, and of the settings that it is preprocessed with
    data: bytes  # the file
    # The position and the length of each run, in order.
    runs: Annotated[list[tuple[Count, Annotated[int, Meta(ge=1, le=2**31 - 1)]]], Meta(min_length=1)]
    columns: Count = 0  # the tokens in each of its rows, if rope gives them rows and columns
    origin: str = ""  # its place in the client's request, for error messages

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return sum(self.runs[-1])

    @property
    def tokens(self) -> int:
        return sum(count for _, count in self.runs)


class Request(Struct, frozen=True):
    """All that a worker needs to start a generation, or to carry on where another worker left off."""

    id: str
    prompt: list[Count]
    max_tokens: int  # counts `generated` too
    sampling: Sampling = Sampling()
    generated: list[Count] = []
    stop_ids: frozenset[int] = frozenset()
    grammar: str | None = None  # in llguidance's format
    salt: str = ""
    logprobs: Count | None = None  # how many alternatives to report beside each token's own
    score_prompt: bool = False  # report logprobs for the prompt too
    sources: Sources = Sources()
    rules: TokenRules | None = None
    tenant: Tenant = Tenant()
    priority: int = 0  # among one tenant's requests, a lower number goes first
    # How many of the prompt's tokens later requests are likely to share, such as those of the system prompt. A model
    # with window or recurrent layers keeps a snapshot at each.
    resume_points: list[Count] = []
    images: list[Image] = []  # in order; only for a worker whose `Ready.vision` is set, since others would ignore them

    def as_prefill(self, sources: Sources) -> "Request":
        """Return the request that has another worker compute the KV of this one's tokens, and sample nothing."""
        return Request(
            id=self.id,
            prompt=self.prompt + self.generated,
            max_tokens=1,
            salt=self.salt,
            sources=sources,
            tenant=self.tenant,
            priority=self.priority,
            resume_points=self.resume_points,
            images=self.images,
        )


class Logprob(Struct, frozen=True, array_like=True):
    """The model's own log-probability of a token, before bias, penalties and temperature."""

    value: float
    top: list[tuple[Count, float]]


class Event(Struct, omit_defaults=True):
    """What one step did for one request. An empty event says that the worker is about to start on the request."""

    id: str
    tokens: list[Count] = []
    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []  # for the next prompt tokens; the prompt's first token has no logprob
    drafts: Count = 0  # how many drafts were checked; all of `tokens` but the last are accepted drafts
    cached_tokens: Count | None = None  # this field and the next four come with the first token
    hits: list[tuple[str, Count]] = []  # each tier that had some of the prompt, and the token at which its hit ended
    matched_tokens: Count | None = None  # how far cached KV matched, if the hit ended earlier for want of a snapshot
    queued_s: Seconds | None = None
    handoff_s: Seconds | None = None  # from the end of another worker's prefill to the first step here
    finish: FinishReason | None = None
    error: str | None = None
