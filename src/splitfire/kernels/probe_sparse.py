"""Runs sparse attention, compressed attention or hyper-connections on made-up inputs.

An indexer's inputs are whole numbers. Rounding then cannot change its choice, and many of its scores are equal.
"""

from dataclasses import replace

import torch
from torch import Tensor

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Batch, Compressor, LayerCache
from splitfire.kernels.kv_format import FP8_CODES, plane_bytes, row_planes
from splitfire.kernels.probe_inputs import Probe, ProbeInputs, written_pages
from splitfire.kernels.reference.compressed import with_table
from splitfire.kernels.reference.hyper import GateWeights
from splitfire.kernels.reference.indexer import key_places
from splitfire.kernels.specs import CompressedSpec, HyperSpec, IndexerSpec, SparseMlaSpec
from splitfire.sizes import cdiv

_EPS = 1e-5


def sparse_mla_probe(spec: SparseMlaSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    backend = kernels.sparse_mla
    batch, pages = inputs.batch()
    is_pooled = spec.indexer.ratio > 1
    cache = inputs.empty_cache(pages, 1, spec.latent + spec.rope, spec.latent, 0 if is_pooled else spec.indexer.size)
    inputs.fill(cache, batch)
    if is_pooled:
        pools = _row_cache(kernels, pages, spec.indexer.size, spec.indexer.ratio, kernels.fp8_kv)
        cache = replace(cache, index_keys=pools.keys, index_scales=pools.key_scales)
    index_q, head_weights, whole_cos_sin = _indexer_inputs(spec.indexer, kernels, inputs, batch, cache)
    q = inputs.rows(spec.heads, spec.nope + spec.rope, scale=2)
    up = inputs.normal(spec.heads, spec.nope + spec.value, spec.latent, scale=spec.latent**-0.5)
    cos_sin = inputs.cos_sin(spec.rope)
    write_index_keys = _index_keys_probe(spec, kernels, inputs, batch, cache, cos_sin)
    latents = inputs.rows(spec.latent + spec.rope)
    weight = inputs.normal(spec.latent)
    batch = replace(batch, plans={spec: backend.prepare(spec, batch)})

    def run() -> list[Tensor]:
        backend.select(spec, index_q, head_weights, batch, cache, whole_cos_sin)
        out = backend(spec, q, up, batch, cache, (spec.nope + spec.rope) ** -0.5)
        if inputs.timed:
            return [out]
        backend.rope_and_cache(q[..., spec.nope :], latents, batch, cache, cos_sin, weight, _EPS)
        return [out.flatten(1), *written_pages(cache, pages), *write_index_keys()]

    return run


def compressed_probe(spec: CompressedSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    """Attention comes first, so that it reads the same KV whichever way a backend rounds what it writes."""
    backend = kernels.compressed_attention
    batch, pages = inputs.batch()
    batch = replace(batch, plans={spec: backend.prepare(spec, batch)})
    window_table = _window_table(batch, pages)
    window = replace(_row_cache(kernels, pages, spec.size, 1, kernels.fp8_kv), page_table=window_table)
    _fill(kernels, inputs, window_table, window, ratio=1, scale=0.5)
    q = inputs.rows(spec.heads, spec.size, scale=2)
    sinks = inputs.normal(spec.heads, scale=3, dtype=kernels.exact_dtype)
    cos_sin = inputs.cos_sin(spec.rope)
    kv = inputs.rows(spec.size, scale=2)
    weight = inputs.normal(spec.size)
    entries = None
    if spec.ratio:
        entries = _row_cache(
            kernels, pages, spec.size, spec.ratio, kernels.fp8_kv, spec.indexer.size if spec.indexer else 0
        )
        _fill(kernels, inputs, batch.page_table, entries, spec.ratio, scale=0.5)
    indexing = _indexer_inputs(spec.indexer, kernels, inputs, batch, entries) if spec.indexer and entries else None
    compress_probe = _sharing_probe if spec.shares_entries else _compress_probe
    compress = compress_probe(spec, kernels, inputs, batch, window_table, entries) if entries else list

    def run() -> list[Tensor]:
        if indexing and entries:
            index_q, head_weights, whole_cos_sin = indexing
            batch.plans[spec].candidates = None
            backend.select(spec, index_q, head_weights, batch, window, entries, whole_cos_sin)
            if spec.indexer and spec.indexer.candidate_blocks:  # a second indexer prefers other keys
                backend.select(spec, index_q, head_weights.roll(1, 1), batch, window, entries, whole_cos_sin)
        out = backend(spec, q, sinks, batch, window, entries, cos_sin)
        if inputs.timed:
            return [out]
        backend.rope_and_cache(spec, q, kv, batch, window, cos_sin, weight, _EPS)
        return [out.flatten(1), q.flatten(1), *written_pages(window, pages), *compress()]

    return run


def hyper_probe(spec: HyperSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    count = spec.streams
    streams = inputs.rows(count, spec.size, scale=3)
    update = inputs.rows(spec.size)
    inner, last = (
        GateWeights(
            projection=inputs.normal(gates, count * spec.size, scale=(count * spec.size) ** -0.5, dtype=torch.float32),
            bias=inputs.normal(gates, dtype=torch.float32),
            scales=inputs.uniform(sets) + 0.5,
        )
        for gates, sets in ((count * (count + 2), 3), (count, 1))
    )

    def run() -> list[Tensor]:
        backend = kernels.hyper
        results = [] if inputs.timed else [backend.read(spec, streams, backend.gates(spec, streams, last))]
        gates = backend.gates(spec, streams, inner)
        results += [gates, backend.read(spec, streams, gates)]
        backend.write(spec, streams, gates, update)
        return [*results, streams]

    return run


def _index_keys_probe(
    spec: SparseMlaSpec, kernels: Kernels, inputs: ProbeInputs, batch: Batch, cache: LayerCache, cos_sin: Tensor
) -> Probe:
    backend = kernels.sparse_mla
    size = spec.indexer.size
    pages = len(cache.keys) - 1
    keys = inputs.rows(size, scale=2) + 1
    key_norm = inputs.normal(size), inputs.normal(size)
    gates = inputs.rows(size)
    bias = inputs.normal(spec.indexer.ratio, size, dtype=kernels.exact_dtype)
    target = cache
    if spec.indexer.ratio > 1:
        window_table = _window_table(batch, pages)
        target = replace(_row_cache(kernels, pages, size, 1, fp8=False, index_size=size), page_table=window_table)
        for plane in (target, _index_cache(target)):
            _fill(kernels, inputs, window_table, plane, ratio=1, scale=0.5)

    def run() -> list[Tensor]:
        backend.cache_index_keys(spec, keys, with_table(batch, target), target, cos_sin, *key_norm)
        if target is not cache:
            backend.pool_index_keys(spec, gates, bias, batch, target, cache)
        return written_pages(_index_cache(cache), pages)

    return run


def _window_table(batch: Batch, pages: int) -> Tensor:
    """Return the batch's pages in another order, so that a backend cannot mistake one table for the other."""
    return torch.where(batch.page_table == pages - 1, pages - 1, pages - 2 - batch.page_table)


def _compress_probe(
    spec: CompressedSpec, kernels: Kernels, inputs: ProbeInputs, batch: Batch, window_table: Tensor, entries: LayerCache
) -> Probe:
    pages = len(entries.keys)
    runs = 1 + spec.overlaps
    targets = [entries, _index_cache(entries)] if spec.indexer else [entries]
    compressors = []
    columns = 0
    for target in targets:
        size = target.keys.shape[3]
        bias = inputs.normal(spec.ratio, runs * size, dtype=kernels.exact_dtype)
        compressors.append(Compressor(columns, bias, inputs.normal(size), _EPS))
        columns += 2 * runs * size
    cache = replace(_row_cache(kernels, pages, columns, 1, fp8=False), page_table=window_table)
    _fill(kernels, inputs, window_table, cache, ratio=1, scale=2)
    values = inputs.rows(columns, scale=2)
    cos_sin = inputs.cos_sin(spec.rope)

    def run() -> list[Tensor]:
        kernels.compressed_attention.cache_inputs(values, batch, cache)
        for compressor, target in zip(compressors, targets, strict=True):
            kernels.compressed_attention.compress(
                spec, compressor, batch, cache, target.keys, target.key_scales, cos_sin
            )
        return [plane for target in targets for plane in written_pages(target, pages)]

    return run


def _sharing_probe(
    spec: CompressedSpec, kernels: Kernels, inputs: ProbeInputs, batch: Batch, window_table: Tensor, entries: LayerCache
) -> Probe:
    backend = kernels.compressed_attention
    pages = len(entries.keys)
    targets = [entries, _index_cache(entries)]
    rows = [inputs.rows(target.keys.shape[3]) for target in targets]
    cache = replace(_row_cache(kernels, pages, 2 * spec.size, 1, fp8=False), page_table=window_table)
    _fill(kernels, inputs, window_table, cache, ratio=1, scale=0.5)
    values = inputs.rows(2 * spec.size, scale=2)
    cos_sin = inputs.cos_sin(spec.rope)

    def run() -> list[Tensor]:
        for target, new_rows in zip(targets, rows, strict=True):
            backend.cache_entries(spec, new_rows, batch, target.keys, target.key_scales, cos_sin)
        written = [plane for target in targets for plane in written_pages(target, pages)]
        if spec.ratio == 1:
            return written
        backend.cache_inputs(values, batch, cache)
        return [*written, backend.pool(spec, batch, cache)]

    return run


def _row_cache(kernels: Kernels, pages: int, size: int, ratio: int, fp8: bool, index_size: int = 0) -> LayerCache:
    """Return a cache that is full of NaN."""
    rows = cdiv(kernels.page_size, ratio)
    page_bytes = sum(plane_bytes(plane, rows) for plane in row_planes(size, kernels.kv_dtype, fp8, index_size))
    columns = torch.full((pages, page_bytes), 255, dtype=torch.uint8, device=kernels.device)
    return kernels.row_cache(columns, size, rows, fp8, index_size)


def _index_cache(cache: LayerCache) -> LayerCache:
    assert cache.index_keys is not None
    return LayerCache(cache.index_keys, cache.index_keys, None, cache.index_scales, cache.index_scales)


def _fill(
    kernels: Kernels, inputs: ProbeInputs, page_table: Tensor, cache: LayerCache, ratio: int, scale: float
) -> None:
    """Give every row its keys, old and new. They are whole numbers times `scale`, and so are exact in FP8 too."""
    _, _, rows, size = cache.keys.shape
    for slot, (past, width) in enumerate(inputs.workload.rows):
        numbers = torch.arange((past + width) // ratio, device=kernels.device)
        places = key_places(page_table[slot], numbers, ratio, kernels.page_size)
        at = places // rows, 0, places % rows
        keys = inputs.integers(len(numbers), size, dtype=kernels.kv_dtype) * scale
        if cache.key_scales is not None:
            cache.key_scales[at] = inputs.integers(len(numbers), 1, dtype=torch.float32).abs() / 4 + 0.25
            keys = keys.to(torch.float8_e4m3fn).view(FP8_CODES)
        cache.keys[at] = keys


def _indexer_inputs(
    spec: IndexerSpec, kernels: Kernels, inputs: ProbeInputs, batch: Batch, cache: LayerCache
) -> tuple[Tensor, Tensor, Tensor]:
    """Fill the cache's index keys, and return queries, the heads' weights, and a table of angles."""
    _fill(kernels, inputs, batch.page_table, _index_cache(cache), spec.ratio, scale=1)
    tokens = inputs.workload.tokens
    cos_sin = inputs.integers(*inputs.cos_sin(spec.rope).shape, dtype=torch.float32).sign()
    return (
        inputs.integers(tokens, spec.heads, spec.size),
        inputs.integers(tokens, spec.heads, dtype=kernels.exact_dtype),
        cos_sin,
    )
