"""One turn's grammar and parser, without a server."""

import json
import random
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from splitfire.api.chat import read_conversation
from splitfire.checkpoint.vocabulary import grammar_tokenizer_source
from splitfire.text.calls.channels import answer_parser
from splitfire.text.calls.grammar import answer_grammar
from splitfire.text.calls.plan import plan_answer
from splitfire.text.detokenizer import Detokenizer
from splitfire.text.model import TextModel

from support.checkpoints import EOS
from support.schemas import TOOLS

WEATHER = [TOOLS["get_weather"], TOOLS["get_time"]]


@cache
def loaded(folder):
    """The model, and its tokenizer as a worker's grammars have it."""
    model = TextModel(folder)
    return model, LLTokenizer(grammar_tokenizer_source(folder), None, sorted(model.eos_ids))


class Turn:
    def __init__(self, folder, tools=WEATHER, schema=None, **body):
        self.model, self.tokenizer = loaded(folder)
        conversation = read_conversation({"messages": [{"role": "user", "content": "?"}], "tools": tools, **body})
        prompt = self.model.prompter.render(conversation)
        self.plan = plan_answer(conversation, prompt, schema, self.model.dialect, self.model.sandbox)
        self._matcher = LLMatcher(self.tokenizer, answer_grammar(self.plan) or "start: /(?s:.*)/", log_level=0)
        assert not self._matcher.is_error(), self._matcher.get_error()

    def encode(self, text):
        return self.model.tokenizer.encode(text, add_bos=False)

    def allows(self, text):
        return self._matcher.deep_copy().consume_tokens([*self.encode(text), EOS])

    def walk(self, rng, opening=""):
        """Random tokens that the grammar allows, leaning ever more toward those that close something."""
        matcher, tokens = self._matcher.deep_copy(), self.encode(opening)
        assert all(matcher.compute_bitmask() and matcher.consume_token(token) for token in tokens), matcher.get_error()
        closers = '"', "}", "]", ")", ", ", "\n</parameter>\n", "</think>", "</", "label=", "<parameter=label>"
        endings = list(map(self.encode, (*closers, '"label"')))
        syntax = self.model.dialect.forms[0].syntax
        if syntax.quote:
            endings += map(self.encode, (syntax.quote, ":", "label:"))
        if syntax.raw_strings and syntax.after_value not in closers:
            endings += map(self.encode, (syntax.after_value, syntax.after_key, syntax.before_key + "label"))
        while len(tokens) < 3000 and not matcher.is_stopped():
            allowed = np.flatnonzero(
                np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            )
            step = [int(rng.choice(allowed))]
            if rng.random() < 0.3:
                step = rng.choice(
                    [one for one in [*endings, [EOS]] if matcher.validate_tokens(one) == len(one)] or [step]
                )
            assert matcher.consume_tokens(step), matcher.get_error()
            tokens += step
        assert matcher.is_stopped() and not matcher.is_error()
        return [token for token in tokens if token not in self.model.eos_ids]

    def parse(self, answer, rng=None):
        """Reasoning, content, calls and whether one was cut short. With `rng`, the text arrives in random pieces."""
        parser, detokenizer = answer_parser(self.plan), Detokenizer(self.model.tokenizer, opens_text=True)
        tokens = self.encode(answer) if isinstance(answer, str) else answer
        text, parts = "".join(parser.markers.get(token) or detokenizer.push(token) for token in tokens), []
        while rng and text:
            size = rng.choice([0, 1, 1, 2, 3, 7, 40])
            parts.append(parser.push(text[:size]))
            text = text[size:]
        parts.append(parser.finish(text))
        calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
        return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls, parser.in_call

    def read(self, text):
        assert self.allows(text)
        whole = self.parse(text)
        assert all(self.parse(text, random.Random(seed)) == whole for seed in range(20))
        assert not whole[3]
        return whole[:3]
