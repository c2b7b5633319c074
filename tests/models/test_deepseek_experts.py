"""DeepSeek V4's mixture of experts, in its published names and formats, against transformers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4SparseMoeBlock

from splitfire import SplitfireError, layers
from splitfire.kernels.specs import ActivationSpec, RoutingSpec
from splitfire.kernels.verify import compare, small_workloads
from splitfire.parallel.mesh import Mesh, Replicas

from support.deepseek_formats import fp4_weight, fp8_weight, published_section
from support.engines import TRITON_HALF, make_kernels
from support.packings import declare

VOCABULARY, EXPERTS, HIDDEN, INNER, TOKENS = 20, 6, 128, 64, 9
ROUTING = layers.Routing(3, sqrt_softplus=True, scale=1.5)
LIMITED = layers.Activation("limited", 1.0)


def published_layer(hashed):
    """Return transformers' layer, and its tensors as DeepSeek stores them."""
    torch.manual_seed(0)
    config = transformers.DeepseekV4Config(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        moe_intermediate_size=INNER,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=ROUTING.top_k,
        swiglu_limit=LIMITED.limit,
        experts_implementation="eager",
    )
    layer = DeepseekV4SparseMoeBlock(config, 0 if hashed else 5).requires_grad_(False)
    stored = {"ffn.gate.weight": layer.gate.weight.normal_(std=0.4)}
    if hashed:
        stored["ffn.gate.tid2eid"] = layer.gate.tid2eid.random_(EXPERTS)  # some rows name an expert twice
    else:
        stored["ffn.gate.bias"] = layer.gate.e_score_correction_bias.normal_()
    shared = layer.shared_experts
    for name, linear in {"w1": shared.gate_proj, "w3": shared.up_proj, "w2": shared.down_proj}.items():
        linear.weight.copy_(fp8_weight(stored, f"ffn.shared_experts.{name}", linear.weight.shape))
    for expert in range(EXPERTS):
        gate, up = layer.experts.gate_up_proj[expert].chunk(2)
        for name, weight in {"w1": gate, "w3": up, "w2": layer.experts.down_proj[expert]}.items():
            weight.copy_(fp4_weight(stored, f"ffn.experts.{expert}.{name}", weight.shape))
    return layer, stored


def load_layer(stored, folder, kernels):
    build, load = declare(published_section(), stored, folder, kernels)
    names = layers.ExpertNames.find(build, "ffn", "ffn.gate.bias", numbered=True)
    if "ffn.gate.tid2eid" in stored:
        names = replace(names, bias=None, table="ffn.gate.tid2eid")
    shared = layers.GatedMlp(build, "ffn.shared_experts", HIDDEN, INNER, activation=LIMITED, numbered=True)
    shape = EXPERTS, HIDDEN, INNER
    layer = layers.Experts(build, names, shape, ROUTING, shared=shared, activation=LIMITED, vocab_size=VOCABULARY)
    load()
    return layer


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize("backend", ["torch", "native"])
def test_the_layer_matches_transformers(backend, hashed, tmp_path):
    theirs, stored = published_layer(hashed)
    ours = load_layer(stored, tmp_path, make_kernels(backend, torch.float32))
    x = torch.randn(TOKENS, HIDDEN)
    ids = torch.randint(VOCABULARY, (TOKENS,), dtype=torch.int32)
    batch = SimpleNamespace(ids=ids, replica_tokens=None, is_padded=False)
    assert ours.reads_ids == hashed
    torch.testing.assert_close(ours(x, batch), theirs(x[None], ids[None])[0], atol=1e-4, rtol=1e-4)


def test_a_table_that_names_a_missing_expert_is_refused(tmp_path):
    _, stored = published_layer(hashed=True)
    stored["ffn.gate.tid2eid"][3, 1] = EXPERTS
    with pytest.raises(SplitfireError, match="tid2eid names an expert beyond the 6"):
        load_layer(stored, tmp_path, make_kernels("torch", torch.float32))


def test_a_rank_that_gives_up_a_pass_still_sends_its_ids():
    sent = []
    replicas = Replicas(size=2, all_gather=lambda sizes, local, gathered: sent.append((local, gathered)))
    collectives = layers.Builder(make_kernels("torch", torch.float32), Mesh(replicas=replicas)).collectives
    collectives.allocate(8, HIDDEN)
    batch = SimpleNamespace(ids=torch.arange(3).int(), shape=SimpleNamespace(tokens=3), replica_sizes=(3, 5))
    collectives.log = []
    assert collectives.dispatch_ids(batch).shape == (8,)
    collectives.take_part_in(list(collectives.log), batch)
    assert [(local.tolist(), gathered.dtype) for local, gathered in sent] == [([0, 1, 2], torch.int32)] * 2


@pytest.mark.parametrize(("backend", "dtype"), [("native", torch.float32), ("triton", TRITON_HALF)], ids=str)
@pytest.mark.parametrize(
    "spec",
    [
        RoutingSpec(ROUTING, 12, 40, biased=True),
        RoutingSpec(ROUTING, 5, 40, biased=False, hashed=True),
        ActivationSpec(100, layers.Activation("limited", 10.0)),
    ],
    ids=["scores", "table", "activation"],
)
def test_the_fast_kernels_match_the_reference(backend, dtype, spec):
    for workload in small_workloads(spec):
        compare(spec, make_kernels(backend, dtype), workload)
