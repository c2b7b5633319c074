"""Describes a page's contents, for sizing the pool and for telling whether two pages can be the same."""

from dataclasses import dataclass
from typing import Literal

import torch

from splitfire.kv.spans import Spans


@dataclass(frozen=True)
class KvPart:
    """A run of layers that cache the same shape: keys and values of [heads, page_size, head_size].

    With latent attention there are only keys, whose first `latent` numbers are the values too. A draft head's row
    depends on the token after it as well, so a page's last one depends on a token outside the page.
    """

    kind: Literal["gqa", "mla", "draft"]
    layers: int
    heads: int
    head_size: int
    own_heads: range  # those that this rank holds
    latent: int = 0
    own_layers: range = range(1)

    @property
    def token_elements(self) -> int:
        """In one layer, on this rank."""
        return (1 if self.latent else 2) * len(self.own_heads) * self.head_size


@dataclass(frozen=True)
class KvSpec:
    parts: tuple[KvPart, ...]
    page_size: int
    dtype: torch.dtype
    transposed_keys: bool

    @property
    def page_bytes(self) -> int:
        """On this rank."""
        per_token = sum(len(part.own_layers) * part.token_elements for part in self.parts)
        return per_token * self.page_size * self.dtype.itemsize

    @property
    def spans(self) -> Spans:
        """A whole page goes part by part and layer by layer: the keys, then any values, each head by head."""
        spans: list[tuple[int, int]] = []
        part_start = 0
        for part in self.parts:
            head, halves = self.page_size * part.head_size * self.dtype.itemsize, 1 if part.latent else 2
            for half in range(part.own_layers.start * halves, part.own_layers.stop * halves):
                start, size = part_start + (half * part.heads + part.own_heads.start) * head, len(part.own_heads) * head
                if spans and sum(spans[-1]) == start:
                    start, size = spans[-1][0], spans.pop()[1] + size
                spans.append((start, size))
            part_start += part.layers * halves * part.heads * head
        return spans

    def bytes_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size) * self.page_bytes

    @property
    def layout(self) -> str:
        """A whole page's shape, for its key. It is the same on every rank, however the model is sharded."""
        parts = " ".join(f"{part.kind}:{part.layers}x{part.heads}x{part.head_size}" for part in self.parts)
        return f"{parts} {self.page_size} {self.dtype}" + " transposed" * self.transposed_keys
