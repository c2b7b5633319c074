"""Turns a job into requests: tokenises, fills in defaults, and refuses whatever a worker must never see."""

import secrets
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate

from msgspec.structs import replace

from splitfire.api.job import Job, Options, Prompt
from splitfire.api.output_format import OutputFormat, output_format
from splitfire.errors import RequestError
from splitfire.fair_pool import stop_if_cancelled
from splitfire.gateway.requests.cache_misses import OpenTurn, TurnHistory
from splitfire.gateway.requests.images import ImageReader
from splitfire.gateway.requests.token_rules import token_rules
from splitfire.protocol.keys import OPENER_TOKENS
from splitfire.protocol.request import Image, Request, Sampling
from splitfire.text.calls.grammar import answer_grammar
from splitfire.text.calls.plan import AnswerPlan, plan_answer
from splitfire.text.conversation import Conversation
from splitfire.text.detokenizer import Detokenizer
from splitfire.text.encoder import EncodedPrompt
from splitfire.text.model import TextModel
from splitfire.text.schema import json_grammar
from splitfire.text.text_format import TextFormat
from splitfire.text.tokenizer import too_long

MAX_CHOICES = 1024  # prompts times n
# The seeds of one prompt's choices are this far apart, so that they do not meet the choices of a neighbouring seed.
_SEED_STRIDE = 0x9E3779B97F4A7C15
# Text with more characters than this for each token of the context is checked for length before it is tokenised.
_SUSPECT_CHARACTERS_PER_TOKEN = 8
# The sampling settings that default to the model's generation config.
_FROM_CONFIG = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


@dataclass(frozen=True)
class Echo:
    """A prompt as text, for a job that asks to have the prompt echoed."""

    text: str
    offsets: list[int]  # where each of the prompt's tokens starts in the text


@dataclass(frozen=True)
class Chat:
    """The extra state of a job whose prompt is a conversation."""

    plan: AnswerPlan
    encoded: EncodedPrompt
    turn: OpenTurn
    resume_points: list[int]
    images: list[Image]


@dataclass(frozen=True)
class Prepared:
    """A job that has been checked and tokenised, with a request for each choice."""

    job: Job
    prompt_ids: list[list[int]]
    requests: list[Request]  # the first prompt's choices, then the second's
    echoes: list[Echo]  # an entry for each prompt if the job asks for echo, and otherwise empty
    chat: Chat | None


def prepare(
    job: Job,
    model: TextModel,
    turns: TurnHistory,
    context: int,
    needs_snapshots: bool = False,
    reader: ImageReader | None = None,
) -> Prepared:
    """Check and tokenise a job, and build its requests. Raises RequestError for a job that cannot run.

    Only a job with images needs a `reader`.
    """
    options = job.options
    if len(job.prompts) * options.n > MAX_CHOICES:
        raise RequestError(f"Prompts times n should be at most {MAX_CHOICES}.", param="prompt")
    _check_ids(options.logit_bias, model, "logit_bias")
    _check_ids(options.stop_token_ids, model, "stop_token_ids")
    _check_ids(options.allowed_token_ids or (), model, "allowed_token_ids")
    if job.max_tokens is not None and options.min_tokens > job.max_tokens:
        raise RequestError("min_tokens should not be more than the most tokens in the answer.", param="min_tokens")
    wanted_format = output_format(options, model.sandbox)

    chat = None
    prompt_ids = []
    if job.prompts and isinstance(job.prompts[0], Conversation):
        conversation = job.prompts[0]
        chat, ids = _prepare_chat(conversation, wanted_format, options, model, turns, context, needs_snapshots, reader)
        prompt_ids.append(ids)
        plan = chat.plan
        grammar = model.sandbox.builds.get(plan.key, lambda: answer_grammar(plan))
    else:
        grammar = _format_grammar(wanted_format, model, options.cache_salt) if wanted_format else None
        for prompt in job.prompts:
            stop_if_cancelled()
            ids = _encode(prompt, options, model, context)
            _check_prompt(ids, options, context, "prompt")
            _check_ids(ids, model, "prompt")
            prompt_ids.append(ids)

    stop_ids = frozenset(options.stop_token_ids)
    if not options.ignore_eos:
        stop_ids |= model.eos_ids
    max_tokens = max(model.defaults.max_new_tokens or context, options.min_tokens)
    if job.max_tokens is not None:
        max_tokens = max(job.max_tokens, 1)  # A worker samples a token even for a job that wants none.
    max_tokens = min(max_tokens, context)
    sampling = _sampling(options, model)
    rules = token_rules(options, model, chat.plan if chat else None, max_tokens, len(prompt_ids) * options.n)
    # A worker reports one number of alternatives, for the prompt and the answer alike.
    alternatives = max((count for count in (job.logprobs, job.prompt_logprobs) if count is not None), default=None)
    requests = []
    for ids in prompt_ids:
        seed = secrets.randbits(63) if options.seed is None else options.seed
        for choice in range(options.n):
            request = Request(
                id=uuid.uuid4().hex,
                prompt=ids,
                max_tokens=min(max_tokens, context - len(ids)),
                sampling=replace(sampling, seed=(seed + choice * _SEED_STRIDE) % 2**64),
                stop_ids=stop_ids,
                grammar=grammar,
                salt=options.cache_salt,
                logprobs=alternatives,
                score_prompt=job.prompt_logprobs is not None or (job.echo and job.logprobs is not None),
                rules=rules,
                tenant=job.tenant,
                priority=options.priority,
                resume_points=chat.resume_points if chat else [],
                images=chat.images if chat else [],
            )
            requests.append(request)
    echoes = []
    if job.echo:
        echoes = [_echo(prompt, ids, model) for prompt, ids in zip(job.prompts, prompt_ids, strict=True)]
    return Prepared(job=job, prompt_ids=prompt_ids, requests=requests, echoes=echoes, chat=chat)


def _format_grammar(wanted: OutputFormat, model: TextModel, salt: str) -> str:
    """Return the grammar of an answer that has only this format, or raise RequestError if it cannot be enforced."""
    if isinstance(wanted.content, TextFormat):
        return wanted.content.grammar(model.sandbox)
    return json_grammar(wanted.content, wanted.param, model.sandbox, salt)


def _prepare_chat(
    conversation: Conversation,
    wanted_format: OutputFormat | None,
    options: Options,
    model: TextModel,
    turns: TurnHistory,
    context: int,
    needs_snapshots: bool,
    reader: ImageReader | None,
) -> tuple[Chat, list[int]]:
    """Render and tokenise a conversation, and plan its answer. Return the chat's state and the prompt's tokens."""
    if conversation.prefill and (wanted_format or conversation.choice.mode == "required"):
        raise RequestError("An answer that is prefilled cannot have a format or a required tool.", param="messages")
    content, param = wanted_format or (None, "response_format")
    if isinstance(content, TextFormat):
        content.grammar(model.sandbox)  # This refuses a format that cannot be enforced.
    text, image_parts = model.prompter.render_with_images(conversation, options.cache_salt)
    _check_text_length(text, model, context)
    checked = reader.check(image_parts, options.cache_salt, options.n) if reader else []
    places = model.places.find(conversation, text, options.cache_salt) if needs_snapshots else ()
    encoded = model.encoder.encode(text, options.cache_salt, context, places)
    images: list[Image] = []
    if reader and checked:
        encoded, images = reader.place(checked, encoded, context)
    ids = encoded.ids.tolist()
    leading = leading_ids(options, model)
    ids[:0] = leading
    _check_prompt(ids, options, context, "messages")
    if model.tokenizer.size > model.vocab_size:  # Otherwise the model knows every token that text can have.
        _check_ids(ids, model, "messages")
    has_budget = options.thinking_token_budget is not None and options.thinking_token_budget >= 0
    plan = plan_answer(conversation, text, content, model.dialect, model.sandbox, options.cache_salt, param, has_budget)
    has_note = model.prompter.adds_note(conversation)
    turn = turns.begin(conversation, encoded.ids, options.cache_salt, has_note=has_note, images=images)
    resume_points = _resume_points(encoded, len(ids)) if places else []
    return Chat(plan, encoded, turn, resume_points, _moved(images, len(leading))), ids


def _moved(images: list[Image], tokens: int) -> list[Image]:
    """Return the images as they stand once that many tokens have been put before the prompt."""
    if not tokens:
        return images
    return [replace(image, runs=[(start + tokens, count) for start, count in image.runs]) for image in images]


def _resume_points(encoded: EncodedPrompt, prompt_tokens: int) -> list[int]:
    """Return the token counts at which the worker should keep snapshots, besides the one at the prompt's end."""
    instructions, next_question, next_turn = encoded.counts
    # A worker makes no snapshot among a prompt's last tokens, which is where this point lies on a loop's first turn.
    # The loop's later turns have to name the snapshot that was made then.
    next_question -= OPENER_TOKENS
    leading_tokens = prompt_tokens - len(encoded.ids)
    points = {leading_tokens + count for count in (instructions, next_question, next_turn) if count > 0}
    return sorted(point for point in points if point <= prompt_tokens - OPENER_TOKENS)


def tokenize(conversation: Conversation, model: TextModel, salt: str, reader: ImageReader | None = None) -> list[int]:
    """Return a conversation's tokens, even if they do not fit the context."""
    text, image_parts = model.prompter.render_with_images(conversation, salt)
    encoded = model.encoder.encode(text, salt)
    if reader and image_parts:  # Images may have as many tokens as text may have characters.
        encoded, _ = reader.place(reader.check(image_parts, salt), encoded, model.tokenizer.most_characters)
    return encoded.ids.tolist()


def leading_ids(options: Options, model: TextModel) -> list[int]:
    """Return the tokens, such as BOS, that `add_special_tokens` puts before a conversation's own."""
    return model.tokenizer.encode("", add_bos=True) if options.add_special_tokens else []


def _encode(prompt: Prompt, options: Options, model: TextModel, context: int) -> list[int]:
    """Return the tokens of a prompt that is text, or that is tokens already."""
    if isinstance(prompt, str):
        _check_text_length(prompt, model, context)
        model.tokenizer.check_length(prompt)
        model.tokenizer.check_room(prompt, context)
        return model.tokenizer.encode(prompt, add_bos=options.add_special_tokens is not False)
    assert isinstance(prompt, list), "a conversation is a job's only prompt"
    return prompt


def _check_text_length(text: str, model: TextModel, context: int) -> None:
    """Refuse text that could not possibly fit the context, before the slow work of tokenising it."""
    if len(text) > _SUSPECT_CHARACTERS_PER_TOKEN * context:
        min_tokens = len(text) // model.tokenizer.longest_token
        if min_tokens >= context:
            raise too_long(context, f"at least {min_tokens}")


def _check_prompt(ids: list[int], options: Options, context: int, param: str) -> None:
    if not ids:
        raise RequestError("The prompt is empty.", param=param)
    if len(ids) >= context:
        raise too_long(context, str(len(ids)))
    if 0 <= (options.truncate_prompt_tokens or -1) < len(ids):
        message = "The prompt is longer than truncate_prompt_tokens, but the server never cuts a prompt: shorten it."
        raise RequestError(message, param="truncate_prompt_tokens")


def _check_ids(ids: Collection[int], model: TextModel, param: str) -> None:
    if ids and (min(ids) < 0 or max(ids) >= model.vocab_size):
        raise RequestError(f"{param} has a token id that is negative or beyond the vocabulary.", param=param)


def _sampling(options: Options, model: TextModel) -> Sampling:
    """Resolve the sampling settings, taking any that the request leaves out from the model's generation config."""
    defaults = model.defaults
    if not defaults.do_sample:
        defaults = replace(defaults, temperature=0.0)
    values = {}
    for name in _FROM_CONFIG:
        value = getattr(options, name)
        values[name] = getattr(defaults, name) if value is None else value
    values["top_k"] = min(max(values["top_k"], 0), model.vocab_size)
    return Sampling(**values, logit_bias=tuple(options.logit_bias.items()))


def _echo(prompt: Prompt, ids: list[int], model: TextModel) -> Echo:
    if isinstance(prompt, str):
        return Echo(prompt, model.tokenizer.offsets(prompt, len(ids)))
    detokenizer = Detokenizer(model.tokenizer, opens_text=True)
    pieces = [detokenizer.push(token) for token in ids]
    text = "".join(pieces) + detokenizer.flush()
    offsets = [0, *accumulate(map(len, pieces[:-1]))]
    return Echo(text, offsets)
