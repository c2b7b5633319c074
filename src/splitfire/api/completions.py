"""/v1/completions."""

from typing import Annotated, Any

from msgspec import Meta

from splitfire.api.body import convert
from splitfire.api.exchange import Json
from splitfire.api.job import Alternatives, Choice, Job, Prompt, TokenLogprob
from splitfire.api.openai import ChoicesExchange, CommonBody
from splitfire.errors import RequestError


class _Body(CommonBody, kw_only=True):
    prompt: str | list[Any]
    max_tokens: Annotated[int, Meta(ge=0)] = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""


def read_prompts(prompt: object) -> list[Prompt]:
    """Text, token ids, or a list of either."""
    if isinstance(prompt, str) or _is_ids(prompt):
        prompt = [prompt]
    if not isinstance(prompt, list) or not all(isinstance(one, str) or _is_ids(one) for one in prompt):
        raise RequestError("prompt should be text, a list of token ids, or a list of either.", param="prompt")
    return prompt


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


class CompletionsExchange(ChoicesExchange):
    def __init__(self, body: Json, model_name: str) -> None:
        asked = convert(body, _Body)
        if asked.suffix:
            raise RequestError("suffix is not supported: put the model's own infill tokens in prompt.", param="suffix")
        if asked.best_of not in (None, 1, asked.n):
            raise RequestError("best_of is not supported: use n with logprobs.", param="best_of")
        if not asked.max_tokens and not asked.echo:
            raise RequestError("max_tokens should be at least 1, unless echo is set.", param="max_tokens")
        self.job = Job(read_prompts(asked.prompt), asked, asked.max_tokens, asked.logprobs, asked.echo)
        self._open(asked, model_name, "cmpl", "text_completion", "text_completion")
        self._begun: set[int] = set()

    def _content(self, choice: Choice, streamed: bool) -> Json:
        content: Json = {"text": choice.text, "logprobs": None}
        if self.job.logprobs is not None:
            content["logprobs"] = {
                "tokens": [entry.token for entry in choice.logprobs],
                "token_logprobs": [entry.logprob for entry in choice.logprobs],
                "top_logprobs": [_top(entry) for entry in choice.logprobs],
                "text_offset": [entry.offset for entry in choice.logprobs],
            }
        if self._return_token_ids and choice.index not in self._begun:
            self._begun.add(choice.index)
            content["prompt_token_ids"] = self.progress.prompt_ids[choice.index // self.job.options.n]
        return content


def _top(entry: TokenLogprob) -> Json | None:
    """This API always lists the chosen token among the alternatives."""
    return None if entry.logprob is None else {other.token: other.logprob for other in [*entry.top, entry]}
