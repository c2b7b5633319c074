"""Lists the request fields that would change an answer but are not implemented, and refuses them by name."""

from typing import Any, NamedTuple

from splitfire.api.exchange import Json
from splitfire.errors import RequestError


class Unsupported(NamedTuple):
    cure: str = "leave it out"
    harmless: tuple[Any, ...] = (False, "", [], {})  # the values, other than null, that ask for nothing


_STATEFUL = Unsupported("nothing is stored, so send the whole history")
_NO_SERVER_TOOLS = "the server runs no tools, so declare functions that the client runs"
_NO_COMPACTION = Unsupported("compact the history in the client")

# Each table is keyed by a field's path, with dots between the names.
PROMPT_FIELDS = {
    "chat_template": Unsupported("the server uses the template in the model's folder"),
    "documents": Unsupported("put the documents in a message"),
}
GENERATION_FIELDS = {
    "guided_whitespace_pattern": Unsupported(),
    "logits_processors": Unsupported(),
    "logprob_token_ids": Unsupported("ask for the likeliest alternatives"),
    "moderation": Unsupported(),
    "prompt_embeds": Unsupported("send text or token ids"),
    "repetition_detection.max_pattern_size": Unsupported("use the penalties"),
    "return_prompt_text": Unsupported("use return_token_ids"),
    "structural_tag": Unsupported(),
    "use_beam_search": Unsupported("use n with logprobs"),
    "vllm_xargs": Unsupported(),
    "watermarking": Unsupported(),
}
# These are refused only in a request that has images.
IMAGE_FIELDS = {
    "media_io_kwargs": Unsupported("convert the images in the client"),
    "mm_processor_kwargs": Unsupported("resize the images in the client"),
}
CONVERSATION_FIELDS = PROMPT_FIELDS | {
    "function_call": Unsupported("use tool_choice", harmless=("auto", "none")),
    "functions": Unsupported("use tools"),
}
CHAT_FIELDS = GENERATION_FIELDS | {
    "audio": Unsupported("the model writes only text"),
    "modalities": Unsupported("the model writes only text", harmless=([], ["text"])),
    "web_search_options": Unsupported(_NO_SERVER_TOOLS, harmless=()),
}
COMPLETIONS_FIELDS = GENERATION_FIELDS | {
    "suffix": Unsupported("put the model's own infill tokens in prompt"),
}
RESPONSES_FIELDS = {
    **PROMPT_FIELDS,
    **GENERATION_FIELDS,
    "background": _STATEFUL,
    "context_management": _NO_COMPACTION,
    "continue_final_message": Unsupported("use /v1/chat/completions"),
    "conversation": _STATEFUL,
    "enable_response_messages": Unsupported(),
    "multi_agent.enabled": Unsupported(_NO_SERVER_TOOLS),
    "previous_input_messages": Unsupported("put the whole history in input"),
    "previous_response": Unsupported("put the whole history in input"),
    "previous_response_id": _STATEFUL,
    "prompt": _STATEFUL,
    "reasoning.experimental": Unsupported(),
    "reasoning.mode": Unsupported(harmless=("standard",)),
    "top_logprobs": Unsupported("use /v1/chat/completions"),
}
MESSAGES_FIELDS = {
    **PROMPT_FIELDS,
    **GENERATION_FIELDS,
    "compaction": _NO_COMPACTION,
    "container": Unsupported(_NO_SERVER_TOOLS),
    "mcp_servers": Unsupported(_NO_SERVER_TOOLS),
    "output_config.task_budget": Unsupported("use max_tokens"),
    "resumption.token": _STATEFUL,
    "thread.previous_message_id": _STATEFUL,
}


def refuse(body: Json, fields: dict[str, Unsupported]) -> None:
    """Raise RequestError if the body gives one of the fields a value that asks for something."""
    for path, field in fields.items():
        value: object = body
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None and value not in field.harmless:
            raise RequestError(f"{path} is not supported: {field.cure}.", param=path)
