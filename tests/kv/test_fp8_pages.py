"""The size and the identity of FP8 pages."""

import pytest
import torch
from msgspec.structs import replace

from splitfire.check.models import LLAMA_8B, SMALL_HYBRID, SMALL_MOE
from splitfire.gateway.fleet.fleet import _difference
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.protocol.messages import Identity


def kv_spec(config, fp8_kv):
    return build_model(Builder(GpuShapes(torch.device("meta"), torch.bfloat16, fp8_kv=fp8_kv)), config).kv_spec


@pytest.mark.parametrize(
    ("config", "layout", "token_bytes"),
    [
        (LLAMA_8B, "gqa:32x8x128 64 torch.bfloat16", 32 * 2 * 8 * (128 + 4)),
        (SMALL_MOE, "mla:2x1x576 64 torch.bfloat16", 2 * (512 + 4 + 2 * 64)),
    ],
    ids=["gqa", "mla"],
)
def test_fp8_pages_are_smaller_and_have_keys_of_their_own(config, layout, token_bytes):
    plain, fp8 = kv_spec(config, False), kv_spec(config, True)
    assert plain.layout == layout
    assert fp8.page_bytes == 64 * token_bytes
    identity = Identity("weights", "tokenizer", "", "bfloat16", plain.layout)
    assert replace(identity, kv_layout=fp8.layout).namespace != identity.namespace


def test_a_fleet_refuses_a_worker_with_the_other_kind_of_kv():
    plain, fp8 = (Identity("w", "t", "", "bfloat16", kv_spec(SMALL_MOE, fp8_kv).layout) for fp8_kv in (False, True))
    assert "the same --kv-dtype" in _difference(plain, fp8)
    assert "the same --kv-dtype" in _difference(fp8, plain)
    assert _difference(fp8, fp8) is None


def test_a_recurrent_state_is_not_rounded():
    assert kv_spec(SMALL_HYBRID, True).state == kv_spec(SMALL_HYBRID, False).state
