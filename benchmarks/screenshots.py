"""Runs an agent's loop in which every turn adds a screenshot, and then encodes one beside a running stream.

Usage: python benchmarks/screenshots.py [MODEL]
"""

import asyncio
import base64
import io
import itertools
import random
import sys
from typing import Any

from PIL import Image, ImageDraw
from traffic import Reply, Server, percentile, random_ids, serve

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TURNS = 10
SIZE = 1280, 600  # ten of these fit SmolVLM's context
ANSWER_TOKENS = 16


def screenshot(seed: int) -> dict[str, Any]:
    """Return a message part with a picture of some lines of text."""
    rng = random.Random(seed)
    picture = Image.new("RGB", SIZE, "white")
    for top in range(0, SIZE[1], 20):
        ImageDraw.Draw(picture).text((10, top), " ".join(map(str, random_ids(rng, 30))), "black")
    file = io.BytesIO()
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def question(seed: int) -> dict[str, Any]:
    return {"role": "user", "content": [screenshot(seed), {"type": "text", "text": "What is on the screen now?"}]}


async def loop(server: Server) -> None:
    messages: list[dict[str, Any]] = []
    replies = []
    for turn in range(TURNS):
        messages.append(question(turn))
        reply = await server.chat(messages, ANSWER_TOKENS)
        messages.append({"role": "assistant", "content": reply.text})
        replies.append(reply)
        print(f"turn {turn + 1}: {reply.first_token_s:.2f} s, {reply.cached_tokens} of {reply.prompt_tokens} cached")
    shares = [after.cached_tokens / before.total_tokens for before, after in itertools.pairwise(replies)]
    overall = sum(reply.cached_tokens for reply in replies) / sum(reply.total_tokens for reply in replies[:-1])
    print(f"images encoded: {await server.metric('worker_encoded_images_total'):.0f}")
    print(f"earlier tokens cached: {overall:.1%}, and {min(shares):.1%} in the worst turn")
    print(
        f"the last turn's first token takes {replies[-1].first_token_s / replies[1].first_token_s:.2f} of the second's"
    )


async def beside_a_stream(server: Server) -> None:
    stream = Reply()
    streaming = asyncio.create_task(server.complete(random_ids(random.Random(0), 32), 4000, reply=stream))
    while len(stream.tokens) < 50:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    before = len(stream.arrivals_s)
    reply = await server.chat([question(TURNS)], 1)
    streaming.cancel()
    for name, arrivals_s in [("alone", stream.arrivals_s[:before]), ("beside an image", stream.arrivals_s[before:])]:
        gaps_ms = [1000 * (later - earlier) for earlier, later in itertools.pairwise(arrivals_s)]
        print(f"a stream's gaps {name}: median {percentile(gaps_ms, 0.5):.0f} ms, longest {max(gaps_ms):.0f} ms")
    print(f"that image's first token: {reply.first_token_s:.2f} s")


async def main(model: str) -> None:
    async with serve(model, "") as server:
        await loop(server)
        await beside_a_stream(server)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else MODEL))
