"""Agent conversations with one system prompt on four workers: our router, against four servers that take turns.

Usage: python benchmarks/routing.py [MODEL]
"""

import asyncio
import contextlib
import itertools
import os
import random
import sys
import time

from traffic import MODEL, Server, fresh, serve

from splitfire.text.encoder import shared_length

WORKERS, CONVERSATIONS, AT_ONCE = 4, 24, 8
SYSTEM, TURNS, FRESH, OUTPUT, PAUSE_S = 1024, (4, 8), (32, 160), 16, 0.5


async def measure(servers: list[Server], header: bool) -> str:
    """The ideal is a single cache without limit or pages, that has every token from the moment it is first sent."""
    system, turn_of, room = fresh(random.Random(0), SYSTEM), itertools.cycle(servers), asyncio.Semaphore(AT_ONCE)
    seen: dict[int, list[int]] = {}
    cached = ideal = 0

    async def converse(number: int) -> None:
        nonlocal cached, ideal
        rng, prompt = random.Random(number + 1), system
        await asyncio.sleep(number * PAUSE_S)
        async with room:
            for _ in range(rng.randint(*TURNS)):
                prompt = prompt + fresh(rng, rng.randint(*FRESH))
                ideal += max((shared_length(prompt, other) for other in seen.values()), default=0)
                seen[number] = prompt
                reply = await next(turn_of).complete(prompt, OUTPUT, str(number) if header else None)
                cached += reply.cached_tokens
                seen[number] = prompt = prompt + reply.tokens
                await asyncio.sleep(rng.uniform(0, 2 * PAUSE_S))

    start_s = time.perf_counter()
    await asyncio.gather(*map(converse, range(CONVERSATIONS)))
    wall_s = time.perf_counter() - start_s
    loads = [one["prefilled_tokens"] + one["generated_tokens"] for server in servers for one in await server.workers()]
    return f"{cached / ideal:.1%} | {sum(loads):,} | {max(loads) * len(loads) / sum(loads):.2f}x | {wall_s:.0f} s"


async def main(model: str) -> None:
    print("| Routing | Hits, of the ideal | Tokens computed | Busiest worker, of the mean | Wall |")
    for header in (True, False):
        async with serve(model, f"--workers {WORKERS}") as server:
            print(f"| Ours, {'with' if header else 'without'} the header | {await measure([server], header)} |")
    async with contextlib.AsyncExitStack() as stack:
        env = os.environ | {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // WORKERS))}
        servers = [await stack.enter_async_context(serve(model, "", env)) for _ in range(WORKERS)]
        print(f"| Round-robin | {await measure(servers, False)} |")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else MODEL))
