"""Times `--speculate auto` against `off` on text that is more and less predictable.

Usage: python benchmarks/speculation.py [--model MODEL] [--draft HEAD] [--rounds N] [WORKLOAD ...]

Two engines take turns, step by step, on the same requests, so that a busy host slows both alike. They run on the
CPU. Each round has its own cache salt, so that it cannot draft from an earlier round.
"""

import argparse
import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from stdlib_prompts import functions, prompt

from splitfire.api.chat import ChatExchange
from splitfire.api.completions import CompletionsExchange
from splitfire.checkpoint.config import read_model_config
from splitfire.checkpoint.draft import read_draft_config
from splitfire.checkpoint.hub import locate, locate_draft
from splitfire.engine.build import build_engine
from splitfire.engine.loop import Engine
from splitfire.engine.setup.machine import usable_threads
from splitfire.gateway.requests.cache_misses import TurnHistory
from splitfire.gateway.requests.prepare import prepare
from splitfire.kernels.choose import choose_device, choose_dtype, choose_kernels
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.protocol.messages import Start, WorkerOptions
from splitfire.protocol.request import Request
from splitfire.text.model import TextModel
from splitfire.weights.inventory import Inventory

Body = dict[str, Any]
CONTEXT = 2048
TOPICS = ["a lighthouse", "two rivals", "a lost key", "the last train", "a dry well", "an old map", "rain", "a debt"]
# The values are bounded, or a small model would run on in loops, which are easy to draft and would flatter the result.
KINDS = {"string": {"type": "string", "maxLength": 60}, "integer": {"type": "integer", "minimum": 0, "maximum": 999}}
# Each tool's fields, and a request that calls for the tool.
CALLS = {
    "read_file": ({"path": "string", "offset": "integer", "limit": "integer"}, "Read 40 lines of {path} from line 10."),
    "grep": ({"pattern": "string", "path": "string"}, "Search for {name} in {path}."),
    "run_command": ({"command": "string", "timeout": "integer"}, "Run `python -m pytest {path} -k {name}`."),
    "edit_file": ({"path": "string", "old": "string", "new": "string"}, "In {path}, replace {name} with new_{name}."),
}


def ask(text: str, **options: Any) -> Body:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, **options}


def rewrite() -> list[Body]:
    """Return requests to copy a function under a new name.

    The prompt includes the first line of the answer, or a model this small might describe the file instead.
    """
    requests = []
    for source in functions(held_out=True, least=900, most=1300)[:4]:
        opening = source.split("\n")[0]
        name = source.split("(")[0].split()[-1]
        text = f"# Before\n```python\n{source}\n```\n\n# After renaming {name} to run_{name}\n```python\n"
        text += opening.replace(name, f"run_{name}")
        max_tokens = len(source) // 5  # about enough to reach the function's end
        requests.append({"prompt": text, "temperature": 0, "max_tokens": max_tokens})
    return requests


def tool_calls() -> list[Body]:
    tools = []
    for name, (fields, _) in CALLS.items():
        schema = {"type": "object", "properties": {key: KINDS[kind] for key, kind in fields.items()}}
        tools.append({"function": {"name": name, "parameters": schema | {"required": list(fields)}}})
    places = [("src/app/settings.py", "load_config"), ("tests/test_parser.py", "parse_header"), ("lib/io.py", "flush")]
    texts = [text.format(path=path, name=name) for path, name in places for _, text in CALLS.values()]
    return [ask(text, tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=200) for text in texts]


def stories(count: int, tokens: int) -> list[Body]:
    texts = (f"Write story number {n}, about {TOPICS[n % len(TOPICS)]}." for n in range(count))
    return [ask(text, temperature=1, seed=n, max_tokens=tokens, ignore_eos=True) for n, text in enumerate(texts)]


def held_out() -> list[Body]:
    sources = functions(held_out=True)[:8]
    return [ask(prompt(number, source), max_tokens=160) for number, source in enumerate(sources)]


# Each workload is a function that makes its requests, and how many of them run at once.
WORKLOADS: dict[str, tuple[Callable[[], list[Body]], int]] = {
    "rewrite": (rewrite, 1),
    "tool-calls": (tool_calls, 1),
    "stories": (lambda: stories(8, 100), 1),
    "full-batch": (lambda: stories(64, 100), 64),
    "explain": (held_out, 1),
}


def start(text: TextModel, draft: str | None) -> list[Engine]:
    """Return two engines: without speculation, and with it.

    They share one copy of the weights, because two copies can differ in speed by 10%.
    """
    config = read_model_config(text.folder)
    device = choose_device("cpu")
    kernels = choose_kernels(device, choose_dtype("auto", config, device), config, usable_threads())
    torch.set_num_threads(1)
    plain = build_model(Builder(kernels), Inventory.read(text.folder))
    speculating = copy.copy(plain)
    if draft:
        head = locate_draft(draft, config)
        speculating.add_head(head, read_draft_config(head, config))
    kv_bytes = speculating.kv_spec.bytes_for(1 << 15)
    engines = []
    for model in (plain, speculating):
        options = WorkerOptions(context=CONTEXT, kv_bytes=kv_bytes, speculate=model is speculating)
        engines.append(build_engine(model, Start(str(text.folder), text.vocab_size, sorted(text.eos_ids), options)))
    return engines


def to_request(body: Body, text: TextModel) -> Request:
    exchange = CompletionsExchange(body, "") if "prompt" in body else ChatExchange(body, "")
    return prepare(exchange.job, text, TurnHistory(), CONTEXT).requests[0]


def compare(name: str, engines: list[Engine], text: TextModel, rounds: int) -> None:
    """Run a workload on both engines, and print their times and whether their tokens agree."""
    make, at_once = WORKLOADS[name]
    seconds = [0.0, 0.0]
    tokens = [0, 0]
    steps = [0, 0]
    answers: list[dict[str, list[int]]] = [{}, {}]
    for number in range(rounds):
        requests = [to_request(body | {"cache_salt": f"{name} {number}"}, text) for body in make()]
        for first in range(0, len(requests), at_once):
            for side, engine in enumerate(engines):
                started = time.perf_counter()
                for request in requests[first : first + at_once]:
                    engine.add(request)
                seconds[side] += time.perf_counter() - started
            while busy := [side for side, engine in enumerate(engines) if not engine.scheduler.idle]:
                side = min(busy, key=tokens.__getitem__)  # the engine that is behind goes next
                started = time.perf_counter()
                events = engines[side].turn()
                seconds[side] += time.perf_counter() - started
                for event in events:
                    answers[side].setdefault(event.id, []).extend(event.tokens)
                    tokens[side] += len(event.tokens)
                    steps[side] += 1
    same = "the same" if answers[0] == answers[1] else "DIFFERENT"
    print(f"{name}: off {seconds[0]:.2f} s, auto {seconds[1]:.2f} s, {seconds[0] / seconds[1]:.3f}x;", end=" ")
    print(f"{tokens[1]} tokens, {tokens[1] / steps[1]:.2f} a step; {same} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    text = TextModel(locate(arguments.model))
    engines = start(text, arguments.draft)
    # Have each engine build its grammars' tokenizer now, untimed: a server does that once, on another thread.
    for engine in engines:
        engine.grammars.compile(Request("", [0], 1, grammar='start: "a"'))
    for name in arguments.workloads:
        compare(name, engines, text, arguments.rounds)


if __name__ == "__main__":
    main()
