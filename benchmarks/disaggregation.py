"""Long prompts arrive among decoding streams: one prefill and one decode worker, against two that do both.

Usage: python benchmarks/disaggregation.py [MODEL] [--prompt TOKENS] [--every SECONDS] [--flags FLAGS]
"""

import argparse
import asyncio
import random
import time
from itertools import pairwise

from traffic import MODEL, Reply, Server, fresh, percentile, serve

FLEETS = ["--prefill 1 --decode 1", "--workers 2 --step-tokens 512", "--workers 2"]
STREAMS, STREAM_PROMPT, STREAM_OUTPUT = 24, 64, 512
PROMPTS, OUTPUT = 8, 16


async def measure(server: Server, prompt_tokens: int, every_s: float) -> str:
    replies: list[Reply] = []

    async def keep_streaming(rng: random.Random) -> None:
        count = rng.randint(STREAM_OUTPUT // 2, STREAM_OUTPUT)  # so that they do not all end together
        while True:
            replies.append(reply := Reply())
            await server.complete(fresh(rng, STREAM_PROMPT), count, reply=reply)
            count = STREAM_OUTPUT

    async def arrive(number: int) -> Reply:
        await asyncio.sleep(number * every_s)
        replies.append(reply := Reply())
        return await server.complete(fresh(random.Random(f"long {number}"), prompt_tokens), OUTPUT, reply=reply)

    streams = [asyncio.create_task(keep_streaming(random.Random(n))) for n in range(STREAMS)]
    while len(replies) < STREAMS or not all(reply.tokens for reply in replies):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    start_s = time.perf_counter()
    long = await asyncio.gather(*map(arrive, range(PROMPTS)))
    window_s = time.perf_counter() - start_s
    for stream in streams:
        stream.cancel()
    gaps = [b - a for reply in replies for a, b in pairwise(reply.arrivals_s) if a > start_s]
    short = [reply.first_token_s for reply in replies if reply not in long and reply.sent_s > start_s and reply.tokens]
    tokens = sum(arrival > start_s for reply in replies for arrival in reply.arrivals_s)
    handoffs = await server.metric("kv_handoff_seconds_count")
    handoff = f"{1000 * await server.metric('kv_handoff_seconds_sum') / handoffs:.0f} ms" if handoffs else ""
    return " | ".join(
        [
            *(f"{1000 * percentile(gaps, share):,.0f} ms" for share in (0.5, 0.99, 1)),
            f"{percentile([reply.first_token_s for reply in long], 0.5):.2f} s",
            f"{percentile(short, 0.5):.2f} s",
            f"{tokens / window_s:.0f}",
            handoff,
        ]
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--prompt", type=int, default=2048)
    parser.add_argument("--every", type=float, default=9.0)
    parser.add_argument("--flags", default="", help="for every server")
    asked = parser.parse_args()
    print("| Fleet | Gap p50 | p99 | Most | First token, long | Short | Tokens/s | Mean handoff |")
    for fleet in FLEETS:
        async with serve(asked.model, f"{fleet} {asked.flags}") as server:
            print(f"| `{fleet}` | {await measure(server, asked.prompt, asked.every)} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
