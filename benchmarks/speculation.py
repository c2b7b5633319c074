"""Times `--speculate auto` against `off` on text that is more and less predictable.

Usage: python benchmarks/speculation.py [--model MODEL] [--draft HEAD] [--rounds N] [WORKLOAD ...]

The two take turns on the same requests. Each round has its own cache salt, so it cannot draft from an earlier one.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stdlib_prompts import functions, prompt

from splitfire import LLM

Request = dict[str, Any]
TOPICS = ["a lighthouse", "two rivals", "a lost key", "the last train", "a dry well", "an old map", "rain", "a debt"]
# Bounded, or a small model runs on in loops, which would be easy to draft and flatter the result.
KINDS = {"string": {"type": "string", "maxLength": 60}, "integer": {"type": "integer", "minimum": 0, "maximum": 999}}
CALLS = {
    "read_file": ({"path": "string", "offset": "integer", "limit": "integer"}, "Read 40 lines of {path} from line 10."),
    "grep": ({"pattern": "string", "path": "string"}, "Search for {name} in {path}."),
    "run_command": ({"command": "string", "timeout": "integer"}, "Run `python -m pytest {path} -k {name}`."),
    "edit_file": ({"path": "string", "old": "string", "new": "string"}, "In {path}, replace {name} with new_{name}."),
}


def ask(text: str, **options: Any) -> Request:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, **options}


def rewrite() -> list[Request]:
    """The model is handed the first line of its answer, or one this small might describe the file instead."""
    requests = []
    for source in functions(held_out=True, least=900, most=1300)[:4]:
        opening, name = source.split("\n")[0], source.split("(")[0].split()[-1]
        text = f"# Before\n```python\n{source}\n```\n\n# After renaming {name} to run_{name}\n```python\n"
        requests.append({"prompt": text + opening.replace(name, f"run_{name}"), "temperature": 0, "stop": "```"})
    return [request | {"max_tokens": 300} for request in requests]


def tool_calls() -> list[Request]:
    tools = []
    for name, (fields, _) in CALLS.items():
        schema = {"type": "object", "properties": {key: KINDS[kind] for key, kind in fields.items()}}
        tools.append({"function": {"name": name, "parameters": schema | {"required": list(fields)}}})
    places = [("src/app/settings.py", "load_config"), ("tests/test_parser.py", "parse_header"), ("lib/io.py", "flush")]
    texts = [text.format(path=path, name=name) for path, name in places for _, text in CALLS.values()]
    return [ask(text, tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=200) for text in texts]


def stories(count: int, tokens: int) -> list[Request]:
    texts = (f"Write story number {n}, about {TOPICS[n % len(TOPICS)]}." for n in range(count))
    return [ask(text, temperature=1, seed=n, max_tokens=tokens, ignore_eos=True) for n, text in enumerate(texts)]


def held_out() -> list[Request]:
    return [ask(prompt(*pair), max_tokens=160) for pair in enumerate(functions(held_out=True)[:8])]


# name: (requests, how many at once)
WORKLOADS: dict[str, tuple[Callable[[], list[Request]], int]] = {
    "rewrite": (rewrite, 1),
    "tool-calls": (tool_calls, 1),
    "stories": (lambda: stories(8, 100), 1),
    "full-batch": (lambda: stories(64, 100), 64),
    "explain": (held_out, 1),
}


def run(llm: LLM, requests: list[Request], salt: str) -> tuple[float, list[Any]]:
    def one(request: Request) -> Any:
        return (llm.generate if "prompt" in request else llm.chat)(**request, cache_salt=salt)

    with ThreadPoolExecutor(len(requests)) as pool:
        started = time.perf_counter()
        results = list(pool.map(one, requests))
        return time.perf_counter() - started, results


def compare(name: str, off: LLM, auto: LLM, rounds: int) -> None:
    make, at_once = WORKLOADS[name]
    requests = make()
    groups = [requests[first : first + at_once] for first in range(0, len(requests), at_once)]
    best, answers = {}, {}
    for number in range(rounds):
        for index, group in enumerate(groups):
            for llm in (off, auto) if (number + index) % 2 else (auto, off):
                seconds, answers[llm, index] = run(llm, group, f"{name} {number}")
                best[llm, index] = min(seconds, best.get((llm, index), seconds))
    off_s, auto_s = (sum(best[llm, index] for index in range(len(groups))) for llm in (off, auto))
    plain, fast = ([one for index in range(len(groups)) for one in answers[llm, index]] for llm in (off, auto))
    tokens = sum(one.usage.completion_tokens for one in fast)
    steps = tokens - sum(one.usage.accepted_drafts for one in fast)
    same = [one.token_ids for one in plain] == [one.token_ids for one in fast]
    print(f"{name}: off {off_s:.2f} s, auto {auto_s:.2f} s, {off_s / auto_s:.3f}x;", end=" ")
    print(f"{tokens} tokens, {tokens / steps:.2f} a step; {'the same' if same else 'DIFFERENT'} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with LLM(arguments.model, speculate="off") as off, LLM(arguments.model, draft=arguments.draft) as auto:
        for name in arguments.workloads:
            compare(name, off, auto, arguments.rounds)


if __name__ == "__main__":
    main()
