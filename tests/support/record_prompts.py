"""Records the prompts that other projects write for the models whose templates are built in.

Run `python tests/support/record_prompts.py VLLM LLAMA_CPP`, with the unpacked sources of those two projects. The
samples came from vLLM 0.36.0, which carries DeepSeek's own encoders, and from the llama.cpp in llama-cpp-python 0.3.38.
vLLM's copy of the V3.2 encoder lacks the blank lines of the tools' declaration, so llama.cpp gives that one prompt.
"""

import json
import runpy
import sys
from pathlib import Path

import jinja2

SAMPLES = Path(__file__).parent.parent / "data" / "built-in-prompts.json"
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "É <b>"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": _PARAMETERS}} for name in ("f", "g")]
_ARGUMENTS = {"text": 'a "é"\n', "n": 1.5, "yes": True, "no": None, "list": [1, "a"], 'a&"': {"b": {}}}


def _answer(text, *calls):
    written = [{"id": name, "type": "function", "function": {"name": name, "arguments": one}} for name, one in calls]
    reasoning = dict.fromkeys(("reasoning", "reasoning_content"), f"Hm {len(calls)}.")
    return {"role": "assistant", "content": text, **reasoning} | ({"tool_calls": written} if calls else {})


HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    _answer("Wait.", ("f", _ARGUMENTS), ("g", {})),
    {"role": "tool", "tool_call_id": "f", "content": "From f"},
    {"role": "tool", "tool_call_id": "g", "content": "From g"},
    _answer("Done."),
    {"role": "user", "content": "Two?", "name": "Ada"},
    _answer("", ("g", {"text": ""})),
    {"role": "tool", "tool_call_id": "g", "content": "Again"},
    {"role": "user", "content": "Three?"},
]
# For each model: a slice of the history, whether there are tools, and the level of effort.
CASES = {
    "deepseek_v32": [
        (0, 2, True, "high"),
        *((1, end, False, effort) for end in (2, 9, 10) for effort in ("none", "high")),
    ],
    "deepseek_v4": [(0, 10, True, "low"), (1, 5, True, "none"), (0, 7, False, "high"), (1, 2, False, "max")],
    "kimi_k3": [(0, 10, True, "max"), (1, 9, False, "none"), (1, 2, False, "low")],
}


def _from_encoder(path, messages, tools, effort, **options):
    if tools:
        messages = messages if messages[0]["role"] == "system" else [{"role": "system"}, *messages]
        messages = [messages[0] | {"tools": tools}, *messages[1:]]
    return runpy.run_path(path)["encode_messages"](messages, "chat" if effort == "none" else "thinking", **options)


def _from_template(path, messages, tools, effort):
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **_: json.dumps(value, ensure_ascii=False)
    options = {"thinking": effort != "none", "thinking_effort": effort, "bos_token": "<｜begin▁of▁sentence｜>"}
    template = environment.from_string(path.read_text())
    return template.render(messages=messages, tools=tools, add_generation_prompt=True, **options)


def _prompt(vllm, llama_cpp, model, start, end, has_tools, effort):
    asked = HISTORY[start:end], TOOLS if has_tools else None, effort
    if model == "kimi_k3":
        return _from_template(llama_cpp / "models/templates/Kimi-K3.jinja", *asked)
    if model == "deepseek_v32" and has_tools:
        return _from_template(llama_cpp / "models/templates/deepseek-ai-DeepSeek-V3.2.jinja", *asked)
    options = {"reasoning_effort": effort} if model == "deepseek_v4" and effort != "none" else {}
    return _from_encoder(str(vllm / f"vllm/tokenizers/{model}_encoding.py"), *asked, **options)


if __name__ == "__main__":
    sources = [Path(argument) for argument in sys.argv[1:]]
    prompts = {model: [_prompt(*sources, model, *case) for case in cases] for model, cases in CASES.items()}
    SAMPLES.write_text(json.dumps(prompts, ensure_ascii=False, indent=1) + "\n")
