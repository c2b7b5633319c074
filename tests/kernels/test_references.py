"""The reference kernels against the same operations in transformers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import masking_utils
from transformers.activations import ACT2FN
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gemma4 import modeling_gemma4 as gemma4
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Activation, HeadNorm
from splitfire.kernels.probe_inputs import ProbeInputs, Workload
from splitfire.kernels.specs import AttentionSpec

CPU = torch.device("cpu")
KERNELS = Kernels(CPU, torch.float32)
HEADS, KV_HEADS, HEAD_SIZE = 6, 2, 32


def one_row(past, width):
    """Return a maker of inputs, the batch of one row, and a cache full of NaN."""
    inputs = ProbeInputs(KERNELS, Workload(((past, width),)), CPU, timed=False)
    batch, pages = inputs.batch()
    return inputs, batch, inputs.empty_cache(pages, KV_HEADS, HEAD_SIZE)


def in_order(pages, batch):
    """Return the row's keys or values as transformers holds them: [1, kv_heads, positions, head_size]."""
    return pages[batch.page_table[0]].transpose(0, 1).flatten(1, 2)[None, :, : batch.positions[-1] + 1]


@pytest.mark.parametrize(("past", "width"), [(0, 150), (170, 1), (130, 70)])
@pytest.mark.parametrize("window", [0, 40])
@pytest.mark.parametrize("family", ["gpt-oss", "gemma"])
def test_attention(family, window, past, width):
    inputs, batch, cache = one_row(past, width)
    inputs.fill(cache, batch)
    q = inputs.rows(HEADS, HEAD_SIZE, scale=3)
    sees = masking_utils.sliding_window_causal_mask_function(window) if window else masking_utils.causal_mask_function
    mask = torch.where(sees(0, 0, batch.positions[:, None], torch.arange(past + width)), 0, -torch.inf)
    layer = SimpleNamespace(num_key_value_groups=HEADS // KV_HEADS, training=False, sinks=inputs.normal(HEADS, scale=5))
    given = layer, q.transpose(0, 1)[None], in_order(cache.keys, batch), in_order(cache.values, batch), mask
    spec = AttentionSpec(HEADS, KV_HEADS, HEAD_SIZE, window=window)
    if family == "gpt-oss":
        spec = replace(spec, sinks=True)
        expected, _ = gpt_oss.eager_attention_forward(*given, scaling=0.2)
    else:
        spec = replace(spec, cap=5.0)
        expected, _ = gemma2.eager_attention_forward(*given, scaling=0.2, softcap=5.0)

    gone = batch.page_table[0, : spec.first_visible(past) // KERNELS.page_size]
    cache.keys[gone] = cache.values[gone] = torch.nan
    sinks = layer.sinks if spec.sinks else None
    actual = KERNELS.attention(spec, q.flatten(1), KERNELS.prepare(batch, [spec]), cache, 0.2, sinks)
    torch.testing.assert_close(actual, expected[0].flatten(1))


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
def test_partial_rope(family):
    inputs, batch, cache = one_row(0, 9)
    qkv = inputs.rows(HEADS + 2 * KV_HEADS, HEAD_SIZE, scale=2)
    q, k, v = qkv.transpose(0, 1)[None].split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    angles = 7 * inputs.uniform(9, 4)
    norm = None
    if family == "qwen3.5":
        each = angles.repeat(1, 2)[None]
        q, k = qwen3_5.apply_rotary_pos_emb(q, k, each.cos(), each.sin())
    else:  # Gemma pairs a head's two halves, and gives most pairs a frequency of zero
        each = torch.nn.functional.pad(angles, (0, HEAD_SIZE // 2 - 4)).repeat(1, 2)[None]
        weighted = gemma4.Gemma4RMSNorm(HEAD_SIZE, 0.01).requires_grad_(False)
        weighted.weight.copy_(inputs.normal(HEAD_SIZE))
        q, k = (gemma4.apply_rotary_pos_emb(weighted(heads), each.cos(), each.sin()) for heads in (q, k))
        v = gemma4.Gemma4RMSNorm(HEAD_SIZE, 0.01, with_scale=False)(v)
        norm = HeadNorm(weighted.weight, weighted.weight, 0.01, values=True)

    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    actual = KERNELS.rope_and_cache(qkv.flatten(1), batch, cache, cos_sin, norm, HEAD_SIZE // 2 if norm else 0)
    torch.testing.assert_close(actual, q[0].transpose(0, 1).flatten(1))
    torch.testing.assert_close(in_order(cache.keys, batch), k)
    torch.testing.assert_close(in_order(cache.values, batch), v)


def test_activations():
    gate_up = one_row(0, 9)[0].rows(100, scale=6)
    gate, up = gate_up.chunk(2, dim=1)
    torch.testing.assert_close(KERNELS.silu_mul(gate_up, Activation("gelu")), ACT2FN["gelu_pytorch_tanh"](gate) * up)
    interleaved = torch.stack([gate, up], dim=2).flatten(1)
    expected = gpt_oss.GptOssExperts._apply_gate(SimpleNamespace(limit=7.0, alpha=1.702), interleaved)
    torch.testing.assert_close(KERNELS.silu_mul(gate_up, Activation("clamped", 7.0, 1.702)), expected)
