"""Writes one choice: turns its request's token events into text, logprobs and a reason for ending."""

from splitfire.api.job import Choice, TokenLogprob
from splitfire.gateway.prepare import Prepared
from splitfire.protocol.request import Event, Logprob
from splitfire.text.conversation import Conversation
from splitfire.text.detokenizer import Detokenizer, StopStrings
from splitfire.text.tokenizer import Tokenizer


class ChoiceWriter:
    def __init__(self, prepared: Prepared, index: int, tokenizer: Tokenizer) -> None:
        job, stop = prepared.job, prepared.job.options.stop
        prompt = index // job.options.n
        self.request = prepared.requests[index]
        self.tokens = 0
        self.cached_tokens = 0
        self._index = index
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, opens_text=isinstance(job.prompts[prompt], Conversation))
        self._stops = StopStrings([one for one in ([stop] if isinstance(stop, str) else stop) if one])
        self._echo = prepared.echoes[prompt] if job.echo else None
        self._echo_only = job.max_tokens == 0  # the worker still samples one token, which is dropped
        self._prompt_logprobs: list[Logprob] = []
        self._offset = 0

    def write(self, event: Event) -> Choice | None:
        """What the event adds. A stop string may finish the choice before the worker finishes the request."""
        self._prompt_logprobs += event.prompt_logprobs
        if not event.tokens:
            return None
        if event.cached_tokens is not None:
            self.cached_tokens = event.cached_tokens
        delta = Choice(self._index)
        if self._echo:
            self._write_echo(delta)
        if self._echo_only:
            delta.finish_reason = "length"
            return delta
        for place, token in enumerate(event.tokens):
            self.tokens += 1
            delta.token_ids.append(token)
            if event.logprobs:
                delta.logprobs.append(self._logprob(token, event.logprobs[place], self._offset))
            if token not in self._tokenizer.special_ids and token not in self.request.stop_ids:
                text = self._detokenizer.push(token)
                self._offset += len(text)
                delta.text += self._stops.push(text)
                if self._stops.hit:
                    delta.finish_reason = "stop"
                    return delta
        if event.finish:
            delta.text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
            delta.finish_reason = "stop" if event.finish == "stop" or self._stops.hit else "length"
        return delta

    def _write_echo(self, delta: Choice) -> None:
        assert self._echo
        delta.text, self._offset = self._echo.text, len(self._echo.text)
        if self.request.score_prompt:
            scored = zip(self.request.prompt, [None, *self._prompt_logprobs], self._echo.offsets, strict=True)
            delta.logprobs = [self._logprob(*entry) for entry in scored]
        self._echo, self._prompt_logprobs = None, []

    def _logprob(self, token: int, logprob: Logprob | None, offset: int) -> TokenLogprob:
        top = [TokenLogprob(*self._spell(other), value) for other, value in logprob.top] if logprob else []
        return TokenLogprob(*self._spell(token), logprob.value if logprob else None, top, offset)

    def _spell(self, token: int) -> tuple[str, bytes]:
        piece = self._tokenizer.piece(token)
        try:
            return piece.decode(), piece
        except UnicodeDecodeError:  # OpenAI's spelling, which keeps different part-characters apart
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece), piece
