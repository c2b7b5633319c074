"""Latent attention for a DSpark head: each token of a block sees the whole context, and all of the block."""

from dataclasses import replace

import torch
from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.reference.attention import SoftmaxPart, per_head
from splitfire.kernels.specs import MlaSpec
from splitfire.layers.builder import Builder
from splitfire.layers.mla import MlaAttention
from splitfire.sizes import cdiv


class BlockMla(MlaAttention):
    """The batch has one token for each block: the last one before it. The inputs have every token of the blocks.

    A block's tokens all see the same pages, so the kernels take them as further heads of that one token, and read the
    pages once. The block's own keys never enter the pages.
    """

    def __init__(self, build: Builder, name: str, config: ModelConfig, block_size: int) -> None:
        self._block_size = block_size
        super().__init__(build, name, config, eps=config.rms_norm_eps)
        # It also holds the joined queries, and the block's own result in a dtype that may be twice as wide.
        self.peak_activations += self._heads * (self._kv_width + 3 * config.kv_lora_rank)

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        latent = self.spec.latent
        q, keys = self._queries_and_keys(x, batch)
        up = self._up.tensor.unflatten(0, (self._heads, -1))
        queries = torch.cat(
            [per_head(q[..., : self._nope_size], up[:, : self._nope_size]), q[..., self._nope_size :]], 2
        )
        queries = queries.view(len(keys), self.spec.heads, -1)
        within_block = self._attend_to_block(queries, keys)
        absorbed = queries[..., :latent].contiguous()
        mixed = self._kernels.mla.mix(
            self.spec, absorbed, queries[..., latent:], batch, cache, self._scale, within_block
        )
        return self._out(per_head(mixed.view(len(x), self._heads, latent), up[:, self._nope_size :].mT).flatten(1))

    def _spec_for(self, dense: MlaSpec) -> MlaSpec:
        return replace(dense, heads=self._block_size * dense.heads, has_other_keys=True)

    def _queries_and_keys(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return [tokens, heads, size] queries, and each block's latents with their rope keys."""
        page_size = self._kernels.page_size
        latent = self.spec.latent
        numbers = torch.arange(len(x), dtype=torch.int32, device=x.device)
        cos_sin = self._rope.table
        positions = (batch.positions[:, None] + 1 + numbers[: self._block_size]).flatten().clamp_(max=len(cos_sin) - 1)
        # The keys are written as those of one request whose pages are in order, with each token's own angles.
        pages = x.new_empty((cdiv(len(x), page_size), 1, page_size, self._kv_width))
        table = numbers[None, : len(pages)]
        in_order = replace(batch, slots=torch.zeros_like(numbers), positions=numbers, page_table=table)
        scratch = LayerCache(keys=pages[..., latent:], values=pages[..., :latent])
        q = self._write_latents(*self._project_down(x), in_order, scratch, cos_sin[positions])
        return q, pages.flatten(0, 2)[: len(x)].unflatten(0, (-1, self._block_size))

    def _attend_to_block(self, queries: Tensor, keys: Tensor) -> SoftmaxPart:
        keys = keys.to(self._kernels.exact_dtype)
        scores = queries.to(keys.dtype) @ keys.mT * self._scale
        return SoftmaxPart(scores.softmax(dim=2) @ keys[..., : self.spec.latent], scores.logsumexp(dim=2))
