"""Answers as GLM, DeepSeek and Kimi K3 write them, spelt out here without the server's description of the formats."""

import json

from support.spread import exhaustive_only

# Each template, and the name of its format.
TAGGED = {
    "glm4moe": "glm-4.5",
    "glm4_7": "glm-4.7",
    "glm5": "glm-4.7",
    "glm5_1": "glm-4.7",
    "glm5_2": "glm-4.7",
    "glm5_3": "glm-4.7",
    "glm5_3_flash": "glm-4.7",
    "deepseek_v32": "deepseek-v3.2",
    "deepseek_v4": "deepseek-v4",
    "deepseekv4_1_flash": "deepseek-v4.1",
    "deepseekv4_1_flash_1017": "deepseek-v4.1",
    "kimi_k3": "kimi-k3",
}
MOST_DISTINCT = ["glm4moe", "glm5_3", "deepseek_v32", "deepseekv4_1_flash_1017", "kimi_k3"]
EVERY_TAGGED = [one if one in MOST_DISTINCT else exhaustive_only(one) for one in TAGGED]
END_THINK = "<|close|>think<|sep|><|open|>response<|sep|>"
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def answer_of(template, reasoning, text, calls):
    """What follows the prompt, up to the end token. `reasoning` is None if the prompt has turned it off."""
    name = TAGGED[template]
    if name == "kimi-k3":
        return ("" if reasoning is None else reasoning + END_THINK) + _xtml(text, calls)
    if name == "glm-4.5":
        parts = [f"<think>{reasoning}</think>" * (reasoning is not None), text, *(_glm("\n", *call) for call in calls)]
        return "\n".join(filter(None, parts))
    thought = "" if reasoning is None else reasoning + "</think>"
    if name == "glm-4.7":
        return thought + text + "".join(_glm("", *call) for call in calls)
    return thought + text + (_dsml(name, calls) if calls else "")


def _raw(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _glm(gap, name, arguments):
    fields = [f"<arg_key>{key}</arg_key>{gap}<arg_value>{_raw(one)}</arg_value>{gap}" for key, one in arguments.items()]
    return f"<tool_call>{name}{gap}{''.join(fields)}</tool_call>"


def _dsml(format_name, calls):
    mark = "｜DSML｜ " if format_name == "deepseek-v4.1" else "｜DSML｜"
    block = {"deepseek-v3.2": "function_calls", "deepseek-v4": "tool_calls", "deepseek-v4.1": "calls"}[format_name]
    lines = ["", "", f"<{mark}{block}>"]
    for name, arguments in calls:
        fields = [
            f'<{mark}parameter name="{key}" string="{json.dumps(isinstance(one, str))}">{_raw(one)}</{mark}parameter>'
            for key, one in arguments.items()
        ]
        lines += f'<{mark}invoke name="{name}">', "\n".join(fields), f"</{mark}invoke>"
    return "\n".join([*lines, f"</{mark}{block}>"])


def _xtml(text, calls):
    def element(name, inside, attributes=""):
        return f"<|open|>{name}{attributes}<|sep|>{inside}<|close|>{name}<|sep|>"

    written = ""
    for index, (name, arguments) in enumerate(calls, 1):
        fields = ""
        for key, value in arguments.items():
            escaped = key.replace("&", "&amp;").replace('"', "&quot;")
            fields += element("argument", _raw(value), f' key="{escaped}" type="{_TYPES.get(type(value), "null")}"')
        written += element("call", fields, f' tool="{name}" index="{index}"')
    return f"{text}<|close|>response<|sep|>{element('tools', written) if calls else ''}<|close|>message<|sep|>"
